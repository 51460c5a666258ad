//! Reads a recording, plain or compressed.

use super::{Event, FORMAT};
use anyhow::{Result, anyhow, bail, ensure};
use std::io::{self, BufRead, BufReader, Read};

/// Above the longest line that capture writes: a saved image in base64.
const MAX_LINE_BYTES: u64 = 384 << 20;
const MAX_START_BYTES: u64 = 1 << 20;
const BUFFER_BYTES: usize = 256 << 10;
const ZSTD_MAGIC: [u8; 4] = 0xFD2F_B528_u32.to_le_bytes();
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const NOT_A_RECORDING: &str = "not a gputrace recording";

pub struct Reader {
    input: Box<dyn BufRead + Send>,
    line: Vec<u8>,
    line_number: u64,
    started: bool,
}

impl Reader {
    pub fn new(mut input: impl Read + Send + 'static) -> io::Result<Self> {
        let mut magic = Vec::new();
        input.by_ref().take(ZSTD_MAGIC.len() as u64).read_to_end(&mut magic)?;
        let compressed = magic == ZSTD_MAGIC;
        let input = io::Cursor::new(magic).chain(input);
        let input: Box<dyn Read + Send> =
            if compressed { Box::new(zstd::Decoder::new(input)?) } else { Box::new(input) };
        let input = Box::new(BufReader::with_capacity(BUFFER_BYTES, input));
        Ok(Self { input, line: Vec::new(), line_number: 0, started: false })
    }

    /// A file that stops short, even within a line, ends without an error: it lacks only `end`.
    fn read_event(&mut self) -> Result<Option<Event>> {
        loop {
            self.line.clear();
            self.line_number += 1;
            let (number, limit) =
                (self.line_number, if self.started { MAX_LINE_BYTES } else { MAX_START_BYTES });
            match self.input.by_ref().take(limit).read_until(b'\n', &mut self.line) {
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
                    bail!("line {number}: {error}")
                }
                _ if self.line.is_empty() => {
                    ensure!(self.started, "{NOT_A_RECORDING}: it is empty");
                    return Ok(None);
                }
                _ => {}
            }
            let text = self.line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&self.line).trim_ascii();
            if text.is_empty() {
                continue;
            }
            if !self.started {
                check_start(text)?;
                self.started = true;
            } else if self.line.len() as u64 == limit {
                bail!("line {number} is longer than the limit of {} MiB", limit >> 20);
            }
            return match parse(text) {
                Ok(event) => Ok(Some(event)),
                Err(error) if error.is_eof() && !self.line.ends_with(b"\n") => Ok(None),
                Err(error) => Err(anyhow!(
                    "line {number} is damaged: {}",
                    error.to_string().replace("line 1 ", "")
                )),
            };
        }
    }
}

impl Iterator for Reader {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_event().transpose()
    }
}

fn check_start(line: &[u8]) -> Result<()> {
    let start: serde_json::Value = serde_json::from_slice(line).unwrap_or_default();
    ensure!(start["type"] == "start", "{NOT_A_RECORDING}: its first line is no `start` event");
    ensure!(start["format"].is_u64(), "line 1 is damaged: its `format` is no whole number");
    ensure!(
        start["format"] == FORMAT,
        "recorded in format {} by gputrace {}, but this gputrace reads format {FORMAT}; upgrade it",
        start["format"],
        start["version"].as_str().unwrap_or("of unknown version"),
    );
    Ok(())
}

fn parse(line: &[u8]) -> serde_json::Result<Event> {
    // Going straight to the type skips serde's buffering of a tagged enum.
    if line.starts_with(br#"{"type":"call","#) {
        return serde_json::from_slice(line).map(Event::Call);
    }
    serde_json::from_slice(line)
}
