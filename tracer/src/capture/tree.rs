//! The traced processes: keeps each one probed, and reports what becomes of it.

use super::kernel;
use super::libraries::{self, Role};
use super::mailbox::Mailbox;
use super::probes::Probes;
use super::target::{FileKey, Identity, Mapping, Target};
use crate::event::{Change, Event, Library, Notice, Process};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;

#[derive(Default)]
struct Traced {
    ns_pid: Option<u32>,
    parent: Option<u32>,
    identity: Identity,
    /// The command between its fork and its exec is still a copy of gputrace.
    starting: bool,
    /// Without a probed loader, nothing tells of a new library but looking.
    loader_since_ns: Option<u64>,
    seen: HashSet<FileKey>,
    libraries: Vec<Library>,
}

pub struct Tree {
    pub probes: Probes,
    mailbox: Arc<Mailbox>,
    traced: HashMap<u32, Traced>,
    avoid_seccomp: bool,
}

impl Tree {
    pub fn new(probes: Probes, mailbox: Arc<Mailbox>) -> Self {
        let avoid_seccomp = kernel::return_probes_trip_seccomp(&kernel::release());
        Self { probes, mailbox, traced: HashMap::default(), avoid_seccomp }
    }

    pub fn pids(&self) -> Vec<u32> {
        self.traced.keys().copied().collect()
    }

    pub fn contains(&self, pid: u32) -> bool {
        self.traced.contains_key(&pid)
    }

    pub fn attach(&mut self, pid: u32) {
        let (target, since_ns) = (Target(pid), self.mailbox.epoch_ns);
        let parent = target.status().and_then(|status| status.number("PPid"));
        let identity = target.live_thread().identity();
        self.traced.insert(pid, Traced { ns_pid: ns_pid(target), parent, identity, ..Traced::default() });
        self.announce(pid, since_ns, Change::Attach, None);
        self.scan_running(pid, since_ns);
    }

    pub fn fork(&mut self, pid: u32, parent_pid: u32, ts_ns: u64) {
        if self.contains(pid) {
            // It was forked while the attach was looking for children.
            return;
        }
        let mut child = Traced { ns_pid: ns_pid(Target(pid)), parent: Some(parent_pid), ..Traced::default() };
        let Some(parent) = self.traced.get(&parent_pid) else {
            self.traced.insert(pid, Traced { starting: true, ..child });
            return;
        };
        child.identity = parent.identity.clone();
        let inherits_probes = self.probes.scope == super::probes::Scope::File;
        if inherits_probes {
            (child.loader_since_ns, child.seen) = (parent.loader_since_ns, parent.seen.clone());
            let inherited = |library: &Library| Library { ts_ns: self.mailbox.relative(ts_ns), pid, ..library.clone() };
            child.libraries = parent.libraries.iter().map(inherited).collect();
        }
        let libraries = child.libraries.clone();
        self.traced.insert(pid, child);
        self.announce(pid, ts_ns, Change::Fork, None);
        libraries.into_iter().for_each(|library| self.mailbox.post(ts_ns, Event::Library(library)));
        if !inherits_probes {
            self.scan_running(pid, ts_ns);
        }
    }

    pub fn exec(&mut self, pid: u32, ts_ns: u64, by_other_thread: bool) {
        let Some(old) = self.traced.remove(&pid) else { return };
        if by_other_thread {
            // A link belongs to the task that was the main thread.
            self.probes.release(pid);
        }
        let identity = Target(pid).identity();
        self.traced.insert(pid, Traced { ns_pid: old.ns_pid, parent: old.parent, identity, ..Traced::default() });
        self.announce(pid, ts_ns, if old.starting { Change::Start } else { Change::Exec }, None);
        self.scan_loaders(pid, Target(pid));
        let loader_will_tell = self.traced[&pid].loader_since_ns.is_some_and(|since_ns| since_ns < ts_ns);
        if !loader_will_tell {
            self.scan(pid, Target(pid), ts_ns, &|| false);
        }
    }

    pub fn exit(&mut self, pid: u32, ts_ns: u64, wait_status: Option<u32>) {
        if self.traced.get(&pid).is_some_and(|traced| !traced.starting) {
            self.announce(pid, ts_ns, Change::Exit, wait_status);
        }
        self.traced.remove(&pid);
        self.probes.release(pid);
    }

    /// Looks for libraries in the processes whose loader would not tell of them.
    pub fn poll_unwatched(&mut self, now_ns: u64) {
        let unwatched = self.traced.iter().filter(|(_, traced)| traced.loader_since_ns.is_none() && !traced.starting);
        for pid in unwatched.map(|(pid, _)| *pid).collect::<Vec<_>>() {
            self.scan_running(pid, now_ns);
        }
    }

    fn scan_running(&mut self, pid: u32, since_ns: u64) {
        let thread = Target(pid).live_thread();
        // Loaders first, so that a library is either announced by one or already in the second look.
        self.scan_loaders(pid, thread);
        self.scan(pid, thread, since_ns, &|| false);
    }

    fn scan_loaders(&mut self, pid: u32, thread: Target) {
        let mappings = thread.mappings().unwrap_or_default();
        let is_loader = |mapping: &&Mapping| mapping.executable && Role::of_name(&mapping.file.path) == Some(Role::Loader);
        for mapping in mappings.iter().filter(is_loader) {
            self.probe(pid, thread, mapping, 0);
        }
    }

    pub fn libraries_changed(&mut self, pid: u32, thread: Target, ts_ns: u64, is_held: &dyn Fn() -> bool) {
        self.scan(pid, thread, ts_ns, is_held);
        // What the process mapped cannot be learnt once it is gone.
        let is_gone = || thread.mappings().is_err() || Target(pid).status().is_none_or(|status| status.has_ended());
        if !is_held() && is_gone() && self.traced.get(&pid).is_some_and(|traced| traced.libraries.is_empty()) {
            let message = "it loaded a library and ended while gputrace was not running, so calls may have been missed".into();
            self.mailbox.post(ts_ns, Event::Notice(Notice { ts_ns: self.mailbox.relative(ts_ns), pid: Some(pid), message }));
        }
    }

    /// Probes what the process has mapped. Probes placed after `since_ns` are late, unless the
    /// thread that loaded the library `is_held`.
    fn scan(&mut self, pid: u32, thread: Target, since_ns: u64, is_held: &dyn Fn() -> bool) {
        let mut found = Vec::new();
        for mapping in thread.mappings().unwrap_or_default().iter().filter(|mapping| mapping.executable) {
            found.extend(self.probe(pid, thread, mapping, since_ns));
        }
        for mut library in found {
            library.late &= !is_held();
            self.traced.entry(pid).or_default().libraries.push(library.clone());
            self.mailbox.post(since_ns, Event::Library(library));
        }
    }

    fn probe(&mut self, pid: u32, thread: Target, mapping: &Mapping, since_ns: u64) -> Option<Library> {
        let traced = self.traced.get_mut(&pid).filter(|traced| !traced.seen.contains(&mapping.file))?;
        let path = &mapping.file.path;
        let covered = self.probes.role(thread, mapping).and_then(|role| {
            let Some(role) = role else { return Ok(None) };
            traced.seen.insert(mapping.file.clone());
            let is_filtered = || thread.status().and_then(|status| status.number("Seccomp")) != Some(0);
            anyhow::ensure!(
                !(self.avoid_seccomp && role != Role::Loader && is_filtered()),
                "this kernel's return probes could get the process killed by its seccomp filter; \
                 Linux 6.12.14, 6.13.3 and 6.14 are safe"
            );
            Ok(Some((role, self.probes.cover(pid, &mapping.file)?)))
        });
        let ts_ns = self.mailbox.relative(since_ns);
        match covered {
            Ok(None) => {}
            Ok(Some((Role::Loader, probed_ns))) => traced.loader_since_ns = Some(probed_ns),
            Ok(Some((Role::Gpu(api), probed_ns))) => {
                let (version, late) = (libraries::version(path), probed_ns > since_ns);
                return Some(Library { ts_ns, pid, api, path: path.clone(), version, late });
            }
            Err(_) if thread.status().is_none_or(|status| status.has_ended()) => {}
            Err(error) => {
                traced.seen.insert(mapping.file.clone());
                let message = format!("cannot trace {path}: {error:#}");
                self.mailbox.post(since_ns, Event::Notice(Notice { ts_ns, pid: Some(pid), message }));
            }
        }
        None
    }

    fn announce(&self, pid: u32, ts_ns: u64, change: Change, wait_status: Option<u32>) {
        let traced = &self.traced[&pid];
        let Identity { command, container, rank } = traced.identity.clone();
        let wait_status = wait_status.map(|status| status as i32);
        let signal = wait_status.filter(|status| libc::WIFSIGNALED(*status)).map(|status| libc::WTERMSIG(status));
        let process = Process {
            ts_ns: self.mailbox.relative(ts_ns),
            pid,
            ns_pid: traced.ns_pid,
            parent: traced.parent,
            change,
            command,
            container,
            rank,
            exit_status: signal.map(|signal| 128 + signal).or(wait_status.map(|status| libc::WEXITSTATUS(status))),
            signal,
        };
        self.mailbox.post(ts_ns, Event::Process(process));
    }
}

fn ns_pid(target: Target) -> Option<u32> {
    target.status()?.numbers("NSpid").last()
}
