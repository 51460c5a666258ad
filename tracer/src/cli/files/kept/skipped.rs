//! The events that a process's recording had no place for. It gets their counts instead.

use crate::api::Class;
use crate::event::{Ending, Event, Lost};
use clap::ValueEnum;

/// Whether a recording can do without the event: it explains no failure, and no other cites it.
pub fn is_routine(event: &Event) -> bool {
    match event {
        Event::Call(call) => call.ended != Some(Ending::Died) && !call.interpret().is_failure(),
        _ => matches!(
            event,
            Event::Sample(_) | Event::GpuTime(_) | Event::IdleSample(_) | Event::Counters(_)
        ),
    }
}

/// When the event was over, if it is of a kind that keeps a recording's clock going.
pub fn time_of(event: &Event) -> Option<u64> {
    match event {
        Event::Call(call) => Some(call.end_ns()),
        Event::Sample(sample) => Some(sample.ts_ns),
        Event::GpuTime(window) => Some(window.ts_ns),
        Event::Process(about) => Some(about.ts_ns),
        _ => None,
    }
}

/// By the class of the calls, or `None` for other events.
#[derive(Default)]
pub struct Skipped(Vec<(Option<Class>, Lost)>);

impl Skipped {
    /// `now_ns` stands in for the time of an event that is no call.
    pub fn add(&mut self, event: &Event, now_ns: u64) {
        let (class, from_ns, ts_ns, count) = match event {
            Event::Call(call) => (Some(Class::of(&call.name)), call.ts_ns, call.end_ns(), 1),
            Event::Lost(lost) => {
                (Class::from_str(&lost.class, false).ok(), lost.from_ns, lost.ts_ns, lost.count)
            }
            _ => (None, now_ns, now_ns, 1),
        };
        let Some((_, lost)) = self.0.iter_mut().find(|(own, _)| *own == class) else {
            let name = class.map_or("bookkeeping".into(), Class::name);
            return self.0.push((class, Lost { ts_ns, from_ns, count, class: name }));
        };
        lost.from_ns = lost.from_ns.min(from_ns);
        lost.ts_ns = lost.ts_ns.max(ts_ns);
        lost.count += count;
    }

    pub fn has_calls(&self) -> bool {
        self.0.iter().any(|(class, _)| class.is_some())
    }

    pub fn into_events(self) -> impl Iterator<Item = Event> {
        self.0.into_iter().map(|(_, lost)| Event::Lost(lost))
    }
}
