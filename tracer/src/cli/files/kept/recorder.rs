//! Runs the recordings of `serve` on a thread of their own, so that a slow disk costs them their
//! routine calls, and does not hold up the metrics and the findings.

use super::processes::Recordings;
use super::skipped::{Skipped, is_routine, time_of};
use crate::event::{Event, Finding};
use foldhash::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::JoinHandle;

const BATCH: usize = 512;
/// While this many are queued, routine events are skipped. At twice as many `serve` waits after all.
const JAM_BATCHES: usize = 256;

pub struct Recorder {
    backlog: Backlog,
    messages: Receiver<String>,
    thread: JoinHandle<()>,
}

#[expect(clippy::large_enum_variant, reason = "nearly all are events")]
enum Order {
    Apply(Event),
    Skip(u32, Skipped),
    AddFinding(Box<Finding>),
    Tend,
}

/// The orders on their way to the thread.
struct Backlog {
    batch: Vec<Order>,
    has_tend_order: bool,
    queue: SyncSender<Vec<Order>>,
    queued: Arc<AtomicUsize>,
    /// By process. Its counts must come before anything that can have it saved.
    skipped: HashMap<u32, Skipped>,
    latest_ns: u64,
}

impl Recorder {
    pub fn start(recordings: Recordings) -> io::Result<Self> {
        let (backlog, orders) = Backlog::new();
        let (sender, messages) = mpsc::channel();
        let work = move || obey(recordings, orders, |message| _ = sender.send(message));
        let thread = std::thread::Builder::new().name("recorder".into()).spawn(work)?;
        Ok(Self { backlog, messages, thread })
    }

    pub fn apply(&mut self, event: &Event) {
        self.backlog.add_event(event);
    }

    /// Takes a finding that `serve` has announced.
    pub fn add_finding(&mut self, finding: &Finding) {
        self.backlog.add_finding(finding);
    }

    /// To be called after each diagnosis. Returns what the user is to be told.
    pub fn tend(&mut self) -> Vec<String> {
        assert!(!self.thread.is_finished(), "the recorder has panicked");
        self.backlog.tend();
        self.messages.try_iter().collect()
    }

    /// Waits for the disk. Returns what the user is to be told.
    pub fn finish(self) -> Vec<String> {
        self.backlog.finish();
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        self.messages.try_iter().collect()
    }
}

fn obey(mut recordings: Recordings, orders: impl Iterator<Item = Order>, tell: impl Fn(String)) {
    for order in orders {
        match order {
            Order::Apply(event) => recordings.apply(&event),
            Order::Skip(pid, skipped) => recordings.skip(pid, skipped),
            Order::AddFinding(finding) => recordings.add_finding(&finding),
            Order::Tend => recordings.tend().into_iter().for_each(&tell),
        }
    }
    recordings.finish().into_iter().for_each(&tell);
}

impl Backlog {
    /// Also returns its other end.
    fn new() -> (Self, impl Iterator<Item = Order> + Send) {
        let (queue, batches) = mpsc::sync_channel(2 * JAM_BATCHES);
        let queued = Arc::<AtomicUsize>::default();
        let backlog = Self {
            batch: Vec::new(),
            has_tend_order: false,
            queue,
            queued: queued.clone(),
            skipped: HashMap::default(),
            latest_ns: 0,
        };
        let count_off = move |_: &Vec<Order>| _ = queued.fetch_sub(1, Ordering::Relaxed);
        (backlog, batches.into_iter().inspect(count_off).flatten())
    }

    fn is_jammed(&self) -> bool {
        self.queued.load(Ordering::Relaxed) >= JAM_BATCHES
    }

    fn add_event(&mut self, event: &Event) {
        self.latest_ns = self.latest_ns.max(time_of(event).unwrap_or(0));
        if let Some(pid) = event.pid() {
            if self.is_jammed() && is_routine(event) {
                return self.skipped.entry(pid).or_default().add(event, self.latest_ns);
            }
            self.add_counts(pid);
        }
        self.add(Order::Apply(event.clone()));
    }

    fn add_finding(&mut self, finding: &Finding) {
        self.add_counts(finding.pid);
        self.add(Order::AddFinding(finding.clone().into()));
    }

    fn add_counts(&mut self, pid: u32) {
        if let Some(skipped) = self.skipped.remove(&pid) {
            self.add(Order::Skip(pid, skipped));
        }
    }

    fn add_all_counts(&mut self) {
        self.batch.extend(self.skipped.drain().map(|(pid, skipped)| Order::Skip(pid, skipped)));
    }

    fn add(&mut self, order: Order) {
        self.batch.push(order);
        if self.batch.len() >= BATCH {
            self.send();
        }
    }

    /// In a jam the batch waits until it is full, or it would use up the queue within minutes.
    fn tend(&mut self) {
        let is_jammed = self.is_jammed();
        if !is_jammed || !self.has_tend_order {
            self.add_all_counts();
            self.has_tend_order = true;
            self.add(Order::Tend);
        }
        if !is_jammed {
            self.send();
        }
    }

    fn send(&mut self) {
        let next = Vec::with_capacity(self.batch.len());
        self.has_tend_order = false;
        self.queued.fetch_add(1, Ordering::Relaxed);
        let _ = self.queue.send(std::mem::replace(&mut self.batch, next));
    }

    fn finish(mut self) {
        self.add_all_counts();
        self.send();
    }
}

#[cfg(test)]
mod tests {
    use super::super::MIN_SIZE;
    use super::super::tests::{call, finding, names_in, process, read, start};
    use super::*;
    use crate::event::{Call, Ending};

    /// The times of the calls in the one recording that is saved, and how many it counts as lost,
    /// if the disk is stuck for all of `act`.
    fn saved_after(act: impl FnOnce(&mut Backlog)) -> (Vec<u64>, u64) {
        let (mut backlog, orders) = Backlog::new();
        backlog.add_event(&start());
        backlog.add_event(&process(1, "start", None));
        (0..JAM_BATCHES).for_each(|_| backlog.tend());
        act(&mut backlog);
        backlog.finish();

        let folder = tempfile::tempdir().unwrap();
        obey(Recordings::open(folder.path(), MIN_SIZE, 1 << 30).unwrap(), orders, drop);
        let saved = folder.path().join("saved");
        let [name] = &names_in(saved.clone())[..] else { panic!("not one was saved") };
        let (model, times) = read(&saved.join(name));
        assert_eq!(model.gap(), None);
        (times, model.lost["sync"])
    }

    fn changed(number: u64, change: impl FnOnce(&mut Call)) -> Event {
        let Event::Call(mut call) = call(1, number) else { unreachable!() };
        change(&mut call);
        Event::Call(call)
    }

    #[test]
    fn a_stuck_disk_costs_only_routine_calls_and_those_are_counted() {
        let saved = saved_after(|backlog| {
            backlog.add_event(&call(1, 1));
            backlog.add_event(&changed(2, |call| call.code = Some(1)));
            backlog.add_event(&changed(3, |call| call.code = Some(600)));
            backlog.add_event(&changed(4, |call| {
                (call.dur_ns, call.code, call.ended) = (None, None, Some(Ending::Unobserved))
            }));
            backlog.add_event(&process(1, "exit", Some(1)));
        });
        assert_eq!(saved, (vec![2], 3));
    }

    #[test]
    fn a_save_in_a_jam_counts_the_calls_before_it() {
        let saved = saved_after(|backlog| {
            backlog.add_event(&call(1, 1));
            backlog.add_finding(&finding(1, "stalled-call", "warning"));
            backlog.add_event(&call(1, 2));
            backlog.tend();
        });
        assert_eq!(saved, (vec![], 2));
    }

    #[test]
    fn a_day_of_a_stuck_disk_does_not_fill_the_queue() {
        let (mut backlog, _orders) = Backlog::new();
        let routine = call(1, 1);
        for _ in 0..86_400 {
            backlog.add_event(&routine);
            backlog.tend();
            assert!(backlog.queued.load(Ordering::Relaxed) <= JAM_BATCHES);
        }
    }
}
