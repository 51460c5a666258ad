//! `serve --keep`: a kept recording of each GPU process, which is saved when the process is in
//! trouble. Half of the quota is for those being written, and half for the saved ones.

use super::archive::{Archive, ENDING, Reason};
use super::file::most_bytes;
use super::skipped::{Skipped, is_routine, time_of};
use super::{Keeper, ReservedKept};
use crate::cli::files::destination::cannot_write;
use crate::cli::launch::invoker::{Invoker, as_invoker};
use crate::event::{Alert, Change, End, Event, Finding, Severity};
use crate::live::Preamble;
use crate::text::bytes;
use anyhow::{Context, Result, bail, ensure};
use foldhash::HashMap;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

/// A process that fails in a loop is saved no more often than this, but for its death.
const SAVE_PERIOD: Duration = Duration::from_secs(60);
/// The call that a process died in can follow its exit.
const EXIT_SETTLING: Duration = Duration::from_millis(300);
/// Of a process that has no file yet.
const MAX_EARLY_EVENTS: usize = 256;
/// Each takes a thread and a few megabytes of memory.
const MAX_FILES: usize = 256;

pub struct Recordings {
    files: Files,
    preamble: Preamble,
    processes: HashMap<u32, Recorded>,
    messages: Receiver<String>,
}

/// Where the recordings go.
struct Files {
    running: PathBuf,
    size: u64,
    /// For the recordings in `running`, and how much of it those may come to need.
    room: u64,
    promised: u64,
    count: usize,
    /// The time of the latest event.
    latest_ns: u64,
    archive: Archive,
    messages: Sender<String>,
    _lock: File,
}

struct Recorded {
    pid: u32,
    output: Output,
    calls: u64,
    lost: u64,
    /// Why it is to be saved, and when it last was.
    trouble: Option<Reason>,
    saved_at: Option<Instant>,
    exited_at: Option<Instant>,
}

enum Output {
    /// It has not used a GPU yet, as most processes that map a driver never do.
    Early(Vec<Event>),
    /// There was no room for its file. It has the first events that are not routine, and counts of
    /// the rest.
    Waiting(Vec<Event>, Skipped),
    File(Keeper),
    /// It has outgrown its room, or a write failed.
    None,
}

impl Recordings {
    pub fn open(folder: &Path, size: u64, quota: u64) -> Result<Self> {
        let room = quota / 2;
        ensure!(
            room >= most_bytes(size, size / 4),
            "--quota must be at least 8 times --keep, which is {}",
            bytes(8 * size)
        );
        let running = folder.join("running");
        let saved = folder.join("saved");
        let make_folders = || {
            // They hold every user's command lines.
            let mut builder = DirBuilder::new();
            builder.recursive(true).mode(0o700);
            builder.create(&running)?;
            builder.create(&saved)?;
            require_own(folder, true)?;
            require_own(&running, false)?;
            require_own(&saved, false)?;
            File::open(&running)
        };
        let lock = as_invoker(make_folders).with_context(|| cannot_write(folder))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            bail!("another gputrace keeps its recordings in {}", folder.display());
        }
        let (sender, messages) = mpsc::channel();
        let archive = Archive::open(saved, room, &running, sender.clone())
            .with_context(|| cannot_write(folder))?;
        // A folder that cannot be written is found now, and not when a job is in trouble.
        ReservedKept::open(&running.join(format!("0{ENDING}")), size)?;
        Ok(Self {
            files: Files {
                running,
                size,
                room,
                promised: 0,
                count: 0,
                latest_ns: 0,
                archive,
                messages: sender,
                _lock: lock,
            },
            preamble: Preamble::default(),
            processes: HashMap::default(),
            messages,
        })
    }

    pub fn apply(&mut self, event: &Event) {
        // Each file has an end of its own.
        if matches!(event, Event::End(_)) {
            return;
        }
        self.files.latest_ns = self.files.latest_ns.max(time_of(event).unwrap_or(0));
        if let Event::Process(about) = event
            && about.change != Change::Exit
            && self.processes.get(&about.pid).is_none_or(|former| former.exited_at.is_some())
        {
            let new = Recorded::new(about.pid, self.preamble.events().to_vec());
            if let Some(former) = self.processes.insert(about.pid, new) {
                former.close(&mut self.files);
            }
        }
        let Some(pid) = event.pid() else {
            self.preamble.add(event);
            return self.processes.values_mut().for_each(|it| it.write(event, &mut self.files));
        };
        if let Some(process) = self.processes.get_mut(&pid) {
            process.write(event, &mut self.files);
        }
        // The next process may need the room at once.
        if matches!(event, Event::Process(about) if about.change == Change::Exit) {
            self.count_promises();
        }
    }

    /// Takes the counts of events that did not reach `apply`.
    pub(super) fn skip(&mut self, pid: u32, skipped: Skipped) {
        let Some(process) = self.processes.get_mut(&pid) else { return };
        if skipped.has_calls() {
            process.ask_for_file(&mut self.files);
        } else if matches!(process.output, Output::Early(_)) {
            return;
        }
        skipped.into_events().for_each(|lost| process.write(&lost, &mut self.files));
    }

    fn count_promises(&mut self) {
        let size = self.files.size;
        self.files.promised = self.processes.values().map(|it| it.most_bytes(size)).sum();
    }

    /// Takes a finding that `serve` has announced.
    pub fn add_finding(&mut self, finding: &Finding) {
        let reason = match (finding.rule.as_str(), finding.severity) {
            ("stalled-call", Severity::Warning) | ("stalled-host", _) => Reason::Stall,
            (_, Severity::Error) => Reason::Error,
            _ => return,
        };
        let Some(process) = self.processes.get_mut(&finding.pid) else { return };
        let alert = Alert { ts_ns: self.files.latest_ns, finding: finding.clone() };
        process.write(&Event::Alert(alert), &mut self.files);
        process.trouble = process.trouble.max(Some(reason));
    }

    /// Flushes, saves and closes what is due. To be called after each diagnosis. Returns what the
    /// user is to be told.
    pub fn tend(&mut self) -> Vec<String> {
        let is_over = |it: &Recorded| it.exited_at.is_some_and(|at| at.elapsed() >= EXIT_SETTLING);
        for (_, process) in self.processes.extract_if(|_, process| is_over(process)) {
            process.close(&mut self.files);
        }
        self.count_promises();
        for process in self.processes.values_mut() {
            process.admit_if_waiting(&mut self.files);
            let is_rested = process.saved_at.is_none_or(|at| at.elapsed() >= SAVE_PERIOD);
            if is_rested && process.exited_at.is_none() {
                process.save_if_in_trouble(&mut self.files);
            }
            process.with_keeper(&mut self.files, Keeper::flush);
        }
        self.keep_within_room();
        self.messages.try_iter().collect()
    }

    /// A head has no fixed size, so recordings that were let in may come to need too much.
    fn keep_within_room(&mut self) {
        let size = self.files.size;
        loop {
            self.count_promises();
            let largest = self.processes.values_mut().max_by_key(|it| it.most_bytes(size));
            let Some(largest) = largest.filter(|_| self.files.promised > self.files.room) else {
                return;
            };
            largest.save_if_in_trouble(&mut self.files);
            largest.give_up(&mut self.files, "the recordings have outgrown half of --quota");
        }
    }

    /// Saves those that are in trouble, and deletes the rest. Returns what the user is to be told.
    pub fn finish(mut self) -> Vec<String> {
        for process in self.processes.into_values() {
            process.close(&mut self.files);
        }
        self.files.archive.finish();
        self.messages.try_iter().collect()
    }
}

impl Files {
    fn path(&self, pid: u32) -> PathBuf {
        self.running.join(format!("{pid}{ENDING}"))
    }

    fn require_room(&self) -> Result<()> {
        let needed = most_bytes(self.size, 0);
        ensure!(self.count < MAX_FILES, "{MAX_FILES} others have one");
        ensure!(self.promised + needed <= self.room, "--quota has no room for another");
        Ok(())
    }

    fn create(&mut self, pid: u32) -> Result<Keeper> {
        let keeper = Keeper::start(ReservedKept::open(&self.path(pid), self.size)?)?;
        self.promised += most_bytes(self.size, 0);
        self.count += 1;
        Ok(keeper)
    }

    /// Returns whether everything had been written.
    fn delete(&mut self, pid: u32, keeper: Keeper) -> io::Result<()> {
        let finished = keeper.finish();
        let _ = as_invoker(|| fs::remove_file(self.path(pid)));
        self.count -= 1;
        finished
    }

    fn tell(&self, pid: u32, cause: &str) {
        let _ = self.messages.send(format!("process {pid} has no recording: {cause}"));
    }
}

impl Recorded {
    fn new(pid: u32, preamble: Vec<Event>) -> Self {
        let output = Output::Early(preamble);
        Self { pid, output, calls: 0, lost: 0, trouble: None, saved_at: None, exited_at: None }
    }

    fn write(&mut self, event: &Event, files: &mut Files) {
        if let Event::Process(about) = event
            && about.change == Change::Exit
        {
            self.exited_at = Some(Instant::now());
            if about.exit_status.is_some_and(|status| status != 0) {
                self.trouble = Some(Reason::Death);
            }
        }
        if let Output::Early(early) = &mut self.output {
            if matches!(event, Event::Sample(_)) {
                return;
            }
            if !shows_gpu_use(event) && early.len() < MAX_EARLY_EVENTS {
                return early.push(event.clone());
            }
            self.ask_for_file(files);
        }
        let Output::Waiting(early, skipped) = &mut self.output else {
            return self.append(event, files);
        };
        // Failures leave room for what says which program runs.
        let limit = if shows_gpu_use(event) { MAX_EARLY_EVENTS } else { 2 * MAX_EARLY_EVENTS };
        if is_routine(event) || matches!(event, Event::Lost(_)) || early.len() >= limit {
            skipped.add(event, files.latest_ns);
        } else {
            early.push(event.clone());
        }
    }

    fn ask_for_file(&mut self, files: &mut Files) {
        let Output::Early(early) = &mut self.output else { return };
        let early = std::mem::take(early);
        match files.require_room() {
            Ok(()) => self.begin_file(early, files),
            Err(refusal) => {
                files.tell(self.pid, &refusal.to_string());
                self.output = Output::Waiting(early, Skipped::default());
            }
        }
    }

    fn admit_if_waiting(&mut self, files: &mut Files) {
        let Output::Waiting(early, skipped) = &mut self.output else { return };
        if self.exited_at.is_some() || files.require_room().is_err() {
            return;
        }
        let mut events = std::mem::take(early);
        events.extend(std::mem::take(skipped).into_events());
        let _ = files.messages.send(format!("process {} is recorded from now on", self.pid));
        self.begin_file(events, files);
    }

    fn begin_file(&mut self, events: Vec<Event>, files: &mut Files) {
        match files.create(self.pid) {
            Ok(keeper) => self.output = Output::File(keeper),
            Err(error) => return self.give_up(files, &format!("{error:#}")),
        }
        events.iter().for_each(|event| self.append(event, files));
    }

    fn append(&mut self, event: &Event, files: &mut Files) {
        match event {
            Event::Call(_) => self.calls += 1,
            Event::Lost(lost) => self.lost += lost.count,
            _ => {}
        }
        self.with_keeper(files, |keeper| keeper.write(event));
    }

    fn with_keeper(&mut self, files: &mut Files, act: impl FnOnce(&mut Keeper) -> io::Result<()>) {
        if let Output::File(keeper) = &mut self.output
            && let Err(error) = act(keeper)
        {
            self.give_up(files, &error.to_string());
        }
    }

    fn give_up(&mut self, files: &mut Files, cause: &str) {
        if let Output::File(keeper) = std::mem::replace(&mut self.output, Output::None) {
            let _ = files.delete(self.pid, keeper);
        }
        files.tell(self.pid, cause);
    }

    fn save_if_in_trouble(&mut self, files: &mut Files) {
        let has_file = matches!(self.output, Output::File(_));
        let Some(reason) = self.trouble.take_if(|_| has_file) else { return };
        self.saved_at = Some(Instant::now());
        let end = Event::End(End { ts_ns: files.latest_ns, calls: self.calls, lost: self.lost });
        let saver = files.archive.saver(self.pid, reason, end);
        self.with_keeper(files, |keeper| keeper.share(saver));
    }

    fn close(mut self, files: &mut Files) {
        self.save_if_in_trouble(files);
        if let Output::File(keeper) = self.output
            && let Err(error) = files.delete(self.pid, keeper)
        {
            files.tell(self.pid, &error.to_string());
        }
    }

    /// The most disk that its recording can come to take, unless the head grows.
    fn most_bytes(&self, size: u64) -> u64 {
        let Output::File(Keeper { sizes, .. }) = &self.output else { return 0 };
        let most = most_bytes(size, sizes.head.load(Ordering::Relaxed));
        match self.exited_at {
            Some(_) => most.min(2 * sizes.file.load(Ordering::Relaxed)),
            None => most,
        }
    }
}

/// Whoever else can change a folder can have a link in it lead the recordings anywhere. In a sticky
/// one, such as /tmp, they cannot replace what is there.
fn require_own(folder: &Path, may_be_sticky: bool) -> io::Result<()> {
    let found = fs::metadata(folder)?;
    let invoker = Invoker::under_sudo().map(|invoker| invoker.rights.uid);
    let user = invoker.unwrap_or(nix::unistd::geteuid().as_raw());
    let is_guarded = may_be_sticky && found.mode() & libc::S_ISVTX != 0;
    let flaw = if ![user, 0].contains(&found.uid()) {
        "is another user's"
    } else if found.mode() & 0o022 != 0 && !is_guarded {
        "can be written by its group or by others; `chmod go-w` mends that"
    } else {
        return Ok(());
    };
    Err(io::Error::other(format!("{} {flaw}", folder.display())))
}

fn shows_gpu_use(event: &Event) -> bool {
    let is_of_any_process = matches!(
        event,
        Event::Process(_) | Event::Library(_) | Event::NoLibrary(_) | Event::Notice(_)
    );
    event.pid().is_some() && !is_of_any_process
}
