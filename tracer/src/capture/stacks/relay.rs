//! Holds events back, in order, until each stack among them has been named. Meanwhile the collector
//! goes on draining its rings.

use super::fingerprints::Fingerprints;
use super::namer::Named;
use crate::capture::{Emit, now_ns};
use crate::event::{Event, Snapshot, StackedCall};
use std::collections::{BTreeMap, VecDeque};
use std::sync::mpsc::Receiver;
use std::time::Duration;
use tracer_common::FINGERPRINT_BIT;

/// Beyond either, an event goes without its stack.
const MAX_WAITING: usize = 1 << 18;
/// Room for more events than this is given back once none waits.
const USUAL_WAITING: usize = 1 << 12;
const PATIENCE_NS: u64 = 30_000_000_000;
/// Results whose calls were lost are dropped beyond this many.
const MAX_UNCLAIMED: usize = 1 << 17;

pub struct Relay {
    results: Receiver<Named>,
    /// By ticket and thread.
    ids: BTreeMap<(u64, u32), Option<u64>>,
    /// Of the stacks of snapshots, by the same key.
    calls: BTreeMap<(u64, u32), Vec<StackedCall>>,
    fingerprints: Fingerprints,
    waiting: VecDeque<Event>,
    /// When to stop waiting, unless the namer answers before then.
    deadline_ns: u64,
}

/// The thread of an event that has a stack, and the field in which its ticket stands for its id.
fn ticket_field(event: &mut Event) -> Option<(u32, &mut Option<u64>)> {
    let (tid, stack) = match event {
        Event::Call(call) | Event::Open(call) => (call.tid, &mut call.stack),
        Event::IdleSample(sample) => (sample.tid, &mut sample.stack),
        _ => return None,
    };
    stack.is_some_and(|ticket| ticket & FINGERPRINT_BIT == 0).then_some((tid, stack))
}

impl Relay {
    pub(super) fn new(results: Receiver<Named>) -> Self {
        Self {
            results,
            ids: BTreeMap::new(),
            calls: BTreeMap::new(),
            fingerprints: Fingerprints::default(),
            waiting: VecDeque::new(),
            deadline_ns: 0,
        }
    }

    pub fn pass(&mut self, mut event: Event, emit: Emit) {
        let has_ticket = matches!(event, Event::Snapshot(_)) || ticket_field(&mut event).is_some();
        if self.waiting.is_empty() {
            if !has_ticket {
                return emit(self.with_inferred_stack(event));
            }
            self.deadline_ns = now_ns() + PATIENCE_NS;
        }
        self.waiting.push_back(event);
        if has_ticket || self.waiting.len() >= MAX_WAITING {
            self.release(emit);
        }
    }

    pub fn is_holding(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Emits what no longer has to wait.
    pub fn release(&mut self, emit: Emit) {
        while let Ok(named) = self.results.try_recv() {
            self.learn(named, emit);
        }
        while let Some(mut event) = self.waiting.pop_front() {
            if let Event::Snapshot(snapshot) = &mut event {
                if self.lacks_stacks_of(snapshot) && self.may_wait() {
                    return self.waiting.push_front(event);
                }
                self.complete(snapshot);
            }
            let is_open = matches!(event, Event::Open(_));
            if let Some((tid, stack)) = ticket_field(&mut event)
                && let Some(ticket) = *stack
            {
                let key = (ticket, tid);
                // The call that closes an open one has the same ticket.
                let id = if is_open { self.ids.get(&key).copied() } else { self.ids.remove(&key) };
                if id.is_none() && self.may_wait() {
                    return self.waiting.push_front(event);
                }
                *stack = id.flatten();
            }
            emit(self.with_inferred_stack(event));
        }
        self.waiting.shrink_to(USUAL_WAITING);
    }

    /// Gives a call that has a fingerprint the stack that goes with that, or none.
    fn with_inferred_stack(&mut self, mut event: Event) -> Event {
        if let Event::Call(call) | Event::Open(call) = &mut event
            && let Some(fingerprint) = call.stack.filter(|it| it & FINGERPRINT_BIT != 0)
        {
            call.stack = self.fingerprints.stack(fingerprint);
            call.stack_inferred = call.stack.is_some();
        }
        event
    }

    /// Of the event that has just been taken from the front.
    fn may_wait(&self) -> bool {
        self.waiting.len() + 1 < MAX_WAITING && now_ns() < self.deadline_ns
    }

    /// The last thread is named last.
    fn lacks_stacks_of(&self, snapshot: &Snapshot) -> bool {
        let mut keys = snapshot.threads.iter().rev().filter_map(|it| Some((it.stack?, it.tid)));
        keys.any(|key| !self.ids.contains_key(&key))
    }

    fn complete(&mut self, snapshot: &mut Snapshot) {
        for thread in &mut snapshot.threads {
            let Some(key) = thread.stack.map(|ticket| (ticket, thread.tid)) else { continue };
            thread.stack = self.ids.remove(&key).flatten();
            thread.calls = self.calls.remove(&key).unwrap_or_default();
        }
    }

    pub fn finish(mut self, emit: Emit) {
        self.release(emit);
        while !self.waiting.is_empty() {
            match self.results.recv_timeout(Duration::from_nanos(PATIENCE_NS)) {
                Ok(named) => self.learn(named, emit),
                Err(_) => self.deadline_ns = 0,
            }
            self.release(emit);
        }
    }

    fn learn(&mut self, named: Named, emit: Emit) {
        self.deadline_ns = now_ns() + PATIENCE_NS;
        if let Some(stack) = named.definition {
            emit(Event::Stack(stack));
        }
        if let Some(witness) = named.witness {
            self.fingerprints.learn(witness);
        }
        if self.ids.len() >= MAX_UNCLAIMED
            && let Some((oldest, _)) = self.ids.pop_first()
        {
            self.calls.remove(&oldest);
        }
        if !named.calls.is_empty() {
            self.calls.insert((named.ticket, named.tid), named.calls);
        }
        self.ids.insert((named.ticket, named.tid), named.id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::clock::FakeClock;
    use crate::event::Stack;
    use std::sync::mpsc::{Sender, channel};

    /// A relay, and for each event that it has emitted the type, the time and the stack's id.
    struct Rig {
        relay: Relay,
        namer: Sender<Named>,
        emitted: Vec<String>,
    }

    fn outline(event: Event) -> String {
        match event {
            Event::Stack(stack) => format!("stack {}", stack.id),
            Event::Call(call) => format!("call {} {:?}", call.ts_ns, call.stack),
            Event::Open(call) => format!("open {} {:?}", call.ts_ns, call.stack),
            other => panic!("{other:?}"),
        }
    }

    impl Rig {
        fn new() -> Self {
            let (namer, results) = channel();
            Self { relay: Relay::new(results), namer, emitted: Vec::new() }
        }

        fn pass(&mut self, kind: &str, ts_ns: u64, ticket: Option<u64>) {
            let event = serde_json::json!({
                "type": kind, "ts_ns": ts_ns, "pid": 1, "tid": 1, "api": "cuda", "name": "cuInit",
                "args": {}, "stack": ticket,
            });
            let event = serde_json::from_value(event).unwrap();
            self.relay.pass(event, &mut |event| self.emitted.push(outline(event)));
        }

        fn name(&mut self, ticket: u64, id: u64) {
            let definition = Some(Stack { id, frames: Vec::new(), cut: false });
            self.namer
                .send(Named { tid: 1, ticket, id: Some(id), definition, ..Named::default() })
                .unwrap();
            self.release();
        }

        fn release(&mut self) {
            self.relay.release(&mut |event| self.emitted.push(outline(event)));
        }
    }

    #[test]
    fn events_wait_in_order_behind_a_stack_that_has_no_name_yet() {
        let mut rig = Rig::new();
        rig.pass("call", 1, None);
        rig.pass("open", 2, Some(70));
        rig.pass("call", 3, None);
        assert_eq!(rig.emitted, ["call 1 None"]);
        rig.name(70, 5);
        rig.pass("call", 2, Some(70));
        let expected = ["stack 5", "open 2 Some(5)", "call 3 None", "call 2 Some(5)"];
        assert_eq!(rig.emitted[1..], expected);
    }

    #[test]
    fn a_silent_namer_costs_a_call_its_stack_but_a_slow_one_does_not() {
        let clock = FakeClock::start();
        let mut rig = Rig::new();
        rig.pass("call", 1, Some(70));
        clock.advance(PATIENCE_NS - 1);
        rig.name(60, 4);
        clock.advance(PATIENCE_NS - 1);
        rig.release();
        assert_eq!(rig.emitted, ["stack 4"]);
        clock.advance(1);
        rig.release();
        assert_eq!(rig.emitted, ["stack 4", "call 1 None"]);
    }

    #[test]
    fn a_flood_behind_a_silent_namer_takes_bounded_memory_and_gives_it_back() {
        let _clock = FakeClock::start();
        let mut rig = Rig::new();
        rig.pass("call", 1, Some(70));
        let mut most_room = 0;
        let mut emitted = 0;
        for _ in 0..MAX_WAITING {
            rig.relay.pass(Event::Unknown, &mut |_| emitted += 1);
            most_room = most_room.max(rig.relay.waiting.capacity());
        }
        assert_eq!(emitted, MAX_WAITING + 1);
        assert_eq!(most_room, MAX_WAITING);
        assert_eq!(rig.relay.waiting.capacity(), USUAL_WAITING);
    }

    #[test]
    fn nothing_is_left_behind_when_the_namer_has_gone() {
        let mut rig = Rig::new();
        rig.pass("call", 1, Some(70));
        let Rig { relay, namer, mut emitted } = rig;
        drop(namer);
        relay.finish(&mut |event| emitted.push(outline(event)));
        assert_eq!(emitted, ["call 1 None"]);
    }
}
