//! Events about GPU code.

use crate::image::{Description, Kind};
use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Whose bytes go into the recording.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum ImagePolicy {
    None,
    /// Those of failed loads and links
    Failed,
    All,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Image {
    pub ts_ns: u64,
    pub pid: u32,
    pub id: u64,
    /// Null if the bytes could not be read.
    pub kind: Option<Kind>,
    pub bytes: Option<u64>,
    /// Null for a large image that stayed in its file.
    pub sha256: Option<String>,
    /// The file that holds it; null for one built in memory.
    pub origin: Option<Origin>,
    /// `sm_90` and `gfx90a` are machine code, and `compute_90` is PTX.
    pub targets: Vec<String>,
    /// gputrace did not get all of the bytes that the driver was given.
    pub cut: bool,
    pub description: Option<Description>,
    /// Why the file that the call named could not be opened.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub open_error: Option<String>,
    /// The bytes, in base64. Images with the same `sha256` carry them once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<String>,
}

impl Image {
    pub fn decoded(&self) -> Option<Result<Vec<u8>, base64::DecodeError>> {
        self.data.as_ref().map(|data| BASE64_STANDARD.decode(data))
    }

    pub fn without_data(&self) -> Self {
        Self {
            sha256: self.sha256.clone(),
            origin: self.origin.clone(),
            targets: self.targets.clone(),
            description: self.description.clone(),
            open_error: self.open_error.clone(),
            data: None,
            ..*self
        }
    }

    pub fn attach(&mut self, bytes: &[u8]) {
        self.data = Some(BASE64_STANDARD.encode(bytes));
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Origin {
    pub path: String,
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Log {
    pub ts_ns: u64,
    pub pid: u32,
    /// If set, the log belongs to the next `call` of this thread.
    pub tid: Option<u32>,
    pub image: Option<u64>,
    pub source: LogSource,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LogSource {
    /// The buffer that the program gave for errors.
    JitError,
    /// What hiprtc said as it compiled or linked.
    Compiler,
    /// The driver's own log. Without `tid`, it is from before the attach.
    Driver,
    /// The latest warning of NCCL or RCCL when a call failed. It may be of another call.
    Collective,
    /// gputrace compiled the saved image again, with the driver.
    RecompiledByDriver,
    /// The same, with ptxas.
    RecompiledByPtxas,
    /// The buffer that the program gave for other messages.
    #[serde(other)]
    JitInfo,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Search {
    pub ts_ns: u64,
    pub pid: u32,
    pub symbol: String,
    pub hits: Vec<Hit>,
}

/// A kernel that is the one sought, or has its name in another spelling.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Hit {
    pub symbol: String,
    /// The loaded image that has it, or null for one that was not seen to be loaded.
    pub image: Option<u64>,
    pub origin: Option<Origin>,
    pub kind: Kind,
}
