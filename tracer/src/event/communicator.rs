//! A communicator, as its library describes it.

use super::Address;
use crate::api::Api;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// It is read from the library's private memory, so there is none if that has an unknown layout.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Communicator {
    pub ts_ns: u64,
    pub pid: u32,
    pub api: Api,
    /// As this process's calls pass it.
    pub handle: Address,
    /// The library's hash of it, which all its ranks share.
    pub id: Address,
    /// Of this process in it.
    pub rank: u32,
    /// How many ranks it has.
    pub size: u32,
    /// The library's own counts. They are read with each snapshot after a late attach.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub launched: Option<Launched>,
}

/// The collectives that a rank has launched since its communicator was made. Symmetric and
/// copy-engine ones are not counted, and as a rule nor are those in graphs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Launched {
    pub broadcast: u64,
    pub reduce: u64,
    pub all_gather: u64,
    pub reduce_scatter: u64,
    pub all_reduce: u64,
}

impl Launched {
    pub fn by_kind(self) -> [(&'static str, u64); 5] {
        [
            ("Broadcast", self.broadcast),
            ("Reduce", self.reduce),
            ("AllGather", self.all_gather),
            ("ReduceScatter", self.reduce_scatter),
            ("AllReduce", self.all_reduce),
        ]
    }

    pub fn total(self) -> u64 {
        self.by_kind().into_iter().map(|(_, count)| count).fold(0, u64::saturating_add)
    }
}
