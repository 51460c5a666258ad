//! Decides when to take a `snapshot` of all threads of a process, and takes it.
//!
//! [`Snapshots`] follows the collector, and sees events once their stacks are named. Each
//! look has a thread of its own, for which nothing waits, since a read can hang.

use super::code_map::Mapper;
use super::snapshot::ThreadStack;
use crate::capture::collect::side_events::SideEvents;
use crate::capture::now_ns;
use crate::capture::target::Target;
use crate::capture::target::rights::Root;
use crate::capture::vendor::nccl::counts::{Counted, Ledger};
use crate::event::{Change, Communicator, Event, Snapshot, StackPolicy, ThreadState};
use crate::image::Source;
use foldhash::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

const SECOND: u64 = 1_000_000_000;
const DAY_NS: u128 = 86_400 * SECOND as u128;
/// A call that lasts from the first look to the second has stalled.
const STALL_NS: u64 = 2 * SECOND;
/// The age at which an open call leads to a look doubles each time, up to this.
const LONGEST_STALL_NS: u64 = 256 * SECOND;
/// While a call from before the attach lasts, looks are this part of its known age apart.
const LOOKS_PER_AGE: u64 = 8;
const MAX_LOOKS_AT_ONCE: usize = 8;
const MAX_THREADS: usize = 1024;
/// How long a thread may wait for a CPU before it goes without a stack, and all of a process.
const THREAD_PATIENCE: Duration = Duration::from_millis(100);
const PROCESS_PATIENCE_NS: u64 = SECOND / 2;

#[derive(Default)]
struct Watched {
    /// By the monotonic clock.
    due_ns: Option<u64>,
    look: Option<JoinHandle<()>>,
    /// Of a process that was running before the attach. A look finds them.
    ledgers: Option<Arc<OnceLock<Vec<Ledger>>>>,
    /// Its second look is yet to be planned.
    needs_second_look: bool,
    /// The threads that were in a call at the attach, until they are seen to have left it. `None`
    /// before the first snapshot.
    waiting: Option<HashSet<u32>>,
    /// By thread: when its open call was entered, until that has led to a look.
    open: HashMap<u32, u64>,
}

pub struct Snapshots {
    side_events: Arc<SideEvents>,
    mapper: Arc<Mapper>,
    is_on: bool,
    /// The processes that have a driver.
    processes: HashMap<u32, Watched>,
    stall_ns: u64,
}

impl Snapshots {
    pub fn new(side_events: Arc<SideEvents>, mapper: Arc<Mapper>, stacks: StackPolicy) -> Self {
        let is_on = stacks != StackPolicy::None;
        Self { side_events, mapper, is_on, processes: HashMap::default(), stall_ns: STALL_NS }
    }

    pub fn observe(&mut self, event: &Event) {
        let epoch_ns = self.side_events.epoch_ns;
        match event {
            _ if !self.is_on => {}
            Event::Call(call) => {
                let Some(watched) = self.processes.get_mut(&call.pid) else { return };
                if watched.open.get(&call.tid) == Some(&(epoch_ns + call.ts_ns)) {
                    watched.open.remove(&call.tid);
                }
                if let Some(waiting) = watched.waiting.as_mut().filter(|it| !it.is_empty()) {
                    waiting.remove(&call.tid);
                }
            }
            Event::Open(call) => {
                let Some(watched) = self.processes.get_mut(&call.pid) else { return };
                watched.open.entry(call.tid).or_insert(epoch_ns + call.ts_ns);
            }
            Event::Library(library) if library.api.is_driver() => {
                let was_running = library.late && library.ts_ns == 0;
                self.processes.entry(library.pid).or_insert_with(|| Watched {
                    due_ns: was_running.then_some(0),
                    ledgers: was_running.then(Arc::default),
                    needs_second_look: was_running,
                    waiting: (!was_running).then(HashSet::default),
                    ..Watched::default()
                });
            }
            Event::Process(process) if matches!(process.change, Change::Exec | Change::Exit) => {
                self.processes.remove(&process.pid);
            }
            Event::Snapshot(snapshot) => {
                if let Some(watched) = self.processes.get_mut(&snapshot.pid) {
                    watched.follow_calls(snapshot, epoch_ns);
                }
            }
            _ => {}
        }
    }

    /// Starts the looks that are due.
    pub fn poll(&mut self) {
        let now_ns = now_ns();
        self.plan_for_stalls(now_ns);
        let mut running = 0;
        for watched in self.processes.values_mut() {
            let has_ended = watched.look.take_if(|look| look.is_finished()).is_some();
            if has_ended && std::mem::take(&mut watched.needs_second_look) {
                watched.plan(now_ns + STALL_NS);
            }
            running += usize::from(watched.look.is_some());
        }
        let is_due = |watched: &Watched| {
            watched.look.is_none() && watched.due_ns.is_some_and(|due_ns| due_ns <= now_ns)
        };
        let due = self.processes.iter_mut().filter(|(_, watched)| is_due(watched));
        for (&pid, watched) in due.take(MAX_LOOKS_AT_ONCE.saturating_sub(running)) {
            let side_events = self.side_events.clone();
            let mapper = self.mapper.clone();
            let thread = thread::Builder::new().name("snapshot".into());
            watched.due_ns = None;
            let ledgers = watched.ledgers.clone();
            let look = move || {
                if let Some(ledgers) = ledgers {
                    read_counts(pid, &ledgers, &side_events);
                }
                look(pid, &mapper, &side_events)
            };
            watched.look = thread.spawn(look).ok();
        }
    }

    /// A call may be waiting for another process, so every one is looked at. A job whose healthy
    /// calls take long is looked at ever more rarely.
    fn plan_for_stalls(&mut self, now_ns: u64) {
        let mut entries = self.processes.values().flat_map(|watched| watched.open.values());
        if !entries.any(|entered_ns| entered_ns + self.stall_ns <= now_ns) {
            return;
        }
        self.stall_ns = (2 * self.stall_ns).min(LONGEST_STALL_NS);
        for watched in self.processes.values_mut() {
            watched.open.clear();
            // The second look comes soon enough.
            if !watched.needs_second_look && watched.due_ns.is_none() {
                watched.plan(now_ns);
            }
        }
    }
}

impl Watched {
    fn plan(&mut self, due_ns: u64) {
        self.due_ns = Some(self.due_ns.map_or(due_ns, |planned_ns| planned_ns.min(due_ns)));
    }

    /// A call from before the attach has no return probe, so only more looks show that it lasts.
    fn follow_calls(&mut self, snapshot: &Snapshot, epoch_ns: u64) {
        let may_wait = |thread: &&ThreadState| !thread.calls.is_empty() || thread.stack.is_none();
        let tids = snapshot.threads.iter().filter(may_wait).map(|thread| thread.tid);
        let tids: HashSet<u32> = tids.collect();
        let Some(waiting) = &mut self.waiting else {
            self.waiting = Some(tids);
            return;
        };
        waiting.retain(|tid| tids.contains(tid));
        let is_in_call = |it: &ThreadState| !it.calls.is_empty() && waiting.contains(&it.tid);
        if snapshot.threads.iter().any(is_in_call) {
            let pause_ns = (snapshot.ts_ns / LOOKS_PER_AGE).max(SECOND);
            self.plan(epoch_ns + snapshot.end_ns() + pause_ns);
        }
    }
}

/// Only the library's own counts tell of the collectives before the attach.
fn read_counts(pid: u32, ledgers: &OnceLock<Vec<Ledger>>, side_events: &SideEvents) {
    let thread = Target(pid).live_thread();
    if ledgers.get().is_none() {
        // A search that finds none may only have run out of time.
        let found = Ledger::all_of(thread);
        if !found.is_empty() {
            ledgers.get_or_init(|| found);
        }
    }
    let Some(ledgers) = ledgers.get() else { return };
    for Counted { api, handle, identity, launched } in
        ledgers.iter().flat_map(|it| it.read(&thread))
    {
        let read_ns = now_ns();
        let described = identity.event(side_events.relative(read_ns), pid, api, handle);
        let counted = Communicator { launched: Some(launched), ..described };
        side_events.post(read_ns, Event::Communicator(counted));
    }
}

fn look(pid: u32, mapper: &Mapper, side_events: &SideEvents) {
    let process = Target(pid);
    let regions = process.live_thread().regions();
    let time_is_utc = is_on_utc(process.live_thread());
    let mut listed = process.threads();
    let started_ns = now_ns();
    let since_1970 = SystemTime::UNIX_EPOCH.elapsed().ok().filter(|_| time_is_utc);
    let mut threads = Vec::new();
    for thread in listed.by_ref().take(MAX_THREADS) {
        let Some(status) = thread.status() else { continue };
        let is_overdue = now_ns() > started_ns + PROCESS_PATIENCE_NS;
        let mut stack = ThreadStack::whole(thread.0, regions.clone());
        if !is_overdue {
            stack.patience = THREAD_PATIENCE;
        }
        // The kernel writes "S (sleeping)".
        let state = status.field("State").and_then(|state| state.split(['(', ')']).nth(1));
        threads.push(ThreadState {
            tid: thread.0,
            name: status.field("Name").map(str::to_owned),
            state: state.map(str::to_owned),
            // The relay puts the stack's id in the place of its ticket, and adds the calls.
            stack: mapper.snapshot(pid, &mut stack, started_ns).then_some(started_ns),
            calls: Vec::new(),
        });
    }
    let ended_ns = now_ns();
    let snapshot = Snapshot {
        ts_ns: side_events.relative(started_ns),
        dur_ns: ended_ns - started_ns,
        pid,
        threads,
        omitted_threads: listed.count() as u64,
        time_of_day_ns: since_1970.map(|time| (time.as_nanos() % DAY_NS) as u64),
    };
    // A look that the end of tracing cut short lacks stacks, and would replace a whole one.
    if !process.has_ended() && !mapper.is_closed() {
        side_events.post(ended_ns, Event::Snapshot(snapshot));
    }
}

/// Whether the process's local time is UTC. A zone's file ends with its rule.
fn is_on_utc(thread: Target) -> bool {
    const MAX_ZONE_BYTES: usize = 4096;
    let environment = thread.initial_environment();
    if let Some(zone) = environment.iter().find_map(|entry| entry.strip_prefix("TZ=")) {
        return matches!(zone.trim_start_matches(':'), "" | "UTC" | "UTC0" | "Etc/UTC");
    }
    let Ok(root) = Root::of(thread) else { return false };
    match root.open("/etc/localtime".as_ref()) {
        Ok(file) => file.read(0, MAX_ZONE_BYTES).ends_with(b"\nUTC0\n"),
        Err(error) => error.kind() == std::io::ErrorKind::NotFound,
    }
}
