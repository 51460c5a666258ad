//! The events: the public format. Capture produces them, a recording is a file of them, and
//! everything else sees nothing but them.

mod call;
mod codec;
mod communicator;
mod counters;
mod detail;
mod display;
mod finding;
mod gpu_time;
mod image;
mod kept;
mod machine;
mod snapshot;
mod stack;
mod value;

pub use call::{Call, Ending, Interpreted, Launch};
pub use codec::reader::Reader;
pub use codec::writer::{Lines, Writer, compressor, is_compressed, write_json};
pub use communicator::{Communicator, Launched};
pub use counters::{Counters, DeviceCounters, ThrottleCause, Throttling, Xid};
pub use detail::{Backing, Detail, Fault, FaultedWork, HostMapping, KernelArguments};
pub use finding::{Alert, Citation, Finding, Severity};
pub use gpu_time::{GpuSpan, GpuTime, GpuWork, IdleSample, WorkItem, WorkKind};
pub use image::{Hit, Image, ImagePolicy, Log, LogSource, Origin, Search};
pub use kept::{Dropped, State};
pub use machine::{
    Access, AmdFiles, Device, DeviceSample, Driver, Environment, Library, NoLibrary, Sample,
};
pub use snapshot::{Snapshot, StackedCall, ThreadState};
pub use stack::{Frame, Stack, StackPolicy};
pub use value::{Address, Fields, Value};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const FORMAT: u32 = 1;

/// One line of a gputrace recording. Times are nanoseconds since the start, sizes are bytes, and
/// what is unknown is null. Readers must skip types and fields that they do not know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Event {
    /// Always first, and written only once capture is ready.
    Start(Start),
    /// A process came under trace, ran a new program, or ended.
    Process(Process),
    /// A process has mapped a GPU library.
    Library(Library),
    /// A process's dynamic loader could not load a GPU library.
    #[serde(rename = "no_library")]
    NoLibrary(NoLibrary),
    /// The GPU-related variables of a process, when it started the driver.
    Environment(Environment),
    /// The NVIDIA driver of the host.
    Driver(Driver),
    /// A GPU of the host.
    Device(Device),
    /// GPU code that a call took or produced. It comes before the call that cites it, and again,
    /// with more, once it has a part in a failure.
    Image(Image),
    /// What a compiler, a linker or the driver said.
    Log(Log),
    /// Where else a symbol is, after a lookup of it failed.
    Search(Search),
    /// A stack, before the first call that cites it. All processes share it.
    Stack(Stack),
    /// What a communicator of NCCL or RCCL is: before the first call that communicates with it, and
    /// with each snapshot after a late attach.
    Communicator(Communicator),
    /// What the arguments of a refused call lead to.
    Detail(Detail),
    /// The pointers among the arguments of a kernel in a graph, or of one that may have faulted.
    #[serde(rename = "kernel_arguments")]
    KernelArguments(KernelArguments),
    /// What the GPU was running when it faulted.
    Fault(Fault),
    /// A finished call. Calls are in order of completion.
    Call(Call),
    /// A call that is still running after a second. The `call` with its `tid` and `ts_ns` closes
    /// it.
    Open(Call),
    /// The memory of a process as the system sees it, about once a second.
    Sample(Sample),
    /// What the GPU did for a process in a window of time, or why that is not known.
    #[serde(rename = "gpu_time")]
    GpuTime(GpuTime),
    /// What the host was doing while the GPU had nothing to do.
    #[serde(rename = "idle_sample")]
    IdleSample(IdleSample),
    /// How busy a GPU was, and whether it was throttled, about once a second.
    Counters(Counters),
    /// An error that NVIDIA's driver reported for a GPU.
    Xid(Xid),
    /// Where each thread of a process is: at an attach, and when a call has stalled.
    Snapshot(Snapshot),
    /// Events that were dropped.
    Lost(Lost),
    /// Second in a recording whose oldest events `--keep` has dropped. Next come those of them
    /// that later events may cite, a `lost` for each class of the rest, and `state`.
    Dropped(Dropped),
    /// Part of what gputrace had worked out from every event before the cut. Whoever can read it
    /// has no use for the lines before it, and so nothing is lost to them.
    State(State),
    /// Something that limits what this recording can show.
    Notice(Notice),
    /// An error or a warning, as soon as its rule is sure, and once for each cause.
    Alert(Alert),
    /// What the recording gputrace concluded. A replay ignores these, and concludes afresh.
    Finding(Finding),
    /// Always last in a complete recording.
    End(End),
    /// A line for `-v`, on its way from the capture to stderr. It is never recorded.
    #[schemars(skip)]
    Diagnostic { message: String },
    #[serde(other, skip_serializing)]
    #[schemars(skip)]
    Unknown,
}

impl Event {
    /// The process that the event concerns, if it concerns only one.
    pub fn pid(&self) -> Option<u32> {
        match self {
            Self::Call(Call { pid, .. })
            | Self::Open(Call { pid, .. })
            | Self::Process(Process { pid, .. })
            | Self::Library(Library { pid, .. })
            | Self::NoLibrary(NoLibrary { pid, .. })
            | Self::Environment(Environment { pid, .. })
            | Self::Image(Image { pid, .. })
            | Self::Log(Log { pid, .. })
            | Self::Search(Search { pid, .. })
            | Self::Communicator(Communicator { pid, .. })
            | Self::Detail(Detail { pid, .. })
            | Self::KernelArguments(KernelArguments { pid, .. })
            | Self::Fault(Fault { pid, .. })
            | Self::Sample(Sample { pid, .. })
            | Self::Counters(Counters { pid, .. })
            | Self::Xid(Xid { pid, .. })
            | Self::GpuTime(GpuTime { pid, .. })
            | Self::IdleSample(IdleSample { pid, .. })
            | Self::Snapshot(Snapshot { pid, .. })
            | Self::Finding(Finding { pid, .. }) => Some(*pid),
            Self::Alert(alert) => Some(alert.finding.pid),
            Self::Notice(notice) => notice.pid,
            Self::Start(_)
            | Self::Driver(_)
            | Self::Device(_)
            | Self::Stack(_)
            | Self::Lost(_)
            | Self::Dropped(_)
            | Self::State(_)
            | Self::End(_)
            | Self::Diagnostic { .. }
            | Self::Unknown => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Start {
    pub format: u32,
    /// Of gputrace.
    pub version: String,
    /// The wall-clock time of `ts_ns` 0, in RFC 3339.
    pub time: String,
    pub host: Option<String>,
    pub kernel: String,
    pub options: CaptureOptions,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CaptureOptions {
    pub mode: Mode,
    /// As given to `--calls`.
    pub calls: String,
    pub images: ImagePolicy,
    /// Left out if the gputrace that made the recording took no stacks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stacks: Option<StackPolicy>,
    /// No return probes were placed, so every call has `ended` `unobserved`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub entry_only: bool,
    /// Some launches have `inferred_ns`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub sample_returns: bool,
    /// PyTorch's allocator was followed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tensors: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Attach,
    Command,
    /// Every GPU process in a cgroup.
    Cgroup,
    /// Every GPU process on the host.
    Host,
}

impl Mode {
    /// Whether more processes may come after all have ended.
    pub fn is_open_ended(self) -> bool {
        matches!(self, Self::Cgroup | Self::Host)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Process {
    pub ts_ns: u64,
    /// As gputrace sees it.
    pub pid: u32,
    /// As the process sees itself.
    pub ns_pid: Option<u32>,
    pub parent: Option<u32>,
    pub change: Change,
    pub command: Option<Vec<String>>,
    pub container: Option<String>,
    /// The Kubernetes pod, as `NAMESPACE/NAME`, or its UID if the name could not be learnt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// From RANK, or its MPI and Slurm equivalents.
    pub rank: Option<u32>,
    /// At exit: the exit code, or 128 plus the signal.
    pub exit_status: Option<i32>,
    /// At exit: the signal that killed it.
    pub signal: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    /// It was running when gputrace attached.
    Attach,
    /// gputrace started it.
    Start,
    Fork,
    Exec,
    Exit,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Lost {
    /// They were dropped between `from_ns` and `ts_ns`.
    pub ts_ns: u64,
    pub from_ns: u64,
    pub count: u64,
    /// A class of `--calls`, or `bookkeeping` for what would not have been a `call`.
    pub class: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Notice {
    pub ts_ns: u64,
    pub pid: Option<u32>,
    pub message: String,
    /// Calls may have been made that are neither recorded nor counted as lost.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub calls_missed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct End {
    pub ts_ns: u64,
    pub calls: u64,
    pub lost: u64,
}
