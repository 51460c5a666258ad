//! One rank of a communicator, with all that a comparison needs. It outlives its model.

use super::is_collective_kernel;
use super::{Arrival, Counting, Membership, Tally};
use crate::api::{Class, Meaning, Selection};
use crate::event::{Call, Ending, Frame};
use crate::model::work::activity::GpuActivity;
use crate::model::{Model, Process, STALLED_NS};
use crate::text::ending;
use foldhash::HashMap;
use smol_str::SmolStr;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

pub type Frames = Vec<Arc<Frame>>;

/// Its times are those of its own recording.
pub struct Rank {
    pub membership: Membership,
    pub counting: Counting,
    pub pid: u32,
    pub host: Option<String>,
    /// When its recording began, by its host's wall clock.
    pub epoch_ns: u64,
    /// Its exit, or how far its recording reaches.
    pub until_ns: u64,
    /// How it ended, if it has.
    pub exit: Option<String>,
    /// The call that it was in at `until_ns`, and since when.
    pub open_call: Option<(SmolStr, u64)>,
    pub gpu: GpuState,
    /// Where it was last seen.
    pub whereabouts: Option<Frames>,
    stacks: HashMap<u64, Frames>,
}

/// What a rank's GPU has been doing for the last seconds.
#[derive(Clone, Copy, PartialEq)]
pub enum GpuState {
    Unknown,
    Idle,
    InCollective,
    OtherWork,
    /// One operation whose name is not known.
    UnnamedWork,
}

impl Rank {
    /// The number of the oldest collective that is kept. The first has 1.
    pub fn first_kept(&self) -> u64 {
        self.membership.count + 1 - self.membership.arrivals.len() as u64
    }

    pub fn arrival(&self, number: u64) -> Option<&Arrival> {
        self.membership.arrivals.get(number.checked_sub(self.first_kept())?.try_into().ok()?)
    }

    pub fn latest(&self) -> Option<&Arrival> {
        self.membership.arrivals.back()
    }

    pub fn frames(&self, arrival: &Arrival) -> Option<&Frames> {
        self.stacks.get(&arrival.stack?)
    }

    pub fn wall_ns(&self, ts_ns: u64) -> i128 {
        i128::from(self.epoch_ns) + i128::from(ts_ns)
    }

    /// How long it was watched after `ts_ns`.
    pub fn since(&self, ts_ns: u64) -> u64 {
        self.until_ns.saturating_sub(ts_ns)
    }

    /// Whether it has been in one call for seconds.
    pub fn is_blocked(&self) -> bool {
        self.open_call.as_ref().is_some_and(|(_, ns)| self.since(*ns) >= STALLED_NS)
    }

    /// The library's counts, if they have not moved for seconds and no collective has come since.
    pub fn standstill(&self) -> Option<Tally> {
        let tally = self.membership.tally?;
        let has_lasted = tally.seen_ns.saturating_sub(tally.since_ns) >= STALLED_NS;
        let has_called = self.latest().is_some_and(|latest| latest.ts_ns >= tally.since_ns);
        (has_lasted && !has_called).then_some(tally)
    }

    pub fn shares_clock_with(&self, other: &Self) -> bool {
        self.host == other.host && (self.host.is_some() || self.epoch_ns == other.epoch_ns)
    }
}

impl Model {
    pub fn counting_of(&self, process: &Process, membership: &Membership) -> Counting {
        let selection: Option<Selection> =
            self.start.as_ref().and_then(|start| start.options.calls.parse().ok());
        let mut needed = membership.api.functions().iter().filter(|function| {
            function.meaning.is_collective() || function.meaning == Meaning::DestroyCommunicator
        });
        let is_selected = selection.is_none_or(|it| needed.all(|row| it.includes(row.name)));
        let lacks_lines = self.end.is_some() && self.gap().is_some();
        if !is_selected || lacks_lines || self.has_lost_of(process, &[Class::Collective]) {
            return Counting::Unreliable;
        }
        membership.counting
    }

    /// The process as a rank of each of its communicators.
    pub fn ranks_of(&self, process: &Process) -> Vec<Rank> {
        let memberships = process.communicators.memberships.iter();
        memberships.map(|membership| self.rank(process, membership)).collect()
    }

    fn rank(&self, process: &Process, membership: &Membership) -> Rank {
        let frames = |id| self.stacks.get(Some(id)).map(|known| known.frames.clone());
        let mut stacks = HashMap::default();
        for id in membership.arrivals.iter().filter_map(|arrival| arrival.stack) {
            if !stacks.contains_key(&id) {
                stacks.extend(frames(id).map(|frames| (id, frames)));
            }
        }
        let exit = process.about.as_ref().filter(|_| process.has_exited());
        let traced = open_call(process).map(|call| (&call.name, call.ts_ns, call.stack));
        let earlier = process.threads.still_in_calls().find(|call| call.least_ns() > 0);
        let open_call = traced.or(earlier.map(|call| (&call.name, call.since_ns, call.stack)));
        let seen_at =
            open_call.and_then(|(.., stack)| stack).or_else(|| self.last_seen_at(process));
        Rank {
            membership: membership.clone(),
            counting: self.counting_of(process, membership),
            pid: process.pid,
            host: self.start.as_ref().and_then(|start| start.host.clone()),
            epoch_ns: self.epoch_ns().unwrap_or(0),
            until_ns: exit.map_or(self.duration_ns(), |exit| exit.ts_ns),
            exit: exit.map(|exit| ending(exit.exit_status, exit.signal)),
            open_call: open_call.map(|(name, since_ns, _)| (name.clone(), since_ns)),
            gpu: self.gpu_state(process),
            whereabouts: seen_at.and_then(frames),
            stacks,
        }
    }

    fn last_seen_at(&self, process: &Process) -> Option<u64> {
        self.whereabouts(process)?.stack
    }

    fn gpu_state(&self, process: &Process) -> GpuState {
        match self.gpu_activity(process) {
            Some(GpuActivity::Running { work: Some(work), .. }) => match &work.item.kernel {
                Some(kernel) if is_collective_kernel(kernel) => GpuState::InCollective,
                Some(_) => GpuState::OtherWork,
                None => GpuState::UnnamedWork,
            },
            Some(GpuActivity::Running { work: None, .. }) => GpuState::UnnamedWork,
            Some(GpuActivity::Idle { .. }) => GpuState::Idle,
            _ if process.idle.latest_stacks().next().is_some() => GpuState::Idle,
            _ => GpuState::Unknown,
        }
    }

    fn epoch_ns(&self) -> Option<u64> {
        let time = humantime::parse_rfc3339(&self.start.as_ref()?.time).ok()?;
        time.duration_since(UNIX_EPOCH).ok()?.as_nanos().try_into().ok()
    }
}

/// The oldest, and so the outermost, of the calls that have not returned.
fn open_call(process: &Process) -> Option<&Call> {
    let cut_short = process.unreturned.iter().filter(|call| match call.ended {
        Some(Ending::Died) => process.has_exited(),
        ended => ended == Some(Ending::Detached),
    });
    let open = process.open.values().chain(process.communicators.open.values());
    open.chain(cut_short).min_by_key(|call| call.ts_ns)
}
