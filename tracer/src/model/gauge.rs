//! A live amount and its peak, from changes that arrive somewhat out of order.

use std::collections::VecDeque;

/// A release can be put back before this many later changes.
const WINDOW: usize = 8192;

#[derive(Default)]
pub struct Gauge {
    live: i128,
    settled_live: i128,
    settled_peak: i128,
    /// In order of time.
    recent: VecDeque<(u64, i64)>,
}

impl Gauge {
    pub fn change(&mut self, ts_ns: u64, by: i64) {
        self.live += i128::from(by);
        let later = self.recent.iter().rev().take_while(|(other_ns, _)| *other_ns > ts_ns).count();
        self.recent.insert(self.recent.len() - later, (ts_ns, by));
        if self.recent.len() > WINDOW
            && let Some((_, oldest)) = self.recent.pop_front()
        {
            self.settled_live += i128::from(oldest);
            self.settled_peak = self.settled_peak.max(self.settled_live);
        }
    }

    pub fn live(&self) -> u64 {
        clamp(self.live)
    }

    pub fn peak(&self) -> u64 {
        let mut live = self.settled_live;
        let levels = self.recent.iter().map(|(_, by)| {
            live += i128::from(*by);
            live
        });
        clamp(levels.fold(self.settled_peak, i128::max))
    }
}

fn clamp(amount: i128) -> u64 {
    amount.clamp(0, u64::MAX.into()) as u64
}
