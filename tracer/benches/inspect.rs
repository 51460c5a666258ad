//! Times `gputrace inspect` against cuobjdump on one library, in alternating order.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const ROUNDS: usize = 7;

fn time(command: &mut Command) -> Duration {
    let started = Instant::now();
    assert!(command.stdout(Stdio::null()).status().expect("it starts").success());
    started.elapsed()
}

fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [cuobjdump, library, ..] = &arguments[..] else {
        return println!("run `cargo xtask bench`");
    };
    let inspect =
        || time(Command::new(env!("CARGO_BIN_EXE_gputrace")).args(["inspect", "--json", library]));
    inspect();
    let usage = nix::sys::resource::getrusage(nix::sys::resource::UsageWho::RUSAGE_CHILDREN)
        .expect("it can be read");
    println!("gputrace inspect --json: peak RSS {} MB", usage.max_rss() * 1024 / 1_000_000);

    let dump = |options: &[&str]| time(Command::new(cuobjdump).args(options).arg(library));
    let rounds: Vec<_> = (0..ROUNDS)
        .map(|_| [inspect(), dump(&["--dump-resource-usage"]), dump(&["--list-elf", "--list-ptx"])])
        .collect();
    let names = [
        "gputrace inspect --json",
        "cuobjdump --dump-resource-usage",
        "cuobjdump --list-elf --list-ptx (no kernels)",
    ];
    for (index, name) in names.iter().enumerate() {
        let mut times: Vec<Duration> = rounds.iter().map(|round| round[index]).collect();
        times.sort();
        println!(
            "{name}: median {:.0?} of {ROUNDS} ({:.0?} to {:.0?})",
            times[ROUNDS / 2],
            times[0],
            times[ROUNDS - 1]
        );
    }
}
