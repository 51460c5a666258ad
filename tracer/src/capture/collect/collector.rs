//! Drains the call rings, and merges their calls with the notices into one ordered stream.

use super::communicators::Communicators;
use super::decode::Record;
use super::kernel_arguments::LatestArguments;
use super::launches::Kernels;
use super::recent::Recent;
use super::side_events::SideEvents;
use crate::api::codes::OUT_OF_MEMORY;
use crate::api::{Api, Class, Layer, Vendor};
use crate::capture::attach::plan::{LOST_UNSHOWN, Probed, Registry};
use crate::capture::bpf::load::Output;
use crate::capture::counters::sampler::Sampler;
use crate::capture::evidence::analysis::{Analysis, Task};
use crate::capture::evidence::images::Images;
use crate::capture::evidence::{Evidence, compilers};
use crate::capture::target::Target;
use crate::capture::vendor::amd::kfd;
use crate::capture::{Request, now_ns};
use crate::event::{Call, Change, Detail, End, Ending, Environment, Event, Interpreted, Log, Lost};
use clap::ValueEnum;
use foldhash::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;
use tracer_common::{
    CallHead, LOSS_COUNTERS, LOST_NOTICES, Losses, OPEN_AFTER_NS, Plan, SERIALS_PER_STATE, Thread,
};

const RECORDS_PER_PASS: usize = 8192;

const OPEN_CHECK_NS: u64 = 250_000_000;
const LOSS_CHECK_NS: u64 = 50_000_000;
/// How long a first call waits for its process, or its new program, to be announced.
const ANNOUNCEMENT_WAIT_NS: u64 = 1_000_000_000;

pub type Emit<'a> = &'a mut dyn FnMut(Event);

pub struct Collector {
    maps: Output,
    registry: Arc<Registry>,
    stream: Stream,
    lost: Losses,
    losses_checked_ns: u64,
    open_checked_ns: u64,
    reported_open: HashSet<(u32, u64)>,
    /// Every call that ended before this time has been emitted.
    position_ns: u64,
    settled_ns: u64,
    /// The next `settled_ns`, and the time up to which the rings must first be drained.
    settling: Option<(u64, u64)>,
}

struct Stream {
    side_events: Arc<SideEvents>,
    /// By process, and then by API.
    kernels: HashMap<u32, [Kernels; Api::COUNT]>,
    /// The call that a thread died in can arrive just after its process's exit.
    /// Each has the time of its exit.
    exited: HashMap<u32, u64>,
    communicators: Communicators,
    /// By process.
    arguments: HashMap<u32, LatestArguments>,
    images: Images,
    recent: Recent,
    /// The vendors whose GPUs have been looked for.
    described: HashSet<Vendor>,
    topology: PathBuf,
    sampler: Sampler,
    calls: u64,
}

impl Collector {
    pub fn new(
        maps: Output,
        registry: Arc<Registry>,
        side_events: Arc<SideEvents>,
        request: &Request,
    ) -> Self {
        let epoch_ns = side_events.epoch_ns;
        let stream = Stream {
            side_events,
            kernels: HashMap::default(),
            exited: HashMap::default(),
            communicators: Communicators::default(),
            arguments: HashMap::default(),
            recent: Recent::default(),
            images: Images::new(request.images, Analysis::start()),
            described: HashSet::default(),
            topology: request.topology.clone(),
            sampler: Sampler::new(epoch_ns, request.topology.clone()),
            calls: 0,
        };
        let reported_open = HashSet::default();
        Self {
            maps,
            registry,
            stream,
            lost: [0; LOSS_COUNTERS],
            losses_checked_ns: epoch_ns,
            open_checked_ns: epoch_ns,
            reported_open,
            position_ns: 0,
            settled_ns: 0,
            settling: None,
        }
    }

    pub fn wait(&self, timeout: Duration) {
        self.stream.side_events.wait(timeout);
    }

    /// Drains up to `RECORDS_PER_PASS` records from the call rings, and does what is due by the
    /// clock, however full they are. Returns how many records it drained.
    pub fn pass(&mut self, emit: Emit) -> usize {
        let started_ns = now_ns();
        if started_ns - self.losses_checked_ns >= LOSS_CHECK_NS {
            self.report_losses(emit);
        }
        let mut records = 0;
        while records < RECORDS_PER_PASS {
            let Some(bytes) = self.maps.calls.next() else {
                if !self.maps.calls.is_blocked() {
                    self.position_ns = started_ns;
                }
                break;
            };
            records += 1;
            let Some(record) = Record::parse(bytes) else { continue };
            if record.head.serial % SERIALS_PER_STATE == 1 {
                self.stream.await_execs(self.maps.state.execs());
            }
            self.stream.accept(&self.registry, record, None, emit);
            self.position_ns = record.head.ended_ns;
        }
        let position_ns = self.position_ns;
        self.stream.deliver_side_events(position_ns, emit);
        if let Some((settled_ns, _)) = self.settling.take_if(|(_, due_ns)| *due_ns < position_ns) {
            self.settled_ns = settled_ns;
        }
        if started_ns - self.open_checked_ns >= OPEN_CHECK_NS {
            self.open_checked_ns = started_ns;
            if self.settling.is_none() {
                self.settling = Some((self.earliest_awaited_ns(), now_ns()));
            }
            self.stream.forget_exited(position_ns);
            self.report_open_calls(position_ns, emit);
        }
        self.stream.images.analysis.deliver(emit);
        self.stream.sampler.sample(self.stream.side_events.relative(now_ns()), emit);
        records
    }

    /// Emits the rest, once the probes are off.
    pub fn finish(mut self, stopped_ns: u64, emit: Emit) -> End {
        while self.pass(emit) > 0 || self.maps.calls.is_blocked() {}
        for thread in self.open_calls() {
            self.stream.accept(&self.registry, open_record(&thread), Some(Ending::Detached), emit);
        }
        self.report_losses(emit);
        self.stream.images.analysis.finish(self.stream.side_events.relative(stopped_ns), emit);
        let ts_ns = self.stream.side_events.relative(stopped_ns);
        End { ts_ns, calls: self.stream.calls, lost: self.lost.iter().sum() }
    }

    fn open_calls(&self) -> Vec<Thread> {
        let threads = self.maps.state.threads();
        let mut open: Vec<Thread> = threads.filter(|thread| thread.stack_pointer != 0).collect();
        open.sort_by_key(|thread| thread.head.entered_ns);
        open
    }

    /// Every launch and copy that was entered before this time has been emitted, and so has every
    /// other call, unless it has been open for a second.
    pub fn settled_ns(&self) -> u64 {
        self.settled_ns
    }

    fn earliest_awaited_ns(&self) -> u64 {
        let now_ns = now_ns();
        let is_awaited = |thread: &Thread| {
            let function = self.registry.get(thread.head.plan).and_then(|it| it.function);
            function.is_some_and(|function| matches!(function.class, Class::Launch | Class::Copy))
                || thread.head.entered_ns + OPEN_AFTER_NS > now_ns
        };
        let earliest = self.open_calls().into_iter().find(is_awaited);
        earliest.map_or(now_ns, |thread| thread.head.entered_ns.min(now_ns))
    }

    /// A call waits until the stream has reached its entry, so as not to overtake earlier ones.
    fn report_open_calls(&mut self, position_ns: u64, emit: Emit) {
        let latest_ns = position_ns.min(now_ns().saturating_sub(OPEN_AFTER_NS));
        let is_old = |thread: &Thread| thread.head.entered_ns <= latest_ns;
        let call_of = |thread: &Thread| (thread.head.tid, thread.head.serial);
        let old: Vec<Thread> = self.open_calls().into_iter().filter(is_old).collect();
        let earlier = std::mem::replace(&mut self.reported_open, old.iter().map(call_of).collect());
        let mut fresh: Vec<&Thread> =
            old.iter().filter(|thread| !earlier.contains(&call_of(thread))).collect();
        if !fresh.is_empty() {
            // A thread's state is copied without a lock. If the call is still open, it was copied
            // whole.
            let still_open: HashSet<_> = self.open_calls().iter().map(call_of).collect();
            fresh.retain(|thread| still_open.contains(&call_of(thread)));
        }
        for thread in fresh {
            let is_told = |probed: &&Probed| probed.shown && probed.api.layer() != Layer::Runtime;
            if let Some(probed) = self.registry.get(thread.head.plan).filter(is_told) {
                let call = self.stream.decode_open(probed, open_record(thread));
                self.stream.describe_communicator(&call, emit);
                emit(Event::Open(call));
            }
        }
    }

    fn report_losses(&mut self, emit: Emit) {
        let Some(mut now) = self.maps.state.losses() else { return };
        let side_events = &self.stream.side_events;
        now[LOST_NOTICES] += side_events.dropped.load(Ordering::Relaxed);
        let from_ns =
            side_events.relative(std::mem::replace(&mut self.losses_checked_ns, now_ns()));
        let ts_ns = side_events.relative(self.losses_checked_ns);
        for (index, (before, now)) in
            self.lost.iter().zip(now).enumerate().filter(|(_, (before, now))| now > before)
        {
            let class = Class::value_variants().get(index);
            if class == Some(&Class::Module) || index == LOST_UNSHOWN {
                self.stream.kernels.values_mut().flatten().for_each(Kernels::forget_lookups);
            }
            let class = class.map_or("bookkeeping".into(), |class| class.name());
            emit(Event::Lost(Lost { ts_ns, from_ns, count: now - before, class }));
        }
        self.lost = now;
    }
}

/// Whether a call that is probed only for its failures has ended in a way that is of no interest.
fn is_routine(probed: &Probed, call: &Call, head: &CallHead) -> bool {
    if probed.api.layer() == Layer::Runtime {
        return call.dur_ns.is_none();
    }
    probed.plan.flags & Plan::ONLY_FAILURES != 0
        && !call.failed()
        && head.ended_ns.saturating_sub(head.entered_ns) < OPEN_AFTER_NS
}

fn open_record(thread: &Thread) -> Record<'_> {
    Record { head: &thread.head, data: &thread.data, long_texts: &[] }
}

impl Stream {
    fn accept(&mut self, registry: &Registry, record: Record, ending: Option<Ending>, emit: Emit) {
        let head = record.head;

        self.deliver_side_events(head.ended_ns, emit);
        if !self.kernels.contains_key(&head.pid) {
            self.await_announcement(head.pid, emit);
        }
        let Some(probed) = registry.get(head.plan) else { return };
        let spared = if head.result as u32 == 0 { Plan::HOLD_AT_FAILURE } else { 0 };
        let may_hold = probed.plan.flags & Plan::HOLDS & !spared != 0;
        let evidence =
            if may_hold { self.side_events.take_evidence(head) } else { Evidence::default() };
        let mut call = self.decode(probed, Record { long_texts: &evidence.long_texts, ..record });
        if !probed.shown {
            return;
        }
        call.ended = call.ended.or(ending);
        if is_routine(probed, &call, head) {
            return;
        }
        if !evidence.options.is_empty() {
            compilers::spell_options(&mut call, probed.function, evidence.options);
        }
        let ts_ns = call.ts_ns;
        let pid = call.pid;
        if let Some(environment) = evidence.environment {
            emit(Event::Environment(Environment { ts_ns, ..environment }));
        }
        let seen = Interpreted { call: &call, function: probed.function };
        if call.failed() && seen.status() == Some(OUT_OF_MEMORY) {
            self.sampler.request_reading(ts_ns);
        }
        self.arguments.entry(pid).or_default().observe(seen, probed, record, emit);
        call.image = self.images.observe(seen, evidence.image, evidence.program_files, emit);
        for (source, text) in evidence.logs {
            emit(Event::Log(Log {
                ts_ns,
                pid,
                tid: Some(call.tid),
                image: call.image,
                source,
                text,
            }));
        }
        if let Some(detail) = evidence.detail {
            emit(Event::Detail(Detail { ts_ns, ..detail }));
        }
        self.describe_communicator(&call, emit);
        self.calls += 1;
        emit(Event::Call(call));
    }

    fn describe_communicator(&mut self, call: &Call, emit: Emit) {
        if let Some(communicator) = self.communicators.observe(call) {
            emit(Event::Communicator(communicator));
        }
    }

    fn decode(&mut self, probed: &Probed, record: Record) -> Call {
        let mut call = self.recent.decode(probed, record, self.side_events.epoch_ns);
        self.kernels.entry(call.pid).or_default()[call.api.index()]
            .observe(&mut call, probed, record);
        call
    }

    /// Decodes a call that has not ended, without learning from it: it will come again.
    fn decode_open(&mut self, probed: &Probed, record: Record) -> Call {
        let mut call = self.recent.decode(probed, record, self.side_events.epoch_ns);
        match self.kernels.get(&call.pid) {
            Some(by_api) => by_api[call.api.index()].preview(&mut call, probed, record),
            None => Kernels::default().preview(&mut call, probed, record),
        }
        call
    }

    fn forget_exited(&mut self, position_ns: u64) {
        for (pid, _) in self.exited.extract_if(|_, exit_ns| *exit_ns + OPEN_CHECK_NS < position_ns)
        {
            self.kernels.remove(&pid);
            self.arguments.remove(&pid);
            self.communicators.forget(pid);
            self.images.forget(pid);
            if Target(pid).has_ended() {
                self.side_events.discard_evidence(pid);
            }
        }
    }

    /// A thread's first call may be that of a new program, and must not overtake the news of it.
    fn await_execs(&self, announced: u64) {
        let deadline_ns = now_ns() + ANNOUNCEMENT_WAIT_NS;
        while self.side_events.execs.load(Ordering::Acquire) < announced && now_ns() < deadline_ns {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    fn await_announcement(&mut self, pid: u32, emit: Emit) {
        let deadline_ns = now_ns() + ANNOUNCEMENT_WAIT_NS;
        while !self.kernels.contains_key(&pid) && now_ns() < deadline_ns {
            match self.side_events.take_due(u64::MAX - 1) {
                Some(event) => self.deliver(event, emit),
                None => self.side_events.wait(Duration::from_millis(10)),
            }
        }
    }

    fn deliver_side_events(&mut self, until_ns: u64, emit: Emit) {
        while let Some(event) = self.side_events.take_due(until_ns) {
            self.deliver(event, emit);
        }
    }

    fn deliver(&mut self, event: Event, emit: Emit) {
        if let Event::Process(process) = &event {
            self.exited.remove(&process.pid);
            if process.change == Change::Exit {
                self.exited.insert(process.pid, self.side_events.epoch_ns + process.ts_ns);
            } else {
                let parent = process.parent.filter(|_| process.change == Change::Fork);
                let inherited = parent.and_then(|parent| self.kernels.get(&parent)).cloned();
                self.kernels.insert(process.pid, inherited.unwrap_or_default());
                self.arguments.remove(&process.pid);
                self.communicators.forget(process.pid);
                self.images.forget(process.pid);
            }
        }
        self.sampler.observe(&event);
        if let Event::Library(library) = &event {
            if library.api.is_driver_of(Vendor::Amd)
                && let Some(kernels) = self.kernels.get_mut(&library.pid)
            {
                kernels[library.api.index()].adopt(self.side_events.take_kernels(library.pid));
            }
            let vendor = library.api.vendor().filter(|_| library.api.is_driver());
            match vendor.filter(|vendor| self.described.insert(*vendor)) {
                Some(Vendor::Nvidia) => {
                    self.images.analysis.assign(Task::DescribeMachine { ts_ns: library.ts_ns })
                }
                Some(Vendor::Amd) => kfd::devices(&self.topology, library.ts_ns)
                    .into_iter()
                    .map(Event::Device)
                    .for_each(&mut *emit),
                None => {}
            }
        }
        emit(event);
    }
}

#[cfg(test)]
#[path = "collector_tests.rs"]
mod tests;
