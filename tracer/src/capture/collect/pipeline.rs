//! Runs a source on a thread of its own, so that it and what follows it each have a CPU.

use super::intake::IDLE_PAUSE;
use crate::capture::{Emit, Source};
use crate::event::Event;
use crate::helper::has_spare_cpus;
use anyhow::Result;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};

const BATCH: usize = 512;
/// At the highest rate this is 80 ms and 50 MB. It lets the collector run on through a pause.
const QUEUED_BATCHES: usize = 256;
const BATCHES_PER_POLL: usize = 16;

/// On a small machine the source stays on the caller's thread.
pub fn on_own_thread(
    name: &str,
    source: impl Source + Send + 'static,
) -> Result<Box<dyn Source + Send>> {
    let source = Box::new(source);
    Ok(if has_spare_cpus() { Box::new(Pipeline::start(name, source)?) } else { source })
}

struct Pipeline {
    batches: Receiver<Batch>,
    settled_ns: u64,
    stop: Arc<AtomicBool>,
    thread: JoinHandle<Result<()>>,
}

struct Batch {
    events: Vec<Event>,
    /// It holds once the events have been emitted.
    settled_ns: u64,
}

/// The source's end.
struct Batcher {
    events: Vec<Event>,
    settled_ns: u64,
    queue: SyncSender<Batch>,
    is_heard: bool,
}

impl Batcher {
    fn add(&mut self, event: Event) {
        self.events.push(event);
        if self.events.len() == BATCH {
            self.send();
        }
    }

    /// Hands on what there is, if that is news.
    fn settle(&mut self, settled_ns: u64) {
        let has_moved = std::mem::replace(&mut self.settled_ns, settled_ns) != settled_ns;
        if has_moved || !self.events.is_empty() {
            self.send();
        }
    }

    fn send(&mut self) {
        let next = Vec::with_capacity(self.events.len());
        let events = std::mem::replace(&mut self.events, next);
        self.is_heard = self.queue.send(Batch { events, settled_ns: self.settled_ns }).is_ok();
    }
}

impl Pipeline {
    fn start(name: &str, mut source: Box<dyn Source + Send>) -> Result<Self> {
        let (queue, batches) = mpsc::sync_channel(QUEUED_BATCHES);
        let stop = Arc::<AtomicBool>::default();
        let stopped = stop.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            let mut batcher = Batcher { events: Vec::new(), settled_ns: 0, queue, is_heard: true };
            let mut polled = Ok(());
            while polled.is_ok() && batcher.is_heard && !stopped.load(Ordering::Relaxed) {
                polled = source.poll(&mut |event| batcher.add(event));
                batcher.settle(source.settled_ns());
            }
            let finished = source.finish(&mut |event| batcher.add(event));
            batcher.send();
            finished.and(polled)
        })?;
        Ok(Self { batches, settled_ns: 0, stop, thread })
    }
}

impl Source for Pipeline {
    fn poll(&mut self, emit: Emit) -> Result<()> {
        anyhow::ensure!(!self.thread.is_finished(), "capture stopped unexpectedly");
        let first = self.batches.recv_timeout(IDLE_PAUSE);
        for batch in first.into_iter().chain(self.batches.try_iter()).take(BATCHES_PER_POLL) {
            batch.events.into_iter().for_each(&mut *emit);
            self.settled_ns = batch.settled_ns;
        }
        Ok(())
    }

    fn settled_ns(&self) -> u64 {
        self.settled_ns
    }

    fn finish(self: Box<Self>, emit: Emit) -> Result<()> {
        self.stop.store(true, Ordering::Relaxed);
        self.batches.into_iter().flat_map(|batch| batch.events).for_each(emit);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::End;

    struct Counting(u64);

    impl Source for Counting {
        fn poll(&mut self, emit: Emit) -> Result<()> {
            for _ in 0..700 {
                emit(Event::End(End { ts_ns: 0, calls: self.0, lost: 0 }));
                self.0 += 1;
            }
            Ok(())
        }

        fn settled_ns(&self) -> u64 {
            self.0
        }

        fn finish(mut self: Box<Self>, emit: Emit) -> Result<()> {
            self.poll(emit)?;
            anyhow::bail!("{}", self.0)
        }
    }

    #[test]
    fn every_event_arrives_in_order_and_then_the_error() {
        let mut pipeline = Box::new(Pipeline::start("test", Box::new(Counting(0))).unwrap());
        let mut count = 0;
        let mut check = |event| {
            assert_eq!(event, Event::End(End { ts_ns: 0, calls: count, lost: 0 }));
            count += 1;
        };
        (0..5).for_each(|_| pipeline.poll(&mut check).unwrap());
        assert_eq!(pipeline.finish(&mut check).unwrap_err().to_string(), count.to_string());
    }

    #[test]
    fn the_settled_time_never_overtakes_the_events() {
        let mut pipeline = Pipeline::start("test", Box::new(Counting(0))).unwrap();
        let mut count = 0;
        while count < 100_000 {
            pipeline.poll(&mut |_| count += 1).unwrap();
            assert!((pipeline.settled_ns()..=pipeline.settled_ns() + 700).contains(&count));
        }
    }
}
