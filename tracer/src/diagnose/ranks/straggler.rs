//! A rank that keeps the others waiting, collective after collective.

use super::{Charge, located, named};
use crate::diagnose::draft::Draft;
use crate::diagnose::rule::{Check, Rule, TREND_PATIENCE};
use crate::event::Severity;
use crate::model::collectives::job::Communicator;
use crate::model::collectives::lateness::{self, LATE_NS, Lateness};
use crate::model::collectives::rank::Rank;
use crate::text::duration;

pub static RULES: &[&Rule] = &[&STRAGGLER_RANK_RULE];

const LEAST_COLLECTIVES: u64 = 16;
const LEAST_LATE_PERCENT: u64 = 80;
/// A host that runs far ahead of its GPU can be late without delaying anyone. One that is late
/// again after this many waits cannot.
const LEAST_ROUNDS: u64 = 8;
/// The least part of a round that is worth a warning.
const LEAST_COST_PERCENT: u64 = 10;

pub static STRAGGLER_RANK_RULE: Rule = Rule::warning("straggler-rank", &[Check::Ranks(straggler)])
    .timed()
    .patient(TREND_PATIENCE)
    .since(2);

fn straggler<'a>(communicator: &'a Communicator<'a>) -> Option<Charge<'a>> {
    let all = lateness::of(communicator);
    let has_one_clock = all.iter().all(|it| it.rank.shares_clock_with(all[0].rank));
    let is_straggler = |it: &&Lateness| {
        let is_often_late = it.late * 100 >= it.compared * LEAST_LATE_PERCENT;
        let is_clock_ahead =
            !has_one_clock && it.finish_ns.is_some_and(|ns| ns >= it.median_ns / 2);
        let has_evidence = it.compared >= LEAST_COLLECTIVES || it.late_rounds >= LEAST_ROUNDS;
        has_evidence && is_often_late && !is_clock_ahead
    };
    let stragglers: Vec<&Lateness> = all.iter().filter(is_straggler).collect();
    let worst = *stragglers.iter().max_by_key(|it| it.median_ns)?;
    let others = stragglers.iter().map(|it| it.rank).filter(|it| !std::ptr::eq(*it, worst.rank));
    let others: Vec<&Rank> = others.collect();
    // A rank whose waits end late, as on a GPU that takes turns, has lost that time in the wait.
    let own_delay_ns = worst.median_ns.saturating_sub(worst.finish_ns.unwrap_or(0));
    let is_costly = worst.late_rounds >= LEAST_ROUNDS
        && own_delay_ns >= LATE_NS
        && worst.round_ns.is_some_and(|ns| own_delay_ns >= ns / 100 * LEAST_COST_PERCENT);
    let name = named(&[worst.rank]);
    let message =
        format!("{name} calls its collectives {} after the others", duration(worst.median_ns));
    let unchecked = "those of several hosts, and no wait shows whether they agree";
    let draft = Draft::new(&STRAGGLER_RANK_RULE, message)
        .severity(if is_costly { Severity::Warning } else { Severity::Note })
        .with("late for", format!("{} of the last {}", worst.late, worst.compared))
        .with_any("from wait to wait", worst.round_ns.map(duration))
        .with(&format!("{name} is"), located(worst.rank))
        .with_any("also late", (!others.is_empty()).then(|| named(&others)))
        .with_any("the clocks", (!has_one_clock && worst.finish_ns.is_none()).then_some(unchecked))
        .fix("compare its idle time with another rank's: its data, its CPUs, or work that only it does");
    let stack = worst.example.and_then(|arrival| worst.rank.frames(arrival));
    Some(Charge { draft, rank: worst.rank, stack })
}
