//! Writes events as JSON Lines.

use super::call_json::{self, Written};
use crate::event::Event;
use crate::helper::{has_spare_cpus, outcome};
use crate::text::is_unsafe;
use serde::Serialize;
use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

const BUFFER_BYTES: usize = 64 << 10;
const QUEUED_BUFFERS: usize = 64;
/// The fastest ordinary level: on a small machine the compressor shares the collector's thread.
const ZSTD_LEVEL: i32 = 1;

enum Output {
    Plain(Box<dyn Write + Send>),
    Compressed(zstd::Encoder<'static, Box<dyn Write + Send>>),
    /// Another output, on a thread of its own. It takes lines, and whether to flush after them.
    Threaded(SyncSender<(Vec<u8>, bool)>, Option<JoinHandle<io::Result<()>>>),
}

/// Events as text, which has not been passed on yet.
#[derive(Default)]
pub struct Lines {
    pub text: Vec<u8>,
    written: Written,
}

impl Lines {
    pub fn push(&mut self, event: &Event) -> io::Result<()> {
        let is_written = match event {
            Event::Call(call) => call_json::append(&mut self.text, call, &mut self.written),
            _ => false,
        };
        if is_written { Ok(()) } else { write_json(&mut self.text, event) }
    }
}

/// Whether a recording at this path is to be compressed.
pub fn is_compressed(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("zst"))
}

pub fn compressor<W: Write>(output: W) -> io::Result<zstd::Encoder<'static, W>> {
    zstd::Encoder::new(output, ZSTD_LEVEL)
}

/// Writes a recording. It passes on whole lines only, so that another writer to the same pipe
/// cannot split many.
pub struct Writer {
    lines: Lines,
    output: Output,
}

impl Writer {
    pub fn plain(output: impl Write + Send + 'static) -> Self {
        Self::to(Output::Plain(Box::new(output)))
    }

    /// A writer that compresses if the path ends in `.zst`.
    pub fn for_path(path: &Path, output: impl Write + Send + 'static) -> io::Result<Self> {
        if !is_compressed(path) {
            return Ok(Self::plain(output));
        }
        Ok(Self::to(Output::Compressed(compressor(Box::new(output) as Box<dyn Write + Send>)?)))
    }

    fn to(output: Output) -> Self {
        let output = if has_spare_cpus() { output.threaded() } else { output };
        Self { lines: Lines::default(), output }
    }

    pub fn write(&mut self, event: &Event) -> io::Result<()> {
        self.lines.push(event)?;
        if self.lines.text.len() >= BUFFER_BYTES {
            self.output.write_lines(&mut self.lines.text, false)
        } else {
            Ok(())
        }
    }

    /// Lets a reader of the output see every event so far.
    pub fn flush(&mut self) -> io::Result<()> {
        self.output.write_lines(&mut self.lines.text, true)
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.flush()?;
        self.output.finish()
    }
}

impl Output {
    fn threaded(mut self) -> Self {
        let (queue, buffers) = mpsc::sync_channel(QUEUED_BUFFERS);
        let thread = std::thread::spawn(move || {
            buffers
                .iter()
                .try_for_each(|(mut lines, flush)| self.write_lines(&mut lines, flush))?;
            self.finish()
        });
        Self::Threaded(queue, Some(thread))
    }

    fn write_lines(&mut self, lines: &mut Vec<u8>, flush: bool) -> io::Result<()> {
        let output: &mut dyn Write = match self {
            Self::Plain(output) => output,
            Self::Compressed(output) => output,
            Self::Threaded(queue, thread) => {
                let next = Vec::with_capacity(lines.len().min(BUFFER_BYTES) / 8 * 9);
                return queue
                    .send((std::mem::replace(lines, next), flush))
                    .or_else(|_| outcome(thread.take()));
            }
        };
        output.write_all(lines)?;
        lines.clear();
        lines.shrink_to(2 * BUFFER_BYTES);
        if flush { output.flush() } else { Ok(()) }
    }

    fn finish(self) -> io::Result<()> {
        match self {
            Self::Plain(_) => Ok(()),
            Self::Compressed(encoder) => encoder.finish()?.flush(),
            Self::Threaded(queue, thread) => {
                drop(queue);
                outcome(thread)
            }
        }
    }
}

/// Writes one line of JSON that is safe to show in a terminal.
pub fn write_json(output: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    write_value(output, value)?;
    output.write_all(b"\n")
}

pub(in crate::event) fn write_value(
    output: &mut impl Write,
    value: &impl Serialize,
) -> io::Result<()> {
    Ok(value.serialize(&mut serde_json::Serializer::with_formatter(output, TerminalSafe))?)
}

/// Escapes all that is unsafe in a terminal. JSON itself escapes only the first 32 characters.
struct TerminalSafe;

impl serde_json::ser::Formatter for TerminalSafe {
    #[inline]
    fn write_string_fragment<W: ?Sized + Write>(
        &mut self,
        output: &mut W,
        text: &str,
    ) -> io::Result<()> {
        if text.is_ascii() {
            return output.write_all(text.as_bytes());
        }
        text.chars().try_for_each(|c| match is_unsafe(c) {
            true => write!(output, "\\u{:04x}", u32::from(c)),
            false => write!(output, "{c}"),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_output_on_its_own_thread_gets_every_line_and_gives_back_its_error() {
        let write = |path: &Path| {
            let mut output = Output::Plain(Box::new(std::fs::File::create(path)?)).threaded();
            (0..200).try_for_each(|_| output.write_lines(&mut b"line\n".to_vec(), false))?;
            output.finish()
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        write(file.path()).unwrap();
        assert_eq!(std::fs::read_to_string(file).unwrap(), "line\n".repeat(200));
        assert_eq!(write("/dev/full".as_ref()).unwrap_err().kind(), io::ErrorKind::StorageFull);
    }
}
