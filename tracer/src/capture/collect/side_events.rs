//! What the notice reader leaves for the collector. Posting never blocks, and what it holds is
//! bounded.

use crate::capture::evidence::Evidence;
use crate::capture::lock;
use crate::event::Event;
use smol_str::SmolStr;
use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Condvar, Mutex};
use std::time::Duration;
use tracer_common::{CallHead, SERIALS_PER_STATE};

const MAX_EVENTS: usize = 1 << 16;
/// Room for more events than this is given back once none waits.
const USUAL_EVENTS: usize = 1 << 10;
const MAX_EVIDENCE_BYTES: usize = 512 << 20;

pub struct SideEvents {
    /// The monotonic clock at `ts_ns` 0.
    pub epoch_ns: u64,
    events: Mutex<VecDeque<(u64, Event)>>,
    /// When the first of `events` happened, to spare the collector the lock.
    next_due_ns: AtomicU64,
    arrived: Condvar,
    evidence: Mutex<EvidenceBox>,
    /// By process: the kernels that it registered before it was traced.
    kernels: Mutex<BTreeMap<u32, Vec<(u64, SmolStr)>>>,
    pub dropped: AtomicU64,
    /// How many of the execs that the probes announced have been posted, or dropped.
    pub execs: AtomicU64,
}

#[derive(Default)]
struct EvidenceBox {
    by_call: BTreeMap<CallKey, Evidence>,
    bytes: usize,
}

/// A process, its thread, and the serial number of the thread's call.
type CallKey = (u32, u32, u64);

impl EvidenceBox {
    /// Removes the evidence of a range of calls. Returns that of the last.
    fn remove(&mut self, calls: RangeInclusive<CallKey>) -> Option<(CallKey, Evidence)> {
        let mut last = None;
        for (key, evidence) in self.by_call.extract_if(calls, |_, _| true) {
            self.bytes -= evidence.weight();
            last = Some((key, evidence));
        }
        last
    }
}

impl SideEvents {
    pub fn new(epoch_ns: u64) -> Self {
        Self {
            epoch_ns,
            events: Mutex::default(),
            next_due_ns: u64::MAX.into(),
            arrived: Condvar::new(),
            evidence: Mutex::default(),
            kernels: Mutex::default(),
            dropped: 0.into(),
            execs: 0.into(),
        }
    }

    pub fn relative(&self, monotonic_ns: u64) -> u64 {
        monotonic_ns.saturating_sub(self.epoch_ns)
    }

    /// Leaves an event that belongs before every call which ended after `due_ns`.
    pub fn post(&self, due_ns: u64, event: Event) {
        let mut events = lock(&self.events);
        if events.len() >= MAX_EVENTS {
            self.dropped.fetch_add(1, Ordering::Relaxed);
            return;
        }
        events.push_back((due_ns, event));
        self.next_due_ns.store(events[0].0, Ordering::Release);
        self.arrived.notify_one();
    }

    pub fn take_due(&self, now_ns: u64) -> Option<Event> {
        if self.next_due_ns.load(Ordering::Acquire) > now_ns {
            return None;
        }
        let mut events = lock(&self.events);
        let (_, event) = events.pop_front()?;
        if events.is_empty() {
            events.shrink_to(USUAL_EVENTS);
        }
        self.next_due_ns
            .store(events.front().map_or(u64::MAX, |(due_ns, _)| *due_ns), Ordering::Release);
        Some(event)
    }

    /// Returns as soon as an event is waiting.
    pub fn wait(&self, timeout: Duration) {
        drop(
            self.arrived
                .wait_timeout_while(lock(&self.events), timeout, |events| events.is_empty()),
        );
    }

    /// To be taken with the process's next `library` event.
    pub fn leave_kernels(&self, pid: u32, kernels: Vec<(u64, SmolStr)>) {
        lock(&self.kernels).entry(pid).or_default().extend(kernels);
    }

    pub fn take_kernels(&self, pid: u32) -> Vec<(u64, SmolStr)> {
        lock(&self.kernels).remove(&pid).unwrap_or_default()
    }

    pub fn leave_evidence(&self, call: &CallHead, evidence: Evidence) {
        let key = (call.pid, call.tid, call.serial);
        let mut held = lock(&self.evidence);
        if held.bytes + evidence.weight() > MAX_EVIDENCE_BYTES {
            return;
        }
        let mut merged = held.remove(key..=key).map(|(_, earlier)| earlier).unwrap_or_default();
        merged.merge(evidence);
        held.bytes += merged.weight();
        held.by_call.insert(key, merged);
    }

    /// Also discards what was left for the thread's earlier calls, whose records were lost.
    pub fn take_evidence(&self, call: &CallHead) -> Evidence {
        let key = (call.pid, call.tid, call.serial);
        let first = (call.pid, call.tid, call.serial - call.serial % SERIALS_PER_STATE);
        match lock(&self.evidence).remove(first..=key) {
            Some((own, evidence)) if own == key => evidence,
            _ => Evidence::default(),
        }
    }

    /// Discards what was left for the lost calls of a process that has ended.
    pub fn discard_evidence(&self, pid: u32) {
        lock(&self.evidence).remove((pid, 0, 0)..=(pid, u32::MAX, u64::MAX));
    }
}
