//! Gives the sinks a thread of their own where there are CPUs to spare, since spelling an event
//! costs nearly as much as modelling it.

use super::sinks::{Failure, Sinks};
use crate::event::Event;
use crate::helper::has_spare_cpus;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

const BATCH: usize = 512;
const QUEUED_BATCHES: usize = 16;

pub enum Outlet {
    Direct(Sinks),
    Threaded(Threaded),
}

pub struct Threaded {
    batch: Vec<Event>,
    queue: SyncSender<Vec<Event>>,
    has_failed: Arc<AtomicBool>,
    thread: JoinHandle<Vec<Failure>>,
}

impl Outlet {
    pub fn to(sinks: Sinks) -> io::Result<Self> {
        if sinks.is_empty() || !has_spare_cpus() {
            return Ok(Self::Direct(sinks));
        }
        Threaded::start(sinks).map(Self::Threaded)
    }

    /// Waits when the sinks do not keep up.
    pub fn write(&mut self, event: Event) {
        match self {
            Self::Direct(sinks) => sinks.write(&event),
            Self::Threaded(threaded) => {
                threaded.batch.push(event);
                if threaded.batch.len() == BATCH {
                    threaded.pass_on();
                }
            }
        }
    }

    pub fn flush_if_due(&mut self) {
        match self {
            Self::Direct(sinks) => sinks.flush_if_due(),
            Self::Threaded(threaded) => threaded.pass_on(),
        }
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Direct(sinks) if sinks.is_empty())
    }

    pub fn has_failed(&self) -> bool {
        match self {
            Self::Direct(sinks) => sinks.have_failed(),
            Self::Threaded(threaded) => threaded.has_failed.load(Ordering::Relaxed),
        }
    }

    /// Returns the outputs that failed, now or earlier.
    pub fn finish(self) -> Vec<Failure> {
        match self {
            Self::Direct(sinks) => sinks.finish(),
            Self::Threaded(mut threaded) => {
                threaded.pass_on();
                drop(threaded.queue);
                threaded.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            }
        }
    }
}

impl Threaded {
    fn start(mut sinks: Sinks) -> io::Result<Self> {
        let (queue, batches) = mpsc::sync_channel::<Vec<Event>>(QUEUED_BATCHES);
        let has_failed = Arc::<AtomicBool>::default();
        let to_mark = has_failed.clone();
        let work = move || {
            for batch in batches {
                batch.iter().for_each(|event| sinks.write(event));
                sinks.flush_if_due();
                to_mark.store(sinks.have_failed(), Ordering::Relaxed);
            }
            sinks.finish()
        };
        let thread = std::thread::Builder::new().name("sinks".into()).spawn(work)?;
        Ok(Self { batch: Vec::new(), queue, has_failed, thread })
    }

    /// An empty batch lets the thread flush what has become due.
    fn pass_on(&mut self) {
        let next = Vec::with_capacity(self.batch.len());
        if self.queue.send(std::mem::replace(&mut self.batch, next)).is_err() {
            self.has_failed.store(true, Ordering::Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cli::sinks::Recording;
    use crate::event::End;
    use std::path::Path;

    fn threaded_to(path: &Path) -> Outlet {
        let mut sinks = Sinks::default();
        sinks.add_recording(Recording::reserve(path, None).unwrap()).unwrap();
        Outlet::Threaded(Threaded::start(sinks).unwrap())
    }

    fn events() -> impl Iterator<Item = Event> {
        (0..3 * BATCH as u64 + 1).map(|calls| Event::End(End { ts_ns: 0, calls, lost: 0 }))
    }

    #[test]
    fn sinks_on_their_own_thread_get_every_event_in_order() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut outlet = threaded_to(file.path());
        events().for_each(|event| outlet.write(event));
        assert!(outlet.finish().is_empty());
        let text = std::fs::read_to_string(file).unwrap();
        assert!(text.lines().map(|line| serde_json::from_str::<Event>(line).unwrap()).eq(events()));
    }

    #[test]
    fn their_failure_is_noticed_before_the_end() {
        let mut outlet = threaded_to("/dev/full".as_ref());
        // This is more than all the queues on the way can hold.
        (0..1000).flat_map(|_| events()).for_each(|event| outlet.write(event));
        assert!(outlet.has_failed());
        assert_eq!(outlet.finish()[0].cause.kind(), io::ErrorKind::StorageFull);
    }
}
