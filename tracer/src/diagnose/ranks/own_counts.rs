//! Compares ranks by the library's own counts, for a job that was stuck before the attach.
//!
//! Ranks in order have each launched a beginning of one sequence. So of any two, one has launched
//! at least as many of every kind.

use super::mismatch::{ABSENCE_PATIENCE, COLLECTIVE_MISMATCH_RULE, LOOK_AT_THE_ABSENT, SAME_ORDER};
use super::{Charge, doing, located, named};
use crate::diagnose::draft::Draft;
use crate::event::{Launched, Severity};
use crate::model::STALLED_NS;
use crate::model::collectives::rank::{GpuState, Rank};
use crate::text::listed;
use indexmap::IndexMap;

const SOURCE: &str = "are the library's own, so the lines that made the calls are not known";

/// The ranks that have stood still at the same counts.
struct Side<'a> {
    launched: Launched,
    ranks: Vec<&'a Rank>,
}

pub fn mismatch<'a>(ranks: &[&'a Rank]) -> Option<Charge<'a>> {
    let mut by_counts: IndexMap<Launched, Vec<&Rank>> = IndexMap::new();
    for rank in ranks {
        if let Some(tally) = rank.standstill() {
            by_counts.entry(tally.launched).or_default().push(rank);
        }
    }
    let sides = by_counts.into_iter().map(|(launched, ranks)| Side { launched, ranks });
    let mut sides: Vec<Side> = sides.collect();
    sides.sort_by_key(|side| side.launched.total());
    let mut pairs = sides.array_windows();
    match pairs.find(|[fewer, more]| excess(fewer, more).is_some()) {
        Some(pair) => disagreement(pair, &sides),
        None => absence(sides.first()?, sides.get(1)?),
    }
}

/// Such as "1 Reduce": what `side` has launched and `other` has not.
fn excess(side: &Side, other: &Side) -> Option<String> {
    let kinds = std::iter::zip(side.launched.by_kind(), other.launched.by_kind());
    let beyond = kinds.filter(|((_, own), (_, theirs))| own > theirs);
    let parts: Vec<String> =
        beyond.map(|((kind, own), (_, theirs))| format!("{} {kind}", own - theirs)).collect();
    (!parts.is_empty()).then(|| listed(parts, usize::MAX))
}

/// Charges the one of `pair` that is at odds with more ranks, and sets it against most of those.
fn disagreement<'a>(pair: &[Side<'a>; 2], sides: &[Side<'a>]) -> Option<Charge<'a>> {
    let opponents = |side: &Side| -> Vec<&Side<'a>> {
        let is_at_odds = |other: &&Side| excess(side, other).and(excess(other, side)).is_some();
        sides.iter().filter(is_at_odds).collect()
    };
    let opposed_by = |side: &&Side| opponents(side).iter().map(|it| it.ranks.len()).sum::<usize>();
    let odd = pair.iter().max_by_key(opposed_by)?;
    let most = opponents(odd).into_iter().max_by_key(|side| side.ranks.len())?;
    let message = format!(
        "ranks are in different collectives: {} launched {}, but {} {}",
        named(&odd.ranks),
        excess(odd, most)?,
        named(&most.ranks),
        excess(most, odd)?
    );
    Some(charge(Draft::new(&COLLECTIVE_MISMATCH_RULE, message).fix(SAME_ORDER), odd, most))
}

/// Whether the rank may be held up in a collective.
fn waits(rank: &Rank) -> bool {
    match rank.gpu {
        GpuState::InCollective | GpuState::UnnamedWork => true,
        GpuState::Unknown => rank.is_blocked(),
        GpuState::Idle | GpuState::OtherWork => false,
    }
}

fn absence<'a>(behind: &Side<'a>, ahead: &Side<'a>) -> Option<Charge<'a>> {
    let arrivals = ahead.ranks.iter().filter(|rank| waits(rank));
    let arrived_ns = arrivals.filter_map(|it| Some(it.wall_ns(it.standstill()?.since_ns))).min()?;
    // One host's recording may only have ended before the other's began.
    let has_stayed_away = |it: &&Rank| it.wall_ns(it.until_ns) - arrived_ns >= STALLED_NS.into();
    // One that waits too may only have queued less behind the same collective.
    let free = behind.ranks.iter().copied().filter(|rank| !waits(rank));
    let ranks: Vec<&Rank> = free.filter(has_stayed_away).collect();
    let verb = match ranks.len() {
        0 => return None,
        1 => "has",
        _ => "have",
    };
    let message = format!(
        "{} {verb} not arrived at {}, which {} launched",
        named(&ranks),
        excess(ahead, behind)?,
        named(&ahead.ranks)
    );
    let draft = Draft::new(&COLLECTIVE_MISMATCH_RULE, message)
        .severity(Severity::Warning)
        .patient(ABSENCE_PATIENCE)
        .fix(LOOK_AT_THE_ABSENT);
    Some(charge(draft, &Side { ranks, ..*behind }, ahead))
}

/// Says where a rank of each side is, and files the draft under that of `odd`.
fn charge<'a>(mut draft: Draft, odd: &Side<'a>, other: &Side<'a>) -> Charge<'a> {
    for rank in [odd.ranks[0], other.ranks[0]] {
        draft = draft.with(&named(&[rank]), format!("{}, {}", located(rank), doing(rank)));
    }
    let rank = odd.ranks[0];
    Charge { draft: draft.with("the counts", SOURCE), rank, stack: rank.whereabouts.as_ref() }
}
