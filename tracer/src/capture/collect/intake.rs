//! Paces the collector, and stops it. Its calls still have tickets in the place of their stacks.

use super::collector::Collector;
use crate::capture::{Emit, Source, now_ns};
use crate::event::Event;
use anyhow::{Result, anyhow, ensure};
use std::io::PipeWriter;
use std::thread::JoinHandle;
use std::time::Duration;

/// How long to sleep after a pass that found calls, and after one that found none.
const BUSY_PAUSE: Duration = Duration::from_millis(2);
pub const IDLE_PAUSE: Duration = Duration::from_millis(40);
/// A pass with more records than this is followed by another at once.
const BACKLOG: usize = 2048;

pub struct Intake {
    collector: Collector,
    pause: Duration,
    notice_reader: JoinHandle<Result<()>>,
    /// Closing it stops the notice reader.
    running: PipeWriter,
}

impl Intake {
    pub fn new(
        collector: Collector,
        notice_reader: JoinHandle<Result<()>>,
        running: PipeWriter,
    ) -> Self {
        Self { collector, pause: Duration::ZERO, notice_reader, running }
    }
}

impl Source for Intake {
    fn poll(&mut self, emit: Emit) -> Result<()> {
        ensure!(!self.notice_reader.is_finished(), "capture stopped unexpectedly");
        self.collector.wait(self.pause);
        self.pause = match self.collector.pass(emit) {
            0 => (self.pause * 2).clamp(BUSY_PAUSE, IDLE_PAUSE),
            1..BACKLOG => BUSY_PAUSE,
            _ => Duration::ZERO,
        };
        Ok(())
    }

    fn settled_ns(&self) -> u64 {
        self.collector.settled_ns()
    }

    fn finish(self: Box<Self>, emit: Emit) -> Result<()> {
        let Self { mut collector, notice_reader, running, .. } = *self;
        drop(running);
        let stopped_ns = now_ns();
        while !notice_reader.is_finished() {
            if collector.pass(emit) < BACKLOG {
                std::thread::sleep(BUSY_PAUSE);
            }
        }
        notice_reader.join().map_err(|_| anyhow!("capture failed"))??;
        let end = collector.finish(stopped_ns, emit);
        emit(Event::End(end));
        Ok(())
    }
}
