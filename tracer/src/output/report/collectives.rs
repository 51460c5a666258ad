//! The part of the report that spans processes: communicators, and the findings about their ranks.

use super::{Report, Rule};
use crate::api::Api;
use crate::diagnose;
use crate::event::Address;
use crate::model::collectives::rank::Rank;
use crate::model::collectives::{Counting, Traffic, job, lateness};
use foldhash::HashMap;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Serialize, JsonSchema)]
pub struct Communicator {
    /// Null if it is not known. Its ranks are then listed as communicators of their own.
    pub id: Option<Address>,
    pub api: Api,
    /// How many ranks it has, traced or not.
    pub size: Option<u32>,
    /// Two processes have one rank, so they are of several jobs or recordings and are not compared.
    pub ambiguous: bool,
    /// The traced ones, in order.
    pub ranks: Vec<CommunicatorRank>,
}

#[derive(Serialize, JsonSchema)]
pub struct CommunicatorRank {
    pub rank: Option<u32>,
    pub pid: u32,
    pub host: Option<String>,
    /// How many it was seen to call, in the range or outside it.
    pub collectives: u64,
    /// That is all since the communicator was made, so it can be compared with other ranks'.
    pub counted_from_start: bool,
    /// By the library's own count at the latest snapshot of a late attach, since the communicator
    /// was made. Null if that was not read.
    pub launched: Option<u64>,
    /// How long after the middle rank it calls a collective: the median over the last 1,024, by the
    /// hosts' clocks. Null if its collectives could not be matched with the others'.
    pub late_ns: Option<u64>,
    pub operations: Vec<Operations>,
}

#[derive(Serialize, JsonSchema)]
pub struct Operations {
    /// Such as `AllReduce` or `Send`.
    pub name: String,
    pub count: u64,
    /// The calls' counts, times the size of their type. Null if one's is not known.
    pub bytes: Option<u64>,
    /// Host-side time in the calls. In a group, the work is done in `ncclGroupEnd` instead.
    pub total_ns: u64,
}

impl Report {
    /// Replaces the communicators, and the findings that compare ranks, with those of all processes.
    pub(super) fn with_ranks_compared(mut self) -> Self {
        let comparing = diagnose::rules().filter(|rule| rule.compares_ranks());
        let names: Vec<&str> = comparing.map(|rule| rule.name).collect();
        self.findings.retain(|finding| !names.contains(&finding.rule.as_str()));
        let mut owners = Vec::new();
        for (index, process) in self.processes.iter_mut().enumerate() {
            process.rules.retain(|it| !names.contains(&it.rule.as_str()));
            owners.extend(process.ranks.iter().map(|_| index));
        }

        let ranks = || self.processes.iter().flat_map(|process| &process.ranks);
        let communicators = job::communicators(ranks()).iter().map(Communicator::of).collect();
        let found = diagnose::findings_among(ranks());
        self.communicators = communicators;
        self.communicators.sort_by_key(|it| std::cmp::Reverse(it.calls()));
        // They explain the stalls of single processes, and so come before those.
        for (rank, diagnosed) in found.into_iter().rev() {
            self.processes[owners[rank]].rules.push(Rule::of(&diagnosed));
            self.findings.insert(0, diagnosed.finding);
        }
        self.findings.sort_by_key(|finding| finding.severity);
        self
    }
}

impl Communicator {
    fn of(communicator: &job::Communicator) -> Self {
        let measured = lateness::of(communicator);
        let late_ns: HashMap<*const Rank, u64> =
            measured.iter().map(|it| (std::ptr::from_ref(it.rank), it.median_ns)).collect();
        let rank = |rank: &&Rank| CommunicatorRank {
            rank: rank.membership.rank,
            pid: rank.pid,
            host: rank.host.clone(),
            collectives: rank.membership.count,
            counted_from_start: rank.counting == Counting::FromStart,
            launched: rank.membership.tally.map(|tally| tally.launched.total()),
            late_ns: late_ns.get(&std::ptr::from_ref(*rank)).copied(),
            operations: rank.membership.traffic.iter().map(Operations::of).collect(),
        };
        Self {
            id: communicator.id,
            api: communicator.ranks[0].membership.api,
            size: communicator.size(),
            ambiguous: communicator.is_ambiguous(),
            ranks: communicator.ranks.iter().map(rank).collect(),
        }
    }

    fn calls(&self) -> u64 {
        self.ranks.iter().flat_map(|rank| &rank.operations).map(|it| it.count).sum()
    }
}

impl Operations {
    fn of(traffic: &Traffic) -> Self {
        let Traffic { meaning, count, bytes, total_ns } = *traffic;
        Self { name: format!("{meaning:?}"), count, bytes, total_ns }
    }
}
