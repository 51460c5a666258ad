//! Splits the GPU's idle time by what the host was doing meanwhile.
//!
//! A sample cannot be judged when it arrives. Only later calls show whether its thread was inside a
//! call, and which of the sampled threads the GPU was waiting for.

use super::threads::Whereabouts;
use crate::api::{Function, Meaning};
use crate::event::{IdleSample, Interpreted};
use crate::model::ownership::has_own_code;
use crate::model::stacks::{LineId, Site, Stacks};
use crate::model::{Model, Process};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::collections::VecDeque;

/// Beyond this many, the oldest moment is judged by what is known so far.
const MAX_PENDING: usize = 256;
const MAX_LOGGED: usize = 2048;
const MAX_THREADS: usize = 4;
/// Beyond this many, a new cause counts as having no line.
const MAX_CAUSES: usize = 256;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Doing {
    /// Between launches that come without a pause.
    Launching,
    Call(&'static Function),
    /// Running or waiting in host code.
    Host,
}

impl Doing {
    pub fn call(self) -> Option<&'static str> {
        match self {
            Self::Call(function) => Some(function.name),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct IdleCause {
    pub doing: Doing,
    pub line: Option<LineId>,
    /// Of its latest sample.
    pub stack: Option<u64>,
    pub ns: u64,
    pub samples: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct SampledThread {
    tid: u32,
    site: Option<Site>,
    inside: Option<&'static Function>,
}

impl SampledThread {
    /// As PyTorch's autograd thread is between two backward passes.
    fn is_parked(&self, stacks: &Stacks) -> bool {
        let stack = stacks.get(self.site.map(|site| site.stack));
        stack.is_some_and(|stack| !has_own_code(&stack.frames))
    }
}

#[derive(Serialize, Deserialize)]
struct Moment {
    ts_ns: u64,
    weight_ns: u64,
    is_brief: bool,
    /// The one that last queued work comes first, unless it is parked in a framework's pool.
    threads: Vec<SampledThread>,
}

/// By whether it is launching, the call, and the line. Their `ns` are weights.
type Causes = IndexMap<(bool, Option<SmolStr>, Option<LineId>), IdleCause>;

/// One in every so many of the counted moments, which tells when each cause was at work.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Log {
    /// The time, the index of the cause, and the weight.
    moments: Vec<(u64, usize, u64)>,
    offered: u64,
    halvings: u32,
}

impl Log {
    fn offer(&mut self, moment: &Moment, cause: usize) {
        if self.moments.len() == MAX_LOGGED {
            self.moments = self.moments.iter().copied().step_by(2).collect();
            self.halvings += 1;
        }
        if self.offered.trailing_zeros() >= self.halvings {
            self.moments.push((moment.ts_ns, cause, moment.weight_ns));
        }
        self.offered += 1;
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct IdleSamples {
    /// Since the process last queued work.
    pending: VecDeque<Moment>,
    #[serde(with = "crate::model::state::as_list")]
    causes: Causes,
    log: Log,
}

impl IdleSamples {
    /// Of the thread that the GPU most likely waits for, if it has been sampled meanwhile.
    pub(super) fn whereabouts(&self) -> Option<Whereabouts> {
        let mut launchers = self.pending.iter().rev().filter_map(|moment| moment.threads.first());
        launchers.find_map(|it| Some(Whereabouts { tid: it.tid, stack: Some(it.site?.stack) }))
    }

    /// The causes and the log, with the pending moments judged by what is known so far.
    fn with_pending(&self) -> (Causes, Log) {
        let mut causes = self.causes.clone();
        let mut log = self.log.clone();
        for moment in &self.pending {
            moment.count(None, &mut causes, &mut log);
        }
        (causes, log)
    }

    /// The stacks of the latest sample, if the process has queued no work since.
    pub(in crate::model) fn latest_stacks(&self) -> impl Iterator<Item = u64> {
        let threads = self.pending.back().into_iter().flat_map(|moment| &moment.threads);
        threads.filter_map(|thread| Some(thread.site?.stack))
    }

    fn add(&mut self, sample: &IdleSample, stacks: &Stacks) {
        let site = stacks.site(sample.stack);
        let thread = SampledThread { tid: sample.tid, site, inside: None };
        if let Some(same) = self.pending.back_mut().filter(|last| last.ts_ns == sample.ts_ns) {
            if same.threads.len() < MAX_THREADS {
                same.threads.push(thread);
                same.threads.sort_by_key(|thread| thread.is_parked(stacks));
            }
            return;
        }
        if self.pending.len() == MAX_PENDING
            && let Some(oldest) = self.pending.pop_front()
        {
            oldest.count(None, &mut self.causes, &mut self.log);
        }
        self.pending.push_back(Moment {
            ts_ns: sample.ts_ns,
            weight_ns: sample.weight_ns,
            is_brief: sample.brief,
            threads: vec![thread],
        });
    }

    pub(in crate::model) fn apply(&mut self, call: Interpreted, site: Option<Site>) {
        if self.pending.is_empty() {
            return;
        }
        let end_ns = call.ts_ns.saturating_add(call.host_ns().unwrap_or(0));
        let since_entry = self.pending.iter_mut().rev().take_while(|it| it.ts_ns >= call.ts_ns);
        let during = since_entry.filter(|moment| moment.ts_ns <= end_ns);
        for thread in during.flat_map(|moment| &mut moment.threads) {
            if thread.tid == call.tid {
                thread.inside = call.function;
                thread.site = site.or(thread.site);
            }
        }
        if !queues_work(call.meaning()) {
            return;
        }
        while let Some(moment) = self.pending.pop_front_if(|it| it.ts_ns <= call.end_ns()) {
            moment.count(Some(call.tid), &mut self.causes, &mut self.log);
        }
    }
}

impl Moment {
    /// `awaited` is the thread that then queued work, if any has.
    fn count(&self, awaited: Option<u32>, causes: &mut Causes, log: &mut Log) {
        let awaited = self.threads.iter().find(|thread| Some(thread.tid) == awaited);
        let Some(thread) = awaited.or(self.threads.first()) else { return };
        let doing = match thread.inside {
            Some(function) if !(self.is_brief && is_launch(function.meaning)) => {
                Doing::Call(function)
            }
            _ if self.is_brief => Doing::Launching,
            _ => Doing::Host,
        };
        let is_launching = matches!(doing, Doing::Launching);
        let call = || doing.call().map(SmolStr::new_static);
        let key = |site: Option<Site>| (is_launching, call(), site.map(|site| site.line));
        let mut site = thread.site.filter(|_| !is_launching);
        if causes.len() >= MAX_CAUSES && !causes.contains_key(&key(site)) {
            site = None;
        }
        let line = site.map(|site| site.line);
        let blank = IdleCause { doing, line, stack: None, ns: 0, samples: 0 };
        let entry = causes.entry(key(site));
        log.offer(self, entry.index());
        let cause = entry.or_insert(blank);
        cause.stack = site.map(|site| site.stack);
        cause.ns = cause.ns.saturating_add(self.weight_ns);
        cause.samples += 1;
    }
}

fn is_launch(meaning: Meaning) -> bool {
    meaning.is_launch() || meaning == Meaning::LaunchGraph
}

fn queues_work(meaning: Meaning) -> bool {
    is_launch(meaning) || meaning.is_copy()
}

impl Model {
    pub(in crate::model) fn add_idle_sample(&mut self, sample: &IdleSample) {
        if let Some(process) = self.roster.get_mut(sample.pid)
            && process.passage.share_of(sample.ts_ns..sample.ts_ns.saturating_add(1)) > 0.0
        {
            process.idle.add(sample, &self.stacks);
        }
    }

    /// What the process's GPU was waiting for, largest first. The times add up to its idle time.
    pub fn idle_causes(&self, process: &Process) -> Vec<IdleCause> {
        let Some(known) = self.gpu_time(process) else { return Vec::new() };
        let idle_ns = known.totals.observed_ns.saturating_sub(known.totals.busy.ns);
        let (causes, _) = process.idle.with_pending();
        scaled(causes, idle_ns)
    }

    /// The same for a part of the run, in which the GPU was idle for `idle_ns`.
    pub fn idle_causes_within(
        &self,
        process: &Process,
        times: std::ops::Range<u64>,
        idle_ns: u64,
    ) -> Vec<IdleCause> {
        let (mut causes, log) = process.idle.with_pending();
        for cause in causes.values_mut() {
            cause.ns = 0;
            cause.samples = 0;
        }
        for (_, index, weight_ns) in log.moments.iter().filter(|(ts_ns, ..)| times.contains(ts_ns))
        {
            let cause = &mut causes[*index];
            cause.ns = cause.ns.saturating_add(*weight_ns);
            cause.samples += 1;
        }
        causes.retain(|_, cause| cause.samples > 0);
        scaled(causes, idle_ns)
    }
}

/// Turns weights into shares of `idle_ns`, largest first.
fn scaled(causes: Causes, idle_ns: u64) -> Vec<IdleCause> {
    let all_weight: u128 = causes.values().map(|cause| u128::from(cause.ns)).sum();
    let mut causes: Vec<IdleCause> = causes.into_values().collect();
    for cause in &mut causes {
        cause.ns = (u128::from(cause.ns) * u128::from(idle_ns) / all_weight.max(1)) as u64;
    }
    causes.sort_by_key(|cause| std::cmp::Reverse(cause.ns));
    causes
}
