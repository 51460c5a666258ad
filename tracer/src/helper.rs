//! Helpers: a process, so that whatever it loads can neither hang nor crash gputrace, or a thread.

use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const MAX_OUTPUT_BYTES: u64 = 1 << 20;

/// gputrace itself, with a hidden subcommand.
pub fn own(subcommand: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("gputrace").arg(subcommand);
    command
}

/// Whether this is the command line of a helper of any gputrace. Those that use NVML map libcuda.
pub fn is_own(command: &[String]) -> bool {
    let subcommands = ["ask-nvml", "watch-counters", "watch-nvml", "compile-ptx"];
    matches!(command, [program, subcommand, ..]
        if program == "gputrace" && subcommands.contains(&subcommand.as_str()))
}

/// Whether it succeeded, and what it wrote to stdout and stderr. It is killed after `limit`.
pub fn run(command: &mut Command, limit: Duration) -> io::Result<(bool, String)> {
    let mut output = tempfile::tempfile()?;
    let mut child =
        command.stdout(output.try_clone()?).stderr(output.try_clone()?).process_group(0).spawn()?;
    let started = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if started.elapsed() > limit {
            // Not waited for: a process that is stuck in the driver may never end.
            child.kill()?;
            return Err(io::ErrorKind::TimedOut.into());
        }
        std::thread::sleep(Duration::from_millis(2));
    };
    let mut bytes = Vec::new();
    output.rewind()?;
    output.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes)?;
    Ok((status.success(), String::from_utf8_lossy(&bytes).into_owned()))
}

/// With fewer, another busy thread would take its time from the target.
pub fn has_spare_cpus() -> bool {
    std::thread::available_parallelism().is_ok_and(|cpus| cpus.get() >= 4)
}

/// Waits for a thread that writes. `None` is one whose error has been taken already.
pub fn outcome<T>(thread: Option<JoinHandle<io::Result<T>>>) -> io::Result<T> {
    let joined = thread.and_then(|thread| thread.join().ok());
    joined.unwrap_or_else(|| Err(io::Error::other("an earlier write failed")))
}
