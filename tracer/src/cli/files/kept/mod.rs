//! `--keep`: recordings that stay near a size.
//!
//! A [`Keeper`] only spells events on its caller's thread. Each file is written by
//! a thread of its own, and trimmed by a third.

mod archive;
mod draft;
mod file;
mod processes;
mod recorder;
mod skipped;
mod slice;
#[cfg(test)]
mod tests;
mod trim;

pub use file::ReservedKept;
pub use processes::Recordings;
pub use recorder::Recorder;

use crate::event::{Event, Lines};
use crate::helper::outcome;
use file::{KeptFile, Sizes};
use slice::Slice;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::JoinHandle;

/// Below this, a recording would be little but its head.
const MIN_SIZE: u64 = 64_000;
/// Far above any disk, and far below where sums of sizes overflow.
const MAX_SIZE: u64 = 1 << 50;
const BUFFER_BYTES: u64 = 64 << 10;
const QUEUED_ORDERS: usize = 64;

/// Parses the value of `--keep` or `--quota`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    match parse_size::parse_size(text) {
        Ok(size @ MIN_SIZE..=MAX_SIZE) => Ok(size),
        Ok(0..MIN_SIZE) => Err("the least is 64kB; give a unit, as in 100MB".into()),
        Ok(_) => Err("the most is 1PiB".into()),
        Err(_) => Err("expected a size such as 100MB or 2GiB".into()),
    }
}

/// Writes a kept recording. It waits when the disk does not keep up, as any recording does.
pub struct Keeper {
    lines: Lines,
    buffer_bytes: usize,
    sizes: Arc<Sizes>,
    orders: SyncSender<Order>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

enum Order {
    Write(Vec<u8>),
    Flush,
    Share(Box<dyn FnOnce(Slice) + Send>),
}

impl Keeper {
    pub fn start(reserved: ReservedKept) -> io::Result<Self> {
        let file = reserved.commit()?;
        let buffer_bytes = file.segment_bytes().min(BUFFER_BYTES) as usize;
        let sizes = file.sizes();
        let (orders, queue) = mpsc::sync_channel(QUEUED_ORDERS);
        let thread = std::thread::Builder::new().name("keep".into()).spawn(|| obey(file, queue))?;
        Ok(Self { lines: Lines::default(), buffer_bytes, sizes, orders, thread: Some(thread) })
    }

    pub fn write(&mut self, event: &Event) -> io::Result<()> {
        self.lines.push(event)?;
        if self.lines.text.len() >= self.buffer_bytes { self.pass_on() } else { Ok(()) }
    }

    /// Lets a reader of the file see every event so far, soon.
    pub fn flush(&mut self) -> io::Result<()> {
        self.pass_on()?;
        self.order(Order::Flush)
    }

    /// Hands the recording as it is now to `take`, on the file's thread.
    fn share(&mut self, take: impl FnOnce(Slice) + Send + 'static) -> io::Result<()> {
        self.pass_on()?;
        self.order(Order::Share(Box::new(take)))
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.pass_on()?;
        drop(self.orders);
        outcome(self.thread)
    }

    fn pass_on(&mut self) -> io::Result<()> {
        if self.lines.text.is_empty() {
            return Ok(());
        }
        let next = Vec::with_capacity(self.lines.text.len().min(self.buffer_bytes) / 8 * 9);
        let text = std::mem::replace(&mut self.lines.text, next);
        self.order(Order::Write(text))
    }

    fn order(&mut self, order: Order) -> io::Result<()> {
        self.orders.send(order).or_else(|_| outcome(self.thread.take()))
    }
}

fn obey(mut file: KeptFile, orders: Receiver<Order>) -> io::Result<()> {
    for order in orders {
        match order {
            Order::Write(lines) => file.write(&lines)?,
            Order::Flush => file.flush()?,
            Order::Share(take) => take(file.contents()?),
        }
    }
    file.finish()
}
