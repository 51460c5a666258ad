//! The thread that answers the probes' notices. Traced threads wait for it, so it does nothing
//! that can block on gputrace's output.

use super::decode::Record;
use super::evidence::Gatherer;
use super::kernel::{self, Control, Programs};
use super::mailbox::Mailbox;
use super::plan::Registry;
use super::probes::{Probes, Scope};
use super::target::{FileKey, Target};
use super::tree::Tree;
use super::{Request, Subject, libraries, now_ns};
use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, poll};
use std::fs::File;
use std::io::PipeReader;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use tracer_common::{Notice, follow};
use zerocopy::FromBytes;

const TICK_MS: u16 = 250;

pub struct Attendant {
    notices: RingBuf<MapData>,
    settings: kernel::SettingsMap,
    desk: Desk,
}

/// What answering a notice needs.
struct Desk {
    tree: Tree,
    gatherer: Gatherer,
    followed: HashMap<MapData, u32, u32>,
    holds: HashMap<MapData, Notice, u32>,
    registry: Arc<Registry>,
    mailbox: Arc<Mailbox>,
}

impl Attendant {
    /// When this returns, the subject is being traced.
    pub fn new(request: &Request, programs: Programs, control: Control, registry: Arc<Registry>, mailbox: Arc<Mailbox>) -> Result<Self> {
        let scope = match request.subject {
            _ if kernel::return_probes_trip_seccomp(&kernel::release()) => Scope::Process,
            Subject::Processes(_) if programs.entry.scopes_by_process() => Scope::Process,
            _ => Scope::File,
        };
        let Control { notices, plans, followed, holds, settings } = control;
        let selection = request.calls.parse().map_err(anyhow::Error::msg)?;
        let tree = Tree::new(Probes::new(programs, plans, registry.clone(), selection, scope), mailbox.clone());
        let mut desk = Desk { tree, gatherer: Gatherer::default(), followed, holds, registry, mailbox };
        match &request.subject {
            Subject::Processes(pids) => desk.attach(pids)?,
            Subject::NextChild { parent, program } => desk.expect_child(*parent, program)?,
        }
        Ok(Self { notices, settings, desk })
    }

    /// Answers notices until the other end of `stop` is closed, then takes the probes off.
    pub fn run(mut self, stop: PipeReader) -> Result<()> {
        let mut next_tick_ns = 0;
        loop {
            let mut watched = [PollFd::new(self.notices.as_fd(), PollFlags::POLLIN), PollFd::new(stop.as_fd(), PollFlags::POLLIN)];
            let _ = poll(&mut watched, TICK_MS);
            if watched[1].any() == Some(true) {
                break;
            }
            self.settings.change(|settings| settings.heartbeat = settings.heartbeat.wrapping_add(1))?;
            self.answer_all();
            if now_ns() >= next_tick_ns {
                next_tick_ns = now_ns() + u64::from(TICK_MS) * 1_000_000;
                self.check_on_processes();
            }
        }
        self.settings.change(|settings| settings.stopped = 1)?;
        self.answer_all();
        self.desk.tree.probes.detach();
        Ok(())
    }

    fn answer_all(&mut self) {
        while let Some(bytes) = self.notices.next() {
            if let Ok((notice, record)) = Notice::ref_from_prefix(&bytes) {
                self.desk.answer(notice, record);
            }
        }
    }

    /// Catches what no notice told of: a library in a static program, or an exit whose notice was lost.
    fn check_on_processes(&mut self) {
        self.desk.tree.poll_unwatched(now_ns());
        let mut ended = self.desk.tree.pids();
        ended.retain(|pid| self.desk.followed.get(pid, 0).is_err() || !Path::new(&Target(*pid).path("")).exists());
        // A notice is sent before the process is gone, so any that is coming has arrived.
        ended.retain(|pid| Target(*pid).status().is_none_or(|status| status.has_ended()));
        self.answer_all();
        for pid in ended {
            let _ = self.desk.followed.remove(&pid);
            self.desk.tree.exit(pid, now_ns(), None);
        }
    }
}

impl Desk {
    fn answer(&mut self, notice: &Notice, record: &[u8]) {
        let Notice { ts_ns, pid, tid, kind, detail } = *notice;
        let is_held = || self.holds.get(notice, 0).is_ok();
        match kind {
            Notice::FORK => self.tree.fork(pid, detail, ts_ns),
            Notice::EXEC => self.tree.exec(pid, ts_ns, detail != 0),
            Notice::EXIT => self.tree.exit(pid, ts_ns, Some(detail)),
            Notice::LIBRARIES => self.tree.libraries_changed(pid, Target(tid), ts_ns, &is_held),
            Notice::CALL => {
                if let Some(record) = Record::parse(record).filter(|_| is_held())
                    && let Some(probed) = self.registry.get(record.head.plan)
                {
                    let evidence = self.gatherer.gather(probed, record);
                    // If the thread went on meanwhile, what was read may be anything.
                    if is_held() {
                        self.mailbox.leave_evidence(tid, record.head.serial, evidence);
                    }
                }
            }
            _ => {}
        }
        match kind {
            Notice::LIBRARIES | Notice::CALL => drop(self.holds.remove(notice)),
            _ => self.gatherer.forget(pid),
        }
    }

    fn attach(&mut self, pids: &[u32]) -> Result<()> {
        let mut pending = pids.iter().map(|pid| traceable(*pid)).collect::<Result<Vec<_>>>()?;
        // Children forked from now on are announced, so this ends once the earlier ones are found.
        while !pending.is_empty() {
            for pid in pending.drain(..) {
                if !self.tree.contains(pid) {
                    self.followed.insert(pid, follow::TREE, 0).context("too many processes")?;
                    self.tree.attach(pid);
                }
            }
            let is_unseen_child = |target: &Target| {
                let has_traced_parent = |status: super::target::Status| {
                    !status.has_ended() && status.number("PPid").is_some_and(|parent| self.tree.contains(parent))
                };
                target.0 != Target::own().0 && self.followed.get(&target.0, 0).is_err() && !self.tree.contains(target.0)
                    && target.status().is_some_and(has_traced_parent)
            };
            pending.extend(Target::all().filter(is_unseen_child).map(|target| target.0));
        }
        Ok(())
    }

    /// Probes the loaders that the command may use, so that it is held before its first library runs.
    fn expect_child(&mut self, parent: u32, program: &Path) -> Result<()> {
        let programs = [program, Path::new("/bin/sh")].into_iter().filter_map(|path| File::open(path).ok());
        let mut loaders: Vec<String> = programs.filter_map(|file| libraries::interpreter(&file)).collect();
        loaders.retain(|_| self.tree.probes.scope == Scope::File);
        for path in loaders {
            let Ok(file) = File::open(&path) else { continue };
            let metadata = file.metadata()?;
            let device = format!("{:02x}:{:02x}", libc::major(metadata.dev()), libc::minor(metadata.dev()));
            let key = FileKey { device, inode: metadata.ino(), path };
            if let Ok(Some(_)) = self.tree.probes.examine(&key, file) {
                self.tree.probes.cover(parent, &key).with_context(|| format!("cannot place a probe on {}", key.path))?;
            }
        }
        Ok(self.followed.insert(parent, follow::NEXT_CHILD, 0)?)
    }
}

/// The id of the process that has the thread `id`, or why it cannot be traced.
pub fn traceable(id: u32) -> Result<u32> {
    let status = Target(id).status().with_context(|| format!("there is no process {id}; `gputrace ps` lists those that use a GPU"))?;
    let pid = status.number("Tgid").unwrap_or(id);
    ensure!(!status.has_ended(), "process {pid} has already exited");
    ensure!(status.number("Kthread") != Some(1), "{pid} is a kernel thread, not a program");
    ensure!(pid != Target::own().0, "gputrace cannot trace itself");
    Ok(pid)
}
