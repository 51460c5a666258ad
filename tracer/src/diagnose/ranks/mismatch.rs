//! Ranks that ask for different collectives, and ranks that do not come.

use super::{Charge, at, doing, located, named, own_counts};
use crate::diagnose::draft::Draft;
use crate::diagnose::rule::{Check, Rule};
use crate::event::Severity;
use crate::model::STALLED_NS;
use crate::model::collectives::job::Communicator;
use crate::model::collectives::rank::{GpuState, Rank};
use crate::model::collectives::{Arrival, Counting, MAX_ARRIVALS};
use crate::text::duration;
use indexmap::IndexMap;
use std::time::Duration;

pub static RULES: &[&Rule] = &[&COLLECTIVE_MISMATCH_RULE];

/// In a healthy job too, ranks wait for one that compiles or writes a checkpoint.
pub(super) const ABSENCE_PATIENCE: Duration = Duration::from_secs(10);
const SHOWN_SIDES: usize = 4;
const MID_RUN: &str = "began mid-run, so this rests on which ranks wait";
pub(super) const SAME_ORDER: &str = "every rank must call the same collectives in the same order; \
    look for a branch or a shape that depends on the rank or its data";
pub(super) const LOOK_AT_THE_ABSENT: &str =
    "look at the rank that did not come, not at those that wait";

pub static COLLECTIVE_MISMATCH_RULE: Rule =
    Rule::error("collective-mismatch", &[Check::Ranks(collective_mismatch)]).since(2);

/// One rank in one collective.
type Visit<'a> = (&'a Rank, &'a Arrival);

fn collective_mismatch<'a>(communicator: &'a Communicator<'a>) -> Option<Charge<'a>> {
    let counted = communicator.counted_from_start();
    let by_count = disagreement(&counted).or_else(|| absence(&counted));
    if by_count.is_some() || communicator.ranks.iter().all(|it| it.counting != Counting::MidRun) {
        return by_count;
    }
    let ranks = communicator.ranks.iter().copied();
    let ranks: Vec<&Rank> = ranks.filter(|rank| rank.counting != Counting::Unreliable).collect();
    let by_waits = absence_mid_run(&ranks).or_else(|| disagreement_mid_run(&ranks));
    by_waits.or_else(|| own_counts::mismatch(&ranks))
}

/// The first collective for which ranks asked for different things.
fn disagreement<'a>(ranks: &[&'a Rank]) -> Option<Charge<'a>> {
    let first = ranks.iter().map(|rank| rank.first_kept()).max()?;
    let last = ranks.iter().map(|rank| rank.membership.count).max()?;
    let differ = |(_, visits): &(u64, Vec<Visit>)| {
        visits.iter().any(|(_, arrival)| arrival.digest != visits[0].1.digest)
    };
    let (number, visits) = (first..=last).map(|it| (it, visits(ranks, it))).find(differ)?;
    if let Some(charge) = contrast(&visits, &format!("ranks disagree on collective {number}")) {
        return Some(charge);
    }
    let message = format!(
        "ranks disagreed on a collective before number {number}; only the last {MAX_ARRIVALS} are kept"
    );
    let draft = Draft::new(&COLLECTIVE_MISMATCH_RULE, message).fix(SAME_ORDER);
    Some(Charge { draft, rank: visits[0].0, stack: None })
}

fn visits<'a>(ranks: &[&'a Rank], number: u64) -> Vec<Visit<'a>> {
    ranks.iter().filter_map(|rank| Some((*rank, rank.arrival(number)?))).collect()
}

/// Sets the ranks' operations side by side, and charges the smallest side. `None` if all agree.
fn contrast<'a>(visits: &[Visit<'a>], lead: &str) -> Option<Charge<'a>> {
    let mut sides: IndexMap<_, Vec<Visit>> = IndexMap::new();
    for visit in visits {
        sides.entry(visit.1.operation.signature()).or_default().push(*visit);
    }
    let mut sides: Vec<Vec<Visit>> = sides.into_values().collect();
    sides.sort_by_key(|side| std::cmp::Reverse(side.len()));
    let [most, .., fewest] = &sides[..] else { return None };
    let (odd, arrival) = fewest[0];
    let message = format!(
        "{lead}: {} called {}, but {} {}",
        named(&ranks_of(fewest)),
        arrival.operation,
        named(&ranks_of(most)),
        most[0].1.operation
    );
    let mut draft = Draft::new(&COLLECTIVE_MISMATCH_RULE, message);
    for side in sides.iter().take(SHOWN_SIDES) {
        let (rank, arrival) = side[0];
        let text = format!("{}{}", arrival.operation, at(rank.frames(arrival)));
        draft = draft.with(&named(&ranks_of(side)), text);
    }
    let others = sides.len().checked_sub(SHOWN_SIDES).filter(|count| *count > 0);
    let draft = draft
        .with_any("other operations", others)
        .with(&format!("{} is", named(&[odd])), located(odd))
        .fix(SAME_ORDER);
    Some(Charge { draft, rank: odd, stack: odd.frames(arrival) })
}

fn ranks_of<'a>(visits: &[Visit<'a>]) -> Vec<&'a Rank> {
    visits.iter().map(|(rank, _)| *rank).collect()
}

/// The ranks that have called the fewest collectives, if others called the next one seconds ago.
fn absence<'a>(ranks: &[&'a Rank]) -> Option<Charge<'a>> {
    let count = ranks.iter().map(|rank| rank.membership.count).min()?;
    let mut present = visits(ranks, count + 1);
    present.retain(|(rank, arrival)| rank.since(arrival.ts_ns) >= STALLED_NS);
    let mut absent = ranks.to_vec();
    absent.retain(|rank| rank.membership.count == count && has_stayed_away(rank, &present));
    let draft = absence_draft(&absent, &present, Some(count + 1))?;
    Some(charge_absence(draft, &absent, &present))
}

/// Whether the rank was watched for long enough to be missed. Its recording may only have ended
/// first.
fn has_stayed_away(rank: &Rank, present: &[Visit]) -> bool {
    let Some((waiter, arrival)) = present.first() else { return false };
    let watched_ns = rank.wall_ns(rank.until_ns) - waiter.wall_ns(arrival.ts_ns);
    let is_silent = rank.latest().is_none_or(|latest| rank.since(latest.ts_ns) >= STALLED_NS);
    rank.exit.is_some() || is_silent && watched_ns >= STALLED_NS.into()
}

/// The collectives since its last wait, if the rank has been stuck behind them for seconds.
fn stuck_behind(rank: &Rank) -> Vec<&Arrival> {
    let is_stuck = match rank.gpu {
        GpuState::InCollective => true,
        GpuState::Unknown | GpuState::UnnamedWork => rank.is_blocked(),
        GpuState::Idle | GpuState::OtherWork => false,
    };
    let is_old = rank.latest().is_some_and(|latest| rank.since(latest.ts_ns) >= STALLED_NS);
    let arrivals = rank.membership.arrivals.iter();
    arrivals.filter(|arrival| is_stuck && is_old && arrival.waited_ns.is_none()).collect()
}

/// Without numbers: some ranks are stuck behind a collective, and others have finished all theirs.
fn absence_mid_run<'a>(ranks: &[&'a Rank]) -> Option<Charge<'a>> {
    let present: Vec<Visit> =
        ranks.iter().filter_map(|rank| Some((*rank, *stuck_behind(rank).first()?))).collect();
    let (waiter, _) = present.first()?;
    let is_absent = |rank: &Rank| {
        let Some((own, theirs)) = rank.latest().zip(waiter.latest()) else { return false };
        let has_finished = own.waited_ns.is_some() && rank.gpu != GpuState::InCollective;
        // If the waiter's last call is no later than this rank's, both may be past the same one.
        let is_behind = waiter.gpu == GpuState::InCollective
            || rank.shares_clock_with(waiter)
                && rank.wall_ns(own.ts_ns) < waiter.wall_ns(theirs.ts_ns);
        let is_free = has_finished && rank.open_call.is_none() || rank.gpu == GpuState::Idle;
        is_free && is_behind && has_stayed_away(rank, &present)
    };
    let absent: Vec<&Rank> = ranks.iter().copied().filter(|rank| is_absent(rank)).collect();
    let draft = absence_draft(&absent, &present, None)?;
    let draft = draft.severity(Severity::Warning).with("the counts", MID_RUN);
    Some(charge_absence(draft, &absent, &present))
}

/// Without numbers: all ranks are stuck, and differ in what they called since their last waits.
fn disagreement_mid_run<'a>(ranks: &[&'a Rank]) -> Option<Charge<'a>> {
    let pending: Vec<Vec<&Arrival>> = ranks.iter().map(|rank| stuck_behind(rank)).collect();
    // Only a wait that was seen gives the ranks a common point to count from.
    let has_waited =
        |rank: &&Rank| rank.membership.arrivals.iter().any(|it| it.waited_ns.is_some());
    if !ranks.iter().all(has_waited) {
        return None;
    }
    let charge = (0..pending.iter().map(Vec::len).min()?).find_map(|place| {
        let visits: Vec<Visit> =
            std::iter::zip(ranks, &pending).map(|(rank, own)| (*rank, own[place])).collect();
        contrast(&visits, "ranks are stuck after different collectives")
    })?;
    let draft = charge.draft.severity(Severity::Warning).with("the counts", MID_RUN);
    Some(Charge { draft, ..charge })
}

/// `None` unless there are ranks of both kinds. Without its `number`, the collective is inferred.
fn absence_draft(absent: &[&Rank], present: &[Visit], number: Option<u64>) -> Option<Draft> {
    let missing = absent.first()?;
    let (waiter, arrival) = present.first()?;
    let verb = if absent.len() == 1 { "has" } else { "have" };
    let claim = match number {
        Some(number) => format!("not arrived at collective {number}"),
        None => "probably not arrived at a collective".into(),
    };
    let message = format!(
        "{} {verb} {claim}, which {} called {} ago",
        named(absent),
        named(&ranks_of(present)),
        duration(waiter.since(arrival.ts_ns))
    );
    let name = named(&[missing]);
    let last = missing.latest().map(|it| format!("{}{}", it.operation, at(missing.frames(it))));
    let has_left = has_left(missing, present);
    let exit = missing.exit.clone().filter(|_| has_left);
    let draft = Draft::new(&COLLECTIVE_MISMATCH_RULE, message)
        .severity(if has_left { Severity::Error } else { Severity::Warning })
        .patient(if has_left { Duration::ZERO } else { ABSENCE_PATIENCE })
        .with("the collective", format!("{}{}", arrival.operation, at(waiter.frames(arrival))))
        .with(&format!("{name} is"), located(missing))
        .with("instead it", exit.unwrap_or_else(|| doing(missing)))
        .with_any("its last one", last)
        .fix(LOOK_AT_THE_ABSENT);
    Some(draft)
}

/// Whether the rank exited while the others waited on, and not when the whole job was ended.
fn has_left(rank: &Rank, present: &[Visit]) -> bool {
    let outlasts = |(waiter, _): &Visit| {
        waiter.wall_ns(waiter.until_ns) - rank.wall_ns(rank.until_ns) >= STALLED_NS.into()
    };
    rank.exit.is_some() && present.first().is_some_and(outlasts)
}

/// A process that is gone can have no alert, so then one that waits is charged.
fn charge_absence<'a>(draft: Draft, absent: &[&'a Rank], present: &[Visit<'a>]) -> Charge<'a> {
    let (waiter, arrival) = present[0];
    if has_left(absent[0], present) {
        return Charge { draft, rank: waiter, stack: waiter.frames(arrival) };
    }
    Charge { draft, rank: absent[0], stack: absent[0].whereabouts.as_ref() }
}
