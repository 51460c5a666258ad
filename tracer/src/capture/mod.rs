//! From probes to events. The only user of aya and `/proc`; it never writes to a target.

pub mod activity;
mod allowance;
mod attach;
mod bpf;
mod clock;
mod collect;
mod counters;
mod diagnostics;
mod evidence;
mod notices;
pub mod process;
mod self_test;
mod stacks;
mod target;
mod vendor;

pub use bpf::abilities::{check_privileges, release as kernel_release};
pub use collect::collector::Emit;
pub use process::tracker::traceable;

pub use counters::usage::measure as measure_usage;
pub use counters::watch::watch_counters;
pub use process::survey::{Survey, survey};
pub use self_test::{Specimen, empty_probes, self_test, trace_specimens};
pub use target::rights::Rights;
pub use vendor::nvidia::nvml::ask_nvml;

use crate::event::{CaptureOptions, Event, FORMAT, ImagePolicy, Mode, StackPolicy, Start};
use anyhow::{Context, Result};
use clock::now_ns;
use collect::collector::Collector;
use collect::intake::Intake;
use collect::pipeline::on_own_thread;
use collect::side_events::SideEvents;
use diagnostics::Diagnostics;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use notices::NoticeReader;
use serde::{Deserialize, Serialize};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;
use tracer_common::watched;
use vendor::nvidia::progress::GpuTimer;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub subject: Subject,
    /// As given to `--calls`.
    pub calls: String,
    pub images: ImagePolicy,
    pub stacks: StackPolicy,
    pub entry_only: bool,
    pub sample_returns: bool,
    /// Whether to emit [`Event::Diagnostic`].
    pub verbose: bool,
    /// Whether to read the progress of the GPUs.
    pub gpu_time: bool,
    /// Whether to follow PyTorch's allocator.
    pub tensors: bool,
    /// Folders in which programs are likely to find GPU libraries.
    pub library_path: Vec<PathBuf>,
    /// Where AMD's kernel driver describes its GPUs.
    pub topology: PathBuf,
}

impl Request {
    /// The default calls, without images or stacks.
    pub fn new(subject: Subject) -> Self {
        let folders = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        Self {
            subject,
            calls: "default".into(),
            images: ImagePolicy::None,
            stacks: StackPolicy::None,
            entry_only: false,
            sample_returns: false,
            verbose: false,
            gpu_time: true,
            tensors: false,
            library_path: std::env::split_paths(&folders)
                .filter_map(|it| it.canonicalize().ok())
                .collect(),
            topology: vendor::amd::kfd::topology_folder(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Subject {
    /// These and their descendants.
    Processes(Vec<u32>),
    /// The next process that `parent` forks, which will run `program`, and its descendants.
    NextChild { parent: u32, program: PathBuf },
    /// Every GPU process in the cgroup with this folder and id, and below it.
    Cgroup(PathBuf, u64),
    /// Every GPU process that gputrace can see.
    Host,
}

impl Subject {
    fn mode(&self) -> Mode {
        match self {
            Self::Processes(_) => Mode::Attach,
            Self::NextChild { .. } => Mode::Command,
            Self::Cgroup(..) => Mode::Cgroup,
            Self::Host => Mode::Host,
        }
    }

    /// Whether processes are taken in as they turn out to use a GPU.
    fn is_watched(&self) -> bool {
        self.mode().is_open_ended()
    }

    fn watched(&self) -> u64 {
        match self {
            Self::Cgroup(_, id) => *id,
            Self::Host => watched::HOST,
            _ => watched::NOTHING,
        }
    }

    /// A cgroup's id is its inode.
    pub fn cgroup(folder: PathBuf) -> Result<Self> {
        Ok(Self::Cgroup(folder.clone(), folder.metadata()?.ino()))
    }

    /// A cgroup goes when its container or service ends, though a restart makes another in its
    /// place.
    pub fn is_gone(&self) -> bool {
        let Self::Cgroup(folder, id) = self else { return false };
        !folder.metadata().is_ok_and(|now| now.ino() == *id)
    }
}

/// Where live events come from.
pub trait Source {
    /// Emits what has happened since the last call, after a short wait if nothing had.
    fn poll(&mut self, emit: Emit) -> Result<()>;

    /// By the monotonic clock: the calls that were entered before this time have been emitted, as
    /// far as [`Collector::settled_ns`] says.
    fn settled_ns(&self) -> u64 {
        0
    }

    /// Stops tracing, and emits the remaining events and `end`.
    fn finish(self: Box<Self>, emit: Emit) -> Result<()>;
}

/// When this returns, no call of the subject goes unseen.
pub fn start(request: &Request) -> Result<Box<dyn Source>> {
    Ok(on_own_thread("joiner", Capture::start(request)?)?)
}

/// Joins the collected calls to their stacks and to the GPU's progress.
struct Capture {
    start: Option<Start>,
    intake: Box<dyn Source + Send>,
    relay: stacks::Relay,
    snapshots: stacks::Snapshots,
    diagnostics: Option<Diagnostics>,
    gpu_timer: GpuTimer,
}

impl Capture {
    fn start(request: &Request) -> Result<Self> {
        if request.verbose {
            diagnostics::switch_on();
        }
        // Each process has links of its own, and each of its libraries is held open.
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
        let bpf::load::Loaded { programs, control, output, stacks, code_maps } =
            bpf::load::load(request.subject.watched())?;
        let diagnostics = Diagnostics::start(&programs.hooks);
        let (mapper, relay) = stacks::start(stacks, code_maps)?;
        let mapper = Arc::new(mapper);
        let start = Start {
            format: FORMAT,
            version: env!("CARGO_PKG_VERSION").into(),
            time: humantime::format_rfc3339_micros(SystemTime::now()).to_string(),
            host: nix::unistd::gethostname().ok().map(|name| name.to_string_lossy().into_owned()),
            kernel: bpf::abilities::release(),
            options: CaptureOptions {
                mode: request.subject.mode(),
                calls: request.calls.clone(),
                images: request.images,
                stacks: Some(request.stacks),
                entry_only: request.entry_only,
                sample_returns: request.sample_returns && programs.abilities.sessions,
                tensors: request.tensors,
            },
        };
        let registry = Arc::<attach::plan::Registry>::default();
        let side_events = Arc::new(SideEvents::new(now_ns()));
        let (stop, running) = std::io::pipe()?;
        let notice_reader = NoticeReader::start(
            request,
            programs,
            control,
            mapper.clone(),
            registry.clone(),
            side_events.clone(),
            stop,
        )?;
        let activity = Arc::<activity::Activity>::default();
        let snapshots = stacks::Snapshots::new(side_events.clone(), mapper.clone(), request.stacks);
        stacks::sample_idle_time(activity.clone(), side_events.clone(), mapper, request.stacks)?;
        let gpu_timer = GpuTimer::new(request, side_events.epoch_ns, activity);
        let collector = Collector::new(output, registry, side_events, request);
        let intake = on_own_thread("collector", Intake::new(collector, notice_reader, running))?;
        Ok(Self { start: Some(start), intake, relay, snapshots, diagnostics, gpu_timer })
    }
}

impl Source for Capture {
    fn poll(&mut self, emit: Emit) -> Result<()> {
        self.start.take().into_iter().for_each(|start| emit(Event::Start(start)));
        if let Some(diagnostics) = &mut self.diagnostics {
            diagnostics.drain(emit);
        }
        let emit: Emit = &mut |event| {
            self.snapshots.observe(&event);
            emit(event);
        };
        let (relay, gpu_timer) = (&mut self.relay, &mut self.gpu_timer);
        self.intake.poll(&mut |event| forward(event, relay, gpu_timer, emit))?;
        relay.release(&mut |event| gpu_timer.pass(event, emit));
        self.gpu_timer.poll(self.intake.settled_ns(), self.relay.is_holding(), emit);
        self.snapshots.poll();
        Ok(())
    }

    fn finish(self: Box<Self>, emit: Emit) -> Result<()> {
        let Self { start, intake, mut relay, diagnostics, mut gpu_timer, .. } = *self;
        start.into_iter().for_each(|start| emit(Event::Start(start)));
        let mut end = None;
        intake.finish(&mut |event| match event {
            Event::End(last) => end = Some(last),
            _ => forward(event, &mut relay, &mut gpu_timer, emit),
        })?;
        let end = end.context("capture failed")?;
        relay.finish(&mut |event| gpu_timer.pass(event, emit));
        gpu_timer.finish(end.ts_ns, emit);
        if let Some(mut diagnostics) = diagnostics {
            diagnostics.drain(emit);
        }
        emit(Event::End(end));
        Ok(())
    }
}

/// Takes an event from the collector on its way out.
fn forward(event: Event, relay: &mut stacks::Relay, gpu_timer: &mut GpuTimer, emit: Emit) {
    gpu_timer.observe(&event);
    relay.pass(event, &mut |event| gpu_timer.pass(event, emit));
}

/// Locks `mutex`. A thread that panicked with it must not take the capture down too.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
