//! `gputrace serve`.

use crate::capture::{self, Request, Subject};
use crate::cli::allocator::Releaser;
use crate::cli::arguments::parse_duration;
use crate::cli::capturing::Group;
use crate::cli::files::destination::is_stdout;
use crate::cli::files::kept::{Recorder, Recordings, parse_size};
use crate::cli::launch::signals::Signals;
use crate::cli::say;
use crate::cli::verbose::notice_line;
use crate::event::{Event, write_json};
use crate::metrics::http::{self, Server};
use crate::metrics::{Announcement, Fleet, Limits};
use anyhow::{Context, Result, ensure};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::{Duration, Instant};

const REFRESH: Duration = Duration::from_secs(1);
/// However many processes there are, refreshing takes at most one part in this many of the time.
const REFRESH_SHARE: u32 = 20;
const QUEUED_LINES: usize = 1024;

const EXAMPLES: &str = "\
Examples:
  sudo gputrace serve &  curl 127.0.0.1:9477/metrics
  sudo gputrace serve --listen :9477 >>findings.jsonl
  sudo gputrace serve --keep 100MB -o ~/recordings";

/// Trace every GPU process on this host, and serve Prometheus metrics
///
/// Findings go to stdout as JSON lines. /healthz is the health check.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Options {
    /// Where to listen; :PORT is every address, of IPv6 and IPv4
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9477")]
    listen: String,

    /// How many kernels of each process have series of their own; the rest are "other"
    #[arg(long, value_name = "COUNT", default_value_t = 20)]
    top: usize,

    /// How long the series of a process outlast it, so that its end is scraped
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    linger: Duration,

    /// Record about SIZE of each process's newest calls, such as 100MB, and save that when the
    /// process has an error, stalls or dies
    #[arg(long, value_name = "SIZE", requires = "output", value_parser = parse_size)]
    keep: Option<u64>,

    /// The folder for --keep
    #[arg(short, long, value_name = "DIR", requires = "keep")]
    output: Option<PathBuf>,

    /// How much disk --keep may take in all; the oldest saved recordings make room
    #[arg(long, value_name = "SIZE", default_value = "10GB", requires = "keep")]
    #[arg(value_parser = parse_size)]
    quota: u64,

    /// Place no return probes: safe where C++ exceptions cross the driver, but only counts are
    /// known
    #[arg(long)]
    entry_only: bool,

    /// Say on stderr what was probed, and why anything was not
    #[arg(short, long)]
    verbose: bool,

    /// Do not read the GPU's progress, which gives the time of each kernel
    #[arg(long)]
    no_gpu_time: bool,

    /// Follow PyTorch's allocator, to see the tensors inside its cache
    #[arg(long)]
    tensors: bool,

    #[command(flatten)]
    group: Group,
}

pub fn run(options: Options) -> Result<()> {
    let signals = Signals::block(false)?;
    let subject = options.group.subject()?.unwrap_or(Subject::Host);
    capture::check_privileges()?;
    let listener = http::listen(&options.listen).with_context(|| {
        format!(
            "cannot listen on {}; --listen takes an address such as 127.0.0.1:9477",
            options.listen
        )
    })?;
    let address = listener.local_addr()?;
    let to_stdout = options.output.as_deref().is_some_and(is_stdout);
    ensure!(!to_stdout, "--keep needs a folder for -o");
    let kept = options.output.as_deref().zip(options.keep);
    let recordings =
        kept.map(|(folder, size)| Recordings::open(folder, size, options.quota)).transpose()?;
    let request = Request {
        entry_only: options.entry_only,
        verbose: options.verbose,
        gpu_time: !options.no_gpu_time,
        tensors: options.tensors,
        ..Request::new(subject)
    };
    let mut capture = capture::start(&request)?;
    let stop = signals.watch(None, |_| {});
    let mut fleet = Fleet::new(Limits { kernels: options.top, linger: options.linger });
    let server = Server::start(listener, fleet.render())?;
    say(format_args!("serving http://{address}/metrics"));

    let recorder = recordings.map(Recorder::start).transpose()?;
    let mut service = Service { fleet, recorder, log: Log::start() };
    let mut due = Instant::now();
    let mut releaser = Releaser::start();
    let mut polled = Ok(());
    while polled.is_ok() && !stop.load(Ordering::Relaxed) && !request.subject.is_gone() {
        polled = capture.poll(&mut |event| service.accept(event));
        if let started = Instant::now()
            && started >= due
        {
            service.announce(false);
            server.publish(service.fleet.render());
            due = started + REFRESH.max(started.elapsed() * REFRESH_SHARE);
        }
        releaser.release_if_due();
    }
    let captured = capture.finish(&mut |event| service.accept(event)).and(polled);
    // Whatever became of the capture, the processes in trouble are saved.
    captured.and(service.finish())?;
    ensure!(!request.subject.is_gone(), "the cgroup has been removed");
    Ok(())
}

/// Everything that the events go to.
struct Service {
    fleet: Fleet,
    recorder: Option<Recorder>,
    log: Log,
}

impl Service {
    fn accept(&mut self, event: Event) {
        match &event {
            Event::Diagnostic { message } => return self.log(Line::Notice(message.clone())),
            Event::Notice(notice) => self.log(Line::Notice(notice_line(notice))),
            _ => {}
        }
        if let Some(recorder) = &mut self.recorder {
            recorder.apply(&event);
        }
        self.fleet.apply(event);
    }

    fn announce(&mut self, is_last: bool) {
        for announcement in self.fleet.diagnose(is_last) {
            if let Some(recorder) = &mut self.recorder {
                recorder.add_finding(&announcement.finding);
            }
            self.log(Line::Finding(announcement.into()));
        }
        for message in self.recorder.as_mut().map(Recorder::tend).unwrap_or_default() {
            self.log(Line::Notice(message));
        }
    }

    fn log(&mut self, line: Line) {
        if self.log.lines.try_send(line).is_err() {
            self.fleet.count_lost("output".into(), 1);
        }
    }

    fn finish(mut self) -> Result<()> {
        self.announce(true);
        for message in self.recorder.take().map(Recorder::finish).unwrap_or_default() {
            self.log(Line::Notice(message));
        }
        self.log.finish()
    }
}

enum Line {
    Finding(Box<Announcement>),
    Notice(String),
}

/// Writes on a thread of its own, so that a stuck log pipeline costs only lines.
struct Log {
    lines: SyncSender<Line>,
    finished: Receiver<io::Result<()>>,
}

impl Log {
    fn start() -> Self {
        let (lines, queue) = mpsc::sync_channel(QUEUED_LINES);
        let (finishing, finished) = mpsc::channel();
        std::thread::spawn(move || {
            let mut stdout = io::BufWriter::new(io::stdout());
            let written = queue.iter().try_for_each(|line| match line {
                Line::Finding(finding) => {
                    write_json(&mut stdout, &finding).and_then(|()| stdout.flush())
                }
                Line::Notice(message) => {
                    say(message);
                    Ok(())
                }
            });
            drop(queue);
            if let Err(error) = &written {
                say(format_args!("cannot write stdout: {error}; findings are no longer logged"));
            }
            finishing.send(written)
        });
        Self { lines, finished }
    }

    /// Does not wait long for a blocked stdout.
    fn finish(self) -> Result<()> {
        drop(self.lines);
        let written = self.finished.recv_timeout(REFRESH).unwrap_or(Ok(()));
        written.context("findings are missing from stdout")
    }
}
