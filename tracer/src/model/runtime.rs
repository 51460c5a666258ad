//! Tells the errors that the CUDA runtime raises by itself from those that it only passes on.
//!
//! Of the runtime's calls, only these are recorded: one that fails, the next of its thread, and one
//! that asks for an error's text.

use super::util::room::size_of_json;
use super::util::weight::ENTRY_BYTES;
use crate::api::codes::{self, *};
use crate::api::{Meaning, Returns, Role};
use crate::event::{Call, Interpreted};
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::collections::{BTreeMap, VecDeque};

/// Nothing tells of a thread's exit, so beyond this many, all are forgotten.
const MAX_THREADS: usize = 1 << 12;
const MAX_CODES: usize = 256;
const MAX_SEQUELS: usize = 64;
/// A program that asks for the texts of more codes than this is listing them.
const MAX_UNSEEN: usize = 8;
/// The runtime checks for these itself, so another code of the driver's never becomes one.
pub const OWN_CODES: [i32; 3] = [INVALID_DEVICE, INVALID_PITCH, INVALID_DIRECTION];

#[derive(Default, Serialize, Deserialize)]
pub struct Runtime {
    /// The program itself, and not only a compiler in it, has failed to load the driver.
    pub(super) has_missed_driver: bool,
    /// By thread: its latest call of the driver that did not give success.
    driver_results: HashMap<u32, DriverResult>,
    /// The codes that a traced call of either library has given.
    seen_codes: HashSet<i32>,
    /// The codes with which the driver failed to start. The runtime repeats them without a call.
    start_codes: HashSet<i32>,
    /// By thread: when its latest call was entered, if the runtime refused that.
    refused_ns: HashMap<u32, u64>,
    /// The latest successes that came straight after a refusal, each with the time of that.
    sequels: VecDeque<(u64, Call)>,
    /// By thread: the time and the code of its latest refusal, until the program reports that code.
    #[serde(default)]
    unreported: HashMap<u32, (u64, i32)>,
    /// The latest reports that came only after further calls, each with the time of its refusal.
    #[serde(default)]
    late_reports: VecDeque<(u64, Call)>,
    /// By code.
    unseen: BTreeMap<i32, Unseen>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct DriverResult {
    ts_ns: u64,
    code: i32,
    /// It is a failure, and the program has not yet been told of an error that it may have become.
    is_untold: bool,
}

/// An error that the program was told of, and that no traced call gave.
#[derive(Serialize, Deserialize)]
pub struct Unseen {
    pub code: i32,
    pub name: SmolStr,
    /// The first call that showed it.
    pub call: Call,
    pub count: u64,
}

impl Runtime {
    /// Applies a call of NVIDIA's driver that did not give success.
    pub(super) fn apply_driver(&mut self, call: Interpreted) {
        let Some(code) = call.code.filter(|code| *code != NOT_READY) else { return };
        if self.driver_results.len() >= MAX_THREADS {
            self.driver_results.clear();
        }
        let is_untold = !call.is_answer();
        self.driver_results.insert(call.tid, DriverResult { ts_ns: call.ts_ns, code, is_untold });
        self.see(code);
        let starts = matches!(call.meaning(), Meaning::Initialise | Meaning::RetainPrimaryContext);
        if starts && self.start_codes.len() < MAX_CODES {
            self.start_codes.insert(code);
        }
    }

    /// Applies a call of the runtime. Returns whether it is a failure of the runtime's own.
    pub(super) fn apply(&mut self, call: Interpreted) -> bool {
        if matches!(call.meaning(), Meaning::DescribeError | Meaning::RecallError) {
            self.apply_report(call);
            return false;
        }
        let refused_ns = self.refused_ns.remove(&call.tid);
        let Some(code) = call.code else { return false };
        if code == 0 {
            self.sequels.extend(refused_ns.map(|refused_ns| (refused_ns, call.call.clone())));
            self.sequels.drain(..self.sequels.len().saturating_sub(MAX_SEQUELS));
            return false;
        }
        let is_own = !call.is_answer() && !self.passes_on(call, code);
        self.see(code);
        if let Some(result) = self.driver_results.get_mut(&call.tid) {
            result.is_untold &= result.ts_ns < call.ts_ns;
        }
        if is_own {
            if self.refused_ns.len().max(self.unreported.len()) >= MAX_THREADS {
                self.refused_ns.clear();
                self.unreported.clear();
            }
            self.unreported.insert(call.tid, (call.ts_ns, code));
            self.refused_ns.insert(call.tid, call.ts_ns);
        }
        is_own
    }

    fn passes_on(&self, call: Interpreted, code: i32) -> bool {
        let inner = self.driver_results.get(&call.tid).filter(|inner| inner.ts_ns >= call.ts_ns);
        let is_translated = |inner: &DriverResult| inner.is_untold && !OWN_CODES.contains(&code);
        // Destructors call the runtime after its shutdown at many an exit.
        code == DEINITIALISED
            || inner.is_some_and(|inner| inner.code == code || is_translated(inner))
            || self.start_codes.contains(&code)
            || STICKY.contains(&code)
            || codes::is_capture_error(code)
    }

    /// Applies a call that shows an error of some earlier call.
    fn apply_report(&mut self, call: Interpreted) {
        let Some((code, name)) = reported(call) else { return };
        if matches!(code, 0 | DEINITIALISED | NOT_READY | PEER_ACCESS_ALREADY_ENABLED) {
            return;
        }
        self.note_report(call.call, code);
        let result = self.driver_results.get_mut(&call.tid);
        if result.is_some_and(|result| std::mem::take(&mut result.is_untold)) {
            self.see(code);
        }
        if !self.seen_codes.contains(&code) && self.unseen.len() <= MAX_UNSEEN {
            let first = || Unseen { code, name, call: call.call.clone(), count: 0 };
            let unseen = self.unseen.entry(code).or_insert_with(first);
            // A program that asks for both the name and the text has had one error.
            unseen.count += u64::from(unseen.call.name == call.name);
        }
    }

    fn note_report(&mut self, call: &Call, code: i32) {
        let Some(&(refused_ns, _)) = self.unreported.get(&call.tid).filter(|it| it.1 == code)
        else {
            return;
        };
        self.unreported.remove(&call.tid);
        if self.sequel(refused_ns).is_some() {
            self.late_reports.push_back((refused_ns, call.clone()));
            self.late_reports.drain(..self.late_reports.len().saturating_sub(MAX_SEQUELS));
        }
    }

    /// The process has started another program. What the earlier one met stays.
    pub(super) fn exec(&mut self) {
        let Self { sequels, late_reports, unseen, .. } = std::mem::take(self);
        *self = Self { sequels, late_reports, unseen, ..Self::default() };
    }

    pub(super) fn weight(&self) -> usize {
        let sequels = self.sequels.iter().chain(&self.late_reports).map(|(_, call)| call);
        let calls = sequels.chain(self.unseen.values().map(|unseen| &unseen.call));
        let threads = self.driver_results.len() + self.refused_ns.len() + self.unreported.len();
        calls.map(size_of_json).sum::<usize>() + threads * ENTRY_BYTES
    }

    /// Makes room. The codes stay, without which a driver's error would pass for the runtime's.
    pub(super) fn forget(&mut self) {
        self.sequels = VecDeque::new();
        self.late_reports = VecDeque::new();
        self.unreported = HashMap::default();
        self.unseen = BTreeMap::new();
        self.refused_ns = HashMap::default();
        self.driver_results = HashMap::default();
    }

    fn see(&mut self, code: i32) {
        if self.seen_codes.len() < MAX_CODES {
            self.seen_codes.insert(code);
        }
    }

    /// The successful call that came straight after the refused one that was entered at `ts_ns`.
    pub fn sequel(&self, ts_ns: u64) -> Option<&Call> {
        self.sequels.iter().find(|(refused_ns, _)| *refused_ns == ts_ns).map(|(_, call)| call)
    }

    /// The call that first reported that refusal, if the program had gone on before it.
    pub fn late_report(&self, ts_ns: u64) -> Option<&Call> {
        self.late_reports.iter().find(|(refused_ns, _)| *refused_ns == ts_ns).map(|(_, call)| call)
    }

    pub fn unseen(&self) -> impl Iterator<Item = &Unseen> {
        let is_unseen = |it: &&Unseen| !self.seen_codes.contains(&it.code);
        self.unseen.values().filter(is_unseen).filter(|_| self.unseen.len() <= MAX_UNSEEN)
    }
}

/// The code that a call returns of an earlier one, or asks the text of, with its name.
fn reported(call: Interpreted) -> Option<(i32, SmolStr)> {
    if call.meaning() == Meaning::RecallError {
        return Some((call.code?, call.outcome()));
    }
    let name = call.text(Role::Value)?;
    let example = call.api.descriptor().numberings.first()?.example;
    let Returns::Code(names) = call.api.returns(example) else { return None };
    let (code, _) = names.0.iter().find(|(_, own)| *own == name)?;
    Some((*code, name))
}
