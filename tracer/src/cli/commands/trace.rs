//! `gputrace -p PID` and `gputrace -- COMMAND`.

use crate::capture::{Source, Subject};
use crate::cli::allocator::Releaser;
use crate::cli::arguments::parse_duration;
use crate::cli::capturing::Capturing;
use crate::cli::files::destination::is_stdout;
use crate::cli::files::kept::parse_size;
use crate::cli::launch::command::{self, Streams};
use crate::cli::launch::signals::{self, Signals};
use crate::cli::outlet::Outlet;
use crate::cli::recompile::Recompiler;
use crate::cli::sinks::{Failure, Recording, Sinks};
use crate::cli::verbose::Verbose;
use crate::cli::{is_closed_pipe, say};
use crate::event::{Event, Notice};
use crate::live::Alerts;
use crate::output::report::Report;
use crate::text::counted;
use crate::tui::{Closer, Exit, Feed, Origin, Screen, Transcript, terminal};
use anyhow::{Result, anyhow, ensure};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

/// After the command has exited, how long what it left running has to map a GPU library.
const GRACE: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    capturing: Capturing,

    /// Write events to stdout as JSON Lines; a command's own stdout then goes to stderr
    #[arg(long)]
    json: bool,

    /// Print one line a call: to stderr with a command, and otherwise to stdout
    #[arg(long, conflicts_with = "json")]
    text: bool,

    /// Show the TUI, which is the default on a terminal unless a command is given
    #[arg(long, conflicts_with_all = ["json", "text"])]
    tui: bool,

    /// Show nothing until the summary, as with a command
    #[arg(short, long, conflicts_with_all = ["json", "text", "tui"])]
    quiet: bool,

    /// Also write the events to FILE, compressed if it ends in .zst; - is the same as --json
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Keep FILE to about SIZE of the newest calls, such as 100MB, and what is needed to explain
    /// them
    #[arg(long, value_name = "SIZE", requires = "output", value_parser = parse_size)]
    keep: Option<u64>,

    /// Stop tracing after this long, such as 30s or 5m; a command runs on
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    duration: Option<Duration>,
}

impl Options {
    fn has_command(&self) -> bool {
        !self.capturing.command.is_empty()
    }

    /// Turns `-o -` into `--json`.
    fn resolve_stdout(&mut self) -> Result<()> {
        if self.output.take_if(|path| is_stdout(path)).is_none() {
            return Ok(());
        }
        ensure!(self.keep.is_none(), "--keep needs a file for -o; stdout cannot be trimmed");
        ensure!(
            !self.tui && (!self.text || self.has_command()),
            "-o - writes the events to stdout, which --text or --tui would use too"
        );
        self.json = true;
        Ok(())
    }

    fn shows_tui(&self) -> Result<bool> {
        match terminal::check() {
            Err(why) if self.tui => Err(anyhow!("--tui needs a terminal, but {why}; try --text")),
            usable => Ok(self.tui
                || usable.is_ok() && !(self.json || self.text || self.quiet || self.has_command())),
        }
    }
}

pub fn run(mut options: Options) -> Result<u8> {
    options.resolve_stdout()?;
    let has_command = options.has_command();
    let shows_tui = options.shows_tui()?;
    let signals = Signals::block(has_command)?;
    if shows_tui {
        signals.refuse_suspension()?;
    }
    let request = options.capturing.request()?;
    let reserve = |path| Recording::reserve(path, options.keep);
    let recording = options.output.as_deref().map(reserve).transpose()?;
    let file_limit = getrlimit(Resource::RLIMIT_NOFILE)?;
    let (transcript, diverted) =
        (shows_tui && has_command).then(Transcript::open).transpose()?.unzip();
    let source = options.capturing.start(&request, signals.inherited.mask())?;
    if has_command && let Some(status) = signals.status_if_interrupted() {
        return Ok(status);
    }

    let streams = match diverted {
        Some(output) => Streams::Diverted(output),
        None if options.json => Streams::StdoutToStderr,
        None => Streams::Inherited,
    };
    let child = has_command
        .then(|| command::start(&options.capturing.command, streams, signals.inherited, file_limit))
        .transpose()?;
    let command = child.as_ref().map(|child| child.id());
    let closer = Closer::default();
    let to_close = closer.clone();
    let was_signalled = Arc::new(AtomicBool::new(false));
    let to_mark = was_signalled.clone();
    let stop = signals.watch(command, move |heard| {
        to_mark.store(true, Ordering::Relaxed);
        if heard.is_final {
            to_close.close();
        }
    });
    let traced = open_sinks(&options, recording, shows_tui).and_then(|sinks| {
        let deadline = options.duration.and_then(|duration| Instant::now().checked_add(duration));
        let feed = Feed::default();
        let origin = Origin::Live(transcript.clone());
        let on_exit = move |exit| command.into_iter().for_each(|pid| leave_to_command(exit, pid));
        Session {
            screen: shows_tui.then(|| Screen::open(&feed, origin, closer, on_exit)).transpose()?,
            feed,
            alerts: Alerts::default(),
            recompiler: Recompiler::default(),
            outlet: Outlet::to(sinks)?,
            verbose: options.capturing.verbose.then(Verbose::new),
            command,
            command_ended: None,
            subject: request.subject,
            announced_wait: false,
            was_signalled,
        }
        .run(source, &stop, deadline)
    });
    let Some(mut child) = child else { return traced.map(|()| 0) };
    // Whatever became of the trace, the command runs to its end.
    transcript.iter().for_each(Transcript::release);
    let trouble = traced
        .err()
        .filter(|error| !is_closed_pipe(error))
        .inspect(|error| say(format_args!("{error:#}")));
    let status = command::exit_status(child.wait()?);
    transcript.iter().for_each(Transcript::drain);
    Ok(if trouble.is_some() { crate::cli::CANNOT_RUN_THE_COMMAND } else { status })
}

/// Without its screen, the trace of a command goes on as if there had been none.
fn leave_to_command(exit: Exit, pid: u32) {
    if exit == Exit::Interrupt {
        let _ = terminal::signal_job(Signal::SIGINT);
    } else if signals::is_running(Pid::from_raw(pid as i32)) {
        say("the command runs on, and is still traced (Ctrl-C interrupts it)");
    }
}

fn open_sinks(options: &Options, recording: Option<Recording>, shows_tui: bool) -> Result<Sinks> {
    let mut sinks = Sinks::default();
    if let Some(file) = recording {
        sinks.add_recording(file)?;
    }
    if options.json {
        sinks.add_json()?;
    }
    if options.has_command() {
        if options.text {
            sinks.add_text(io::stderr())?;
        }
    } else if !(shows_tui || options.quiet || options.json) {
        sinks.add_text(io::stdout())?;
    }
    Ok(sinks)
}

/// One trace, from its first event to its summary.
struct Session {
    feed: Feed,
    alerts: Alerts,
    screen: Option<Screen>,
    recompiler: Recompiler,
    outlet: Outlet,
    verbose: Option<Verbose>,
    command: Option<u32>,
    command_ended: Option<Instant>,
    subject: Subject,
    announced_wait: bool,
    was_signalled: Arc<AtomicBool>,
}

impl Session {
    fn run(
        mut self,
        mut source: Box<dyn Source>,
        stop: &AtomicBool,
        deadline: Option<Instant>,
    ) -> Result<()> {
        let started = Instant::now();
        let mut releaser = Releaser::start();
        let mut polled = Ok(());
        while polled.is_ok()
            && !stop.load(Ordering::Relaxed)
            && !self.outlet.has_failed()
            && deadline.is_none_or(|deadline| Instant::now() < deadline)
            && !self.was_quit()
            && !self.is_over()
        {
            polled = source.poll(&mut |event| self.accept(event));
            self.raise_alerts(started.elapsed());
            self.outlet.flush_if_due();
            releaser.release_if_due();
        }
        let stopped_early = polled.is_err() || self.outlet.has_failed();
        if stopped_early {
            self.note_early_stop(if polled.is_err() { "the capture" } else { "an output" });
        }
        let captured = source.finish(&mut |event| self.accept(event)).and(polled);
        let mut failures = self.outlet.finish();
        self.feed.catch_up();

        // The last state stays up, unless there is an error to tell or a signal had a part in it.
        let has_failed = captured.is_err() || !failures.is_empty();
        let closes_now = has_failed || self.was_signalled.load(Ordering::Relaxed);
        let until = if closes_now { Some(Instant::now()) } else { deadline };
        let shown = self.screen.map_or(Ok(()), |screen| screen.wait(until));
        if let Some(verbose) = &mut self.verbose {
            verbose.flush();
        }

        // A closed pipe alone ends the trace quietly.
        failures.sort_by_key(Failure::is_closed_pipe);
        if !failures.first().is_some_and(Failure::is_closed_pipe) {
            let mut report = Report::of(&self.feed.observed().model);
            report.complete &= !has_failed;
            report.gaps.extend(failures.iter().map(|failure| {
                format!("{} lacks every event since a write to it failed", failure.name)
            }));
            io::stderr().write_all(report.to_string().as_bytes())?;
        }
        let written = failures.into_iter().next().map_or(Ok(()), |first| Err(first.into_error()));
        captured.and(written).and(shown)
    }

    /// Tells the summary, and the outputs that still work, why the trace does not reach the end.
    fn note_early_stop(&mut self, what_failed: &str) {
        let ts_ns = self.feed.observed().model.duration_ns();
        let message =
            format!("tracing stopped early because {what_failed} failed; later calls are missing");
        self.accept(Event::Notice(Notice { ts_ns, pid: None, message, calls_missed: false }));
    }

    fn accept(&mut self, event: Event) {
        if let Some(verbose) = &mut self.verbose {
            verbose.accept(&event, self.screen.as_ref().is_some_and(Screen::is_open));
        }
        if matches!(event, Event::Diagnostic { .. }) {
            return;
        }
        match &event {
            Event::Image(image) => self.recompiler.hold(image),
            Event::End(end) => self.conclude(end.ts_ns),
            _ => {}
        }
        if self.outlet.is_empty() {
            return self.feed.apply(event);
        }
        // The TUI and the summary show findings, so alerts are only for the sinks.
        self.alerts.observe(&event);
        self.feed.apply_borrowed(&event);
        self.outlet.write(event);
    }

    fn raise_alerts(&mut self, elapsed: Duration) {
        let Some(observed) = self.feed.try_observed() else { return };
        let alerts = self.alerts.poll(&observed.model, elapsed);
        drop(observed);
        alerts.into_iter().for_each(|alert| self.accept(alert));
    }

    /// Adds the events that come just before `end`.
    fn conclude(&mut self, end_ns: u64) {
        let logs = self.recompiler.logs(&self.feed.observed().model, end_ns);
        logs.into_iter().for_each(|log| self.accept(Event::Log(log)));
        let alerts = self.alerts.finish(&self.feed.observed().model, end_ns);
        alerts.into_iter().for_each(|alert| self.accept(alert));
        let findings = crate::diagnose::findings(&self.feed.observed().model);
        findings.into_iter().for_each(|finding| self.accept(Event::Finding(finding)));
    }

    fn was_quit(&self) -> bool {
        self.command.is_none() && self.screen.as_ref().is_some_and(|screen| !screen.is_open())
    }

    /// Whether everything worth waiting for has ended.
    fn is_over(&mut self) -> bool {
        let Some(observed) = self.feed.try_observed() else { return false };
        let model = &observed.model;
        let running = || model.processes().filter(|process| !process.has_exited());
        match &self.subject {
            Subject::Host => return false,
            Subject::Cgroup(..) => return self.subject.is_gone() && running().next().is_none(),
            _ => {}
        }
        let all_have_ended = model.processes().next().is_some() && running().next().is_none();
        let Some(command) = self.command.filter(|_| !all_have_ended) else { return all_have_ended };
        if signals::is_running(Pid::from_raw(command as i32))
            || self.command_ended.get_or_insert_with(Instant::now).elapsed() < GRACE
        {
            return false;
        }
        // A daemon that the command left behind is not waited for, unless it uses a GPU.
        let others = running().filter(|process| process.pid != command);
        let gpu_users = others.filter(|process| process.uses_gpu()).count() as u64;
        let has_terminal = !self.screen.as_ref().is_some_and(Screen::is_open);
        if gpu_users > 0 && has_terminal && !self.announced_wait {
            self.announced_wait = true;
            say(format_args!(
                "the command has ended; still tracing {} that it left running (Ctrl-C stops)",
                counted(gpu_users, "process")
            ));
        }
        gpu_users == 0
    }
}
