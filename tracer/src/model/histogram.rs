//! Percentiles of durations, in a few hundred bytes.

/// Values are rounded down to this many leading bits, which is within 2%.
const PRECISION_BITS: u32 = 7;

/// Rounded values with their counts, in order.
#[derive(Default)]
pub struct Histogram(Vec<(u64, u64)>);

impl Histogram {
    pub fn add(&mut self, value: u64) {
        let dropped_bits = (u64::BITS - value.leading_zeros()).saturating_sub(PRECISION_BITS);
        let rounded = value >> dropped_bits << dropped_bits;
        match self.0.binary_search_by_key(&rounded, |(own, _)| *own) {
            Ok(index) => self.0[index].1 += 1,
            Err(index) => self.0.insert(index, (rounded, 1)),
        }
    }

    pub fn percentile(&self, percent: u64) -> Option<u64> {
        let mut rank = (self.0.iter().map(|(_, count)| count).sum::<u64>() * percent).div_ceil(100);
        let reached = self.0.iter().find(|(_, count)| {
            rank = rank.saturating_sub(*count);
            rank == 0
        });
        reached.map(|(value, _)| *value)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn percentiles_are_close() {
        let mut histogram = super::Histogram::default();
        (1..=1000).rev().for_each(|value| histogram.add(value * 1000));
        assert!((490_000..=500_000).contains(&histogram.percentile(50).unwrap()));
        assert!((970_000..=990_000).contains(&histogram.percentile(99).unwrap()));
    }
}
