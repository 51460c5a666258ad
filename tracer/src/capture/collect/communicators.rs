//! Describes each communicator of a process once, at its first use.

use crate::api::{Meaning, Role};
use crate::capture::target::Target;
use crate::capture::target::deadline::read_in_time;
use crate::capture::vendor::nccl::communicators;
use crate::event::{Call, Communicator};
use foldhash::{HashMap, HashSet};

/// Of one process. Further ones are not read.
const MAX_HANDLES: usize = 1024;

#[derive(Default)]
pub struct Communicators {
    /// By process: the handles that have been read, with success or without.
    tried: HashMap<u32, HashSet<u64>>,
}

impl Communicators {
    /// Returns the event that must precede `call`, if any.
    pub fn observe(&mut self, call: &Call) -> Option<Communicator> {
        if call.api.is_driver() {
            return None;
        }
        let call = call.interpret();
        let handle = call.handle(Role::Communicator)?;
        let Call { ts_ns, pid, api, .. } = *call;
        let tried = self.tried.entry(pid).or_default();
        if call.meaning() == Meaning::DestroyCommunicator {
            tried.remove(&handle);
        }
        let is_used = call.meaning().is_communication() && call.was_accepted();
        if !is_used || tried.len() >= MAX_HANDLES || !tried.insert(handle) {
            return None;
        }
        let read = move || Ok(communicators::identity(&Target(pid).live_thread(), handle));
        let Ok(Some(found)) = read_in_time(&format!("the memory of {pid}"), read) else {
            log::info!("process {pid}: communicator {handle:#x} is gone, or has an unknown layout");
            return None;
        };
        Some(found.event(ts_ns, pid, api, handle))
    }

    /// The process has ended, or runs another program.
    pub fn forget(&mut self, pid: u32) {
        self.tried.remove(&pid);
    }
}
