//! The events: the public format. Capture produces them, a recording is a file of them, and
//! everything else sees nothing but them.

mod call;
mod reader;
mod value;
mod writer;

pub use call::{Call, Ending, Interpreted, Launch};
pub use reader::Reader;
pub use value::{Address, Fields, Value};
pub use writer::{Writer, write_json};

use crate::api::Api;
use crate::image;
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
    /// GPU code that a call took or produced. It comes before the call that cites it.
    Image(Image),
    /// A finished call. Calls are in order of completion.
    Call(Call),
    /// A call that is still running after a second. The `call` with its `tid` and `ts_ns` closes it.
    Open(Call),
    /// Events that were dropped.
    Lost(Lost),
    /// Something that limits what this recording can show.
    Notice(Notice),
    /// Always last in a complete recording.
    End(End),
    #[serde(other, skip_serializing)]
    #[schemars(skip)]
    Unknown,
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Attach,
    Command,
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
pub struct Library {
    pub ts_ns: u64,
    pub pid: u32,
    pub api: Api,
    pub path: String,
    /// From the file's name.
    pub version: Option<String>,
    /// It could be called before its probes were in place, so calls may be missing.
    pub late: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Image {
    pub ts_ns: u64,
    pub pid: u32,
    pub id: u64,
    /// Null if the bytes could not be read.
    pub kind: Option<image::Kind>,
    pub bytes: Option<u64>,
    /// Null for a large image that stayed in its file.
    pub sha256: Option<String>,
    /// The file that holds it; null for one built in memory.
    pub origin: Option<Origin>,
    /// `sm_90` is machine code, and `compute_90` is PTX.
    pub targets: Vec<String>,
    /// gputrace did not get all of the bytes that the driver was given.
    pub cut: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Origin {
    pub path: String,
    pub offset: u64,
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct End {
    pub ts_ns: u64,
    pub calls: u64,
    pub lost: u64,
}
