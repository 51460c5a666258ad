//! The communicators of one process, and the collectives that it called on each.
//!
//! A process sees only its own rank. [`rank`] lifts that out of its model, and [`job`] puts the
//! ranks of a communicator together, whichever recordings they are from.

pub mod job;
pub mod lateness;
pub mod operation;
pub mod rank;

use crate::api::{Api, Meaning, Role};
use crate::event::{self, Address, Call, Ending, Interpreted, Launched, Library};
use fnv::FnvBuildHasher;
use operation::Operation;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;

/// The latest collectives of a communicator that are kept one by one.
pub const MAX_ARRIVALS: usize = 1024;
/// Of one process. One that is destroyed, or was not used under trace, makes way for a new one.
const MAX_COMMUNICATORS: usize = 128;
const MAX_OPEN_CALLS: usize = 64;

/// One collective, as one rank called it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Arrival {
    pub operation: Operation,
    pub ts_ns: u64,
    /// When the process's next wait for the GPU ended.
    pub waited_ns: Option<u64>,
    /// Of its signature and all earlier ones.
    pub digest: u64,
    pub stack: Option<u64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Traffic {
    pub meaning: Meaning,
    pub count: u64,
    /// `None` once the size of one was not known.
    pub bytes: Option<u64>,
    pub total_ns: u64,
}

/// The library's own counts, which were the same at every reading from `since_ns` to `seen_ns`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Tally {
    pub launched: Launched,
    pub since_ns: u64,
    pub seen_ns: u64,
}

/// How far the count of a rank's collectives can be trusted.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Counting {
    /// Every one since the communicator was made is counted.
    FromStart,
    /// An unknown number came before the first.
    MidRun,
    /// Some may be missing anywhere, or run in graphs.
    Unreliable,
}

/// One process's part in a communicator.
#[derive(Clone, Serialize, Deserialize)]
pub struct Membership {
    pub api: Api,
    /// `None` once it is destroyed.
    pub handle: Option<u64>,
    /// The library's own name for the communicator.
    pub hash: Option<u64>,
    /// A digest of the arguments that made it, which its ranks share too.
    pub origin: Option<u64>,
    pub rank: Option<u32>,
    pub size: Option<u32>,
    /// Read it through [`crate::model::Model::counting_of`], which knows of losses.
    counting: Counting,
    /// How many collectives were called. The last of `arrivals` has this number.
    pub count: u64,
    pub arrivals: VecDeque<Arrival>,
    pub traffic: Vec<Traffic>,
    #[serde(default)]
    pub tally: Option<Tally>,
    splits: u64,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Communicators {
    pub memberships: Vec<Membership>,
    /// Calls on communicators for which there was no room.
    pub omitted_calls: u64,
    /// By thread: the calls that are known not to have returned.
    open: BTreeMap<u32, Call>,
    /// The library had its probes before its first call.
    is_traced_from_start: bool,
    /// Some arrival has no `waited_ns` yet.
    has_unwaited: bool,
}

/// `--keep` saves these, so the hash must be the same in every build.
fn digest(value: impl std::hash::Hash) -> u64 {
    FnvBuildHasher::default().hash_one(value)
}

impl Membership {
    fn new(api: Api, handle: u64, counting: Counting) -> Self {
        Self {
            api,
            handle: Some(handle),
            hash: None,
            origin: None,
            rank: None,
            size: None,
            counting,
            count: 0,
            arrivals: VecDeque::new(),
            traffic: Vec::new(),
            tally: None,
            splits: 0,
        }
    }

    /// What to call the communicator, if its ranks can be told to belong together.
    pub fn id(&self) -> Option<Address> {
        self.hash.or(self.origin).map(Address)
    }

    /// Counts a collective, unless that was done while the call was open.
    fn arrive(&mut self, call: Interpreted) {
        let operation = Operation::of(call);
        let latest = self.arrivals.back();
        if operation.is_empty() || latest.is_some_and(|latest| latest.ts_ns == call.ts_ns) {
            return;
        }
        let digest = digest((latest.map(|latest| latest.digest), operation.signature()));
        if self.arrivals.len() == MAX_ARRIVALS {
            self.arrivals.pop_front();
        }
        let Call { ts_ns, stack, .. } = *call;
        self.arrivals.push_back(Arrival { operation, ts_ns, waited_ns: None, digest, stack });
        self.count += 1;
    }

    fn add_tally(&mut self, launched: Launched, ts_ns: u64) {
        let unchanged = self.tally.filter(|tally| tally.launched == launched);
        let since_ns = unchanged.map_or(ts_ns, |tally| tally.since_ns);
        self.tally = Some(Tally { launched, since_ns, seen_ns: ts_ns });
    }

    fn add_traffic(&mut self, call: Interpreted) {
        let meaning = call.meaning();
        let traffic = match self.traffic.iter().position(|it| it.meaning == meaning) {
            Some(index) => &mut self.traffic[index],
            None => {
                self.traffic.push_mut(Traffic { meaning, count: 0, bytes: Some(0), total_ns: 0 })
            }
        };
        traffic.count += 1;
        let both = traffic.bytes.zip(Operation::of(call).bytes());
        traffic.bytes = both.map(|(earlier, bytes)| earlier.saturating_add(bytes));
        traffic.total_ns = traffic.total_ns.saturating_add(call.dur_ns.unwrap_or(0));
    }
}

impl Communicators {
    pub fn has_open_call(&self, tid: u32) -> bool {
        self.open.contains_key(&tid)
    }

    pub(super) fn add_library(&mut self, library: &Library) {
        self.is_traced_from_start = !library.late;
    }

    pub(super) fn describe(&mut self, described: &event::Communicator) {
        // Counts are read beside the calls, so they can come before the call that makes the
        // communicator has returned, or after the one that destroys it.
        let is_destroyed = |it: &Membership| it.handle.is_none() && it.hash == Some(described.id.0);
        if let Some(launched) = described.launched
            && (launched.total() == 0 || self.memberships.iter().any(is_destroyed))
        {
            return;
        }
        let Some(membership) = self.find_or_add(described.api, described.handle.0) else { return };
        let agrees = |known: Option<u32>, read| known.is_none_or(|known| known == read);
        // The arguments that made it are public, and so are believed first.
        if agrees(membership.rank, described.rank) && agrees(membership.size, described.size) {
            membership.hash = Some(described.id.0);
            membership.rank = Some(described.rank);
            membership.size = Some(described.size);
            if let Some(launched) = described.launched {
                membership.add_tally(launched, described.ts_ns);
            }
        }
    }

    /// A rank has arrived once it is in the call: a first collective waits there for the others.
    pub(super) fn add_open(&mut self, call: Interpreted) {
        self.keep_open(call.call);
        if call.meaning().is_collective()
            && let Some(membership) = self.used_by(call)
        {
            membership.arrive(call);
            self.has_unwaited = true;
        }
    }

    /// Applies a call of a library above the driver.
    pub(super) fn apply(&mut self, call: Interpreted, is_counted: bool, is_captured: bool) {
        self.open.remove(&call.tid);
        if matches!(call.ended, Some(Ending::Died | Ending::Detached)) {
            self.keep_open(call.call);
        }
        if !call.was_accepted() {
            return;
        }
        match call.meaning() {
            Meaning::CreateCommunicator => self.create(call),
            Meaning::CreateCommunicators => self.create_all(call),
            Meaning::DeriveCommunicator => self.derive(call),
            Meaning::DestroyCommunicator => self.destroy(call.handle(Role::Communicator)),
            meaning if meaning.is_communication() => {
                self.communicate(call, is_counted, is_captured)
            }
            _ => {}
        }
    }

    pub(super) fn apply_driver(&mut self, call: Interpreted) {
        // A wait that a library makes for itself says nothing of the program's collectives.
        let is_wait = call.meaning().is_sync() && call.parent_ns.is_none();
        if !self.has_unwaited || !is_wait || !call.succeeded() {
            return;
        }
        self.has_unwaited = false;
        for membership in &mut self.memberships {
            let latest_first = membership.arrivals.iter_mut().rev();
            for arrival in latest_first.take_while(|arrival| arrival.waited_ns.is_none()) {
                if arrival.ts_ns <= call.ts_ns {
                    arrival.waited_ns = Some(call.end_ns());
                } else {
                    self.has_unwaited = true;
                }
            }
        }
    }

    pub(super) fn exec(&mut self) {
        self.memberships.iter_mut().for_each(|membership| membership.handle = None);
        self.open.clear();
        self.is_traced_from_start = false;
    }

    fn keep_open(&mut self, call: &Call) {
        if self.open.len() < MAX_OPEN_CALLS {
            self.open.insert(call.tid, call.clone());
        }
    }

    fn communicate(&mut self, call: Interpreted, is_counted: bool, is_captured: bool) {
        let Some(membership) = self.used_by(call) else {
            self.omitted_calls += 1;
            return;
        };
        if is_counted {
            membership.add_traffic(call);
        }
        if is_captured || call.ended == Some(Ending::Unobserved) {
            membership.counting = Counting::Unreliable;
        }
        if call.meaning().is_collective() {
            membership.arrive(call);
            self.has_unwaited = true;
        }
    }

    fn create(&mut self, call: Interpreted) {
        let small = |role| call.number(role).and_then(|number| u32::try_from(number).ok());
        if let Some(created) = self.add_created(call.api, call.handle(Role::Communicator)) {
            created.origin = call.text(Role::Name).map(digest);
            created.rank = small(Role::Rank);
            created.size = small(Role::Count);
        }
    }

    fn create_all(&mut self, call: Interpreted) {
        let handles = call.list(Role::Communicator);
        for (rank, handle) in (0..).zip(handles) {
            if let Some(created) = self.add_created(call.api, handle.as_u64()) {
                created.origin = Some(digest((call.pid, call.ts_ns)));
                created.rank = Some(rank);
                created.size = handles.len().try_into().ok();
            }
        }
    }

    /// Every rank makes each split, so its number and colour tell the new communicator.
    fn derive(&mut self, call: Interpreted) {
        let parent = call.handle(Role::Source).and_then(|handle| self.position(handle));
        let mut origin = None;
        if let Some(parent) = parent.filter(|_| call.has(Role::Value)) {
            let parent = &mut self.memberships[parent];
            parent.splits += 1;
            origin = parent.origin.map(|it| digest((it, parent.splits, call.number(Role::Value))));
        }
        if let Some(created) = self.add_created(call.api, call.handle(Role::Communicator)) {
            created.origin = origin;
        }
    }

    fn destroy(&mut self, handle: Option<u64>) {
        if let Some(index) = handle.and_then(|handle| self.position(handle)) {
            self.memberships[index].handle = None;
        }
    }

    fn position(&self, handle: u64) -> Option<usize> {
        self.memberships.iter().position(|membership| membership.handle == Some(handle))
    }

    fn used_by(&mut self, call: Interpreted) -> Option<&mut Membership> {
        self.find_or_add(call.api, call.handle(Role::Communicator)?)
    }

    /// A non-blocking split gives its handle later, and so may be met here first.
    fn find_or_add(&mut self, api: Api, handle: u64) -> Option<&mut Membership> {
        if let Some(index) = self.position(handle) {
            return Some(&mut self.memberships[index]);
        }
        let is_whole = self.is_traced_from_start && self.omitted_calls == 0;
        let counting = if is_whole { Counting::FromStart } else { Counting::MidRun };
        self.add(Membership::new(api, handle, counting))
    }

    fn add_created(&mut self, api: Api, handle: Option<u64>) -> Option<&mut Membership> {
        self.destroy(handle);
        self.add(Membership::new(api, handle?, Counting::FromStart))
    }

    fn add(&mut self, membership: Membership) -> Option<&mut Membership> {
        if self.memberships.len() == MAX_COMMUNICATORS {
            let is_only_listed = |it: &Membership| it.tally.is_some() && it.traffic.is_empty();
            let mut memberships = self.memberships.iter();
            let spare = memberships.position(|it| it.handle.is_none() || is_only_listed(it))?;
            let traffic = self.memberships.remove(spare).traffic;
            self.omitted_calls += traffic.iter().map(|traffic| traffic.count).sum::<u64>();
        }
        Some(self.memberships.push_mut(membership))
    }
}

/// Whether a kernel, by its symbol, is one of a collective library's.
pub fn is_collective_kernel(symbol: &str) -> bool {
    // A mangled name starts with `_Z` and the length of the function's name.
    let name = symbol.trim_start_matches("_Z").trim_start_matches(|c: char| c.is_ascii_digit());
    ["nccl", "rccl", "msccl"].iter().any(|prefix| name.starts_with(prefix))
}
