//! The commands.

mod allocator;
mod arguments;
mod capturing;
mod commands;
mod files;
mod launch;
mod missing_dashes;
mod outlet;
mod range;
mod recompile;
mod sinks;
mod verbose;

use crate::text::Safe;
use anyhow::{Context, Result};
use arguments::{Action, Arguments, SchemaOf};
use clap::Parser;
use std::io::{self, Write};
use std::process::ExitCode;

const CANNOT_DO_THE_JOB: u8 = 2;
/// With a command, whose own statuses gputrace passes on, it fails as `env` does.
const CANNOT_RUN_THE_COMMAND: u8 = 125;

pub fn main() -> ExitCode {
    let has_command =
        std::env::args_os().nth(1).is_some_and(|first| first.as_encoded_bytes().starts_with(b"-"))
            && std::env::args_os().skip_while(|argument| argument != "--").count() > 1;
    let failure = if has_command { CANNOT_RUN_THE_COMMAND } else { CANNOT_DO_THE_JOB };
    let outcome = match Arguments::try_parse() {
        Ok(arguments) => run(arguments),
        Err(usage) => explain(&usage, failure),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        if is_closed_pipe(&error) {
            return 0;
        }
        say(format_args!("{error:#}"));
        error
            .downcast_ref::<launch::command::NotStarted>()
            .map_or(failure, launch::command::NotStarted::status)
    }))
}

/// Prints the help, or what is wrong with the command line, and returns the exit status.
fn explain(usage: &clap::Error, failure: u8) -> Result<u8> {
    let arguments: Vec<_> = std::env::args_os().collect();
    if let Some(corrected) = missing_dashes::corrected(&arguments, usage) {
        anyhow::bail!("a command to trace needs `--` before it; try: {corrected}");
    }
    usage.print()?;
    Ok(if usage.use_stderr() { failure } else { 0 })
}

fn run(arguments: Arguments) -> Result<u8> {
    match arguments.action {
        None => return commands::trace::run(arguments.trace),
        Some(Action::Doctor) => return commands::doctor::run(),
        Some(Action::Inspect { paths, gpu, driver, json }) => {
            return commands::inspect::run(&paths, gpu, driver, json);
        }
        Some(Action::Extract { file, dir }) => commands::extract::run(&file, &dir)?,
        Some(Action::Redact { file, output }) => commands::redact::run(&file, &output)?,
        Some(Action::AskNvml { ts_ns }) => {
            crate::capture::ask_nvml(ts_ns).iter().try_for_each(print_json)?
        }
        Some(Action::WatchCounters { topology, once }) => {
            crate::capture::watch_counters(topology.as_deref(), once)?
        }
        Some(Action::CompilePtx { library, link }) => {
            recompile::compile_with_driver(&library, link)?
        }
        Some(Action::Serve(options)) => commands::serve::run(options)?,
        Some(Action::Manuals { dir }) => {
            launch::invoker::as_invoker(|| commands::manuals::write(&dir))?
        }
        Some(Action::Ps { json }) => commands::ps::run(json)?,
        Some(Action::Dump(options)) => commands::dump::run(options)?,
        Some(Action::Report(options)) => commands::report::run(options)?,
        Some(Action::View(options)) => return commands::view::run(options),
        Some(Action::Check(options)) => return commands::check::run(options),
        Some(Action::Diff(options)) => return commands::diff::run(options),
        Some(Action::Export(options)) => return commands::export::run(options),

        Some(Action::ElevatedCapture { socket }) => launch::elevated::serve(&socket)?,
        Some(Action::Schema { of }) => {
            let generator =
                schemars::generate::SchemaSettings::draft2020_12().for_serialize().into_generator();
            let schema = match of {
                SchemaOf::Event => generator.into_root_schema_for::<crate::event::Event>(),
                SchemaOf::Report => {
                    generator.into_root_schema_for::<crate::output::report::Report>()
                }
            };
            writeln!(io::stdout(), "{:#}", schema.as_value())?;
        }
    }
    Ok(0)
}

/// One line on stderr. Unlike `eprintln!`, it survives a closed pipe.
fn say(message: impl std::fmt::Display) {
    let _ =
        io::stderr().write_all(format!("gputrace: {}\n", Safe(&message.to_string())).as_bytes());
}

fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .root_cause()
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    crate::event::write_json(&mut stdout, value)?;
    stdout.flush()
}

/// Prints a verdict. A closed pipe is no error, so that `| head` cannot turn a failure into a pass.
fn print_verdict(print: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut stdout = io::BufWriter::new(io::stdout().lock());
    match print(&mut stdout).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed.context("cannot write stdout"),
    }
}
