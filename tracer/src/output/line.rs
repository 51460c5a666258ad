//! One line an event, as strace prints them.

use crate::event::{Call, Change, Event, Fields, Launch, Value};
use crate::text::{self, Safe};
use std::fmt::{self, Display};

/// `None` for an event that has no line.
pub fn line(event: &Event) -> Option<String> {
    let (ts_ns, id, body) = match event {
        Event::Call(call) | Event::Open(call) => (call.ts_ns, call.tid, CallText(call).to_string()),
        Event::Process(process) => {
            let command = process.command.as_deref().unwrap_or_default().join(" ");
            let what = match (process.change, process.signal, process.exit_status) {
                (Change::Attach, ..) => format!("attached: {command}"),
                (Change::Start | Change::Exec, ..) => format!("runs {command}"),
                (Change::Fork, ..) => format!("forked by {}", process.parent?),
                (Change::Exit, signal, status) => ending(status, signal),
            };
            (process.ts_ns, process.pid, format!("+++ {} +++", Safe(&what)))
        }
        Event::Library(library) => {
            let late = if library.late { "; earlier calls were not seen" } else { "" };
            (library.ts_ns, library.pid, format!("+++ tracing {}{late} +++", Safe(&library.path)))
        }
        Event::Lost(lost) => (
            lost.ts_ns,
            0,
            format!(
                "!!! lost {} of class {} !!!",
                text::counted(lost.count, "event"),
                Safe(&lost.class)
            ),
        ),
        Event::Log(log) if log.tid.is_some() => {
            (log.ts_ns, log.tid?, format!("--- {} ---", Safe(&log.text.replace('\n', " | "))))
        }
        Event::Notice(notice) => {
            (notice.ts_ns, notice.pid.unwrap_or(0), format!("!!! {} !!!", Safe(&notice.message)))
        }
        _ => return None,
    };
    Some(format!("{:4}.{:06} [{id}] {body}", ts_ns / 1_000_000_000, ts_ns % 1_000_000_000 / 1000))
}

pub fn ending(exit_status: Option<i32>, signal: Option<i32>) -> String {
    let name = |signal| {
        nix::sys::signal::Signal::try_from(signal)
            .map_or(format!("signal {signal}"), |it| it.to_string())
    };
    match (signal, exit_status) {
        (Some(signal), _) => format!("killed by {}", name(signal)),
        (_, Some(status)) => format!("exited with {status}"),
        _ => "exited".into(),
    }
}

pub struct CallText<'a>(pub &'a Call);

impl Display for CallText<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let call = self.0;
        let is_undecoded = call.args.0.is_empty() && call.interpret().function.is_none();
        write!(f, "{}({}{})", Safe(&call.name), call.args, if is_undecoded { "?" } else { "" })?;
        match (call.dur_ns, &call.returned) {
            (None, _) => write!(f, " = ? ({})", call.outcome())?,
            (Some(dur_ns), Some(value)) => write!(f, " = {value} <{}>", text::duration(dur_ns))?,
            (Some(dur_ns), None) if call.code.is_none() => {
                write!(f, " <{}>", text::duration(dur_ns))?
            }
            (Some(dur_ns), None) => {
                write!(f, " = {} <{}>", Safe(&call.outcome()), text::duration(dur_ns))?
            }
        }
        call.launch.iter().try_for_each(|launch| write!(f, " {launch}"))
    }
}

impl Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shape = |shape: Option<[u32; 3]>| {
            shape.map_or("?".into(), |[x, y, z]| format!("({x},{y},{z})"))
        };
        let shared = self
            .shared_bytes
            .filter(|bytes| *bytes > 0)
            .map(|bytes| format!(", {bytes}"))
            .unwrap_or_default();
        write!(
            f,
            "{}<<<{}, {}{shared}>>>",
            Safe(self.kernel.as_deref().unwrap_or("?")),
            shape(self.grid),
            shape(self.block)
        )
    }
}

impl Display for Fields {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (index, (name, value)) in self.0.iter().enumerate() {
            write!(f, "{}{}={value}", if index > 0 { ", " } else { "" }, Safe(name))?;
        }
        Ok(())
    }
}

impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let is_enumerator = |text: &str| {
            ["CU_", "CUDA_", "hip", "HIP"].iter().any(|prefix| text.starts_with(prefix))
                && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        match self {
            Self::Unknown => f.write_str("?"),
            Self::Bool(truth) => truth.fmt(f),
            Self::Unsigned(number) => number.fmt(f),
            Self::Negative(number) => number.fmt(f),
            Self::Float(number) => (*number as f32).fmt(f),
            Self::Address(address) => address.fmt(f),
            Self::Text(text) if is_enumerator(text) => f.write_str(text),
            Self::Text(text) => {
                write!(f, "\"{}\"", Safe(&text.replace('\\', "\\\\").replace('"', "\\\"")))
            }
            Self::List(items) => {
                write!(f, "[{}]", items.iter().map(Self::to_string).collect::<Vec<_>>().join(", "))
            }
            Self::Fields(fields) => write!(f, "{{{fields}}}"),
        }
    }
}
