//! Puts the ranks of each communicator together.

use super::Counting;
use super::rank::Rank;
use crate::event::Address;
use foldhash::HashMap;
use indexmap::IndexMap;

/// The traced ranks of one communicator.
pub struct Communicator<'a> {
    /// `None` if nothing ties its one rank to others.
    pub id: Option<Address>,
    /// In order of rank.
    pub ranks: Vec<&'a Rank>,
}

#[derive(PartialEq, Eq, Hash)]
enum Key {
    Shared(u64),
    Alone(usize),
}

/// The communicators that were used, in order of appearance.
pub fn communicators<'a>(ranks: impl IntoIterator<Item = &'a Rank>) -> Vec<Communicator<'a>> {
    let ranks: Vec<&Rank> = ranks.into_iter().collect();
    // A rank's hash is read at its first use of the communicator, which may never come.
    let hashes: HashMap<u64, u64> =
        ranks.iter().filter_map(|it| it.membership.origin.zip(it.membership.hash)).collect();
    let mut by_key: IndexMap<Key, Communicator> = IndexMap::new();
    for (index, rank) in ranks.into_iter().enumerate() {
        let origin = rank.membership.origin;
        let id = rank.membership.hash.or_else(|| hashes.get(&origin?).copied()).or(origin);
        let blank = Communicator { id: id.map(Address), ranks: Vec::new() };
        by_key.entry(id.map_or(Key::Alone(index), Key::Shared)).or_insert(blank).ranks.push(rank);
    }
    let mut communicators: Vec<Communicator> = by_key.into_values().collect();
    communicators.retain(Communicator::is_used);
    for communicator in &mut communicators {
        communicator.ranks.sort_by_key(|rank| rank.membership.rank);
    }
    communicators
}

impl Communicator<'_> {
    pub fn size(&self) -> Option<u32> {
        self.ranks.iter().find_map(|rank| rank.membership.size)
    }

    /// Whether two claim one rank. They are then of several jobs, or one was recorded twice.
    pub fn is_ambiguous(&self) -> bool {
        let numbers: Vec<u32> = self.ranks.iter().filter_map(|it| it.membership.rank).collect();
        numbers.windows(2).any(|pair| pair[0] == pair[1])
    }

    /// Those whose collectives have the same numbers.
    pub fn counted_from_start(&self) -> Vec<&Rank> {
        self.ranks.iter().copied().filter(|rank| rank.counting == Counting::FromStart).collect()
    }

    fn is_used(&self) -> bool {
        self.ranks.iter().map(|rank| &rank.membership).any(|membership| {
            membership.count > 0 || !membership.traffic.is_empty() || membership.tally.is_some()
        })
    }
}
