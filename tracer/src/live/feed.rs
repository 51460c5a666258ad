//! The model of one capture, shared between the thread that brings events and a screen.

use crate::event::{Call, Event, Value};
use crate::model::Model;
use crate::model::util::room::size_of_json;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};

/// A quarter of a second at the highest rate of capture.
const MAX_BACKLOG_BYTES: usize = 128 << 20;

/// What a screen keeps of the events, beside the model.
pub trait Watcher: Default {
    /// Sees the model as it is before `event` is applied.
    fn before(&mut self, event: &Event, model: &Model);
    /// Takes the event once it has been applied.
    fn after(&mut self, event: Event);
}

#[derive(Default)]
pub struct Observed<W> {
    pub model: Model,
    pub watcher: W,
    /// Without a screen, only the model is kept.
    is_watched: bool,
}

impl<W: Watcher> Observed<W> {
    fn apply(&mut self, event: Event) {
        if !self.is_watched {
            return self.model.apply(&event);
        }
        self.watcher.before(&event, &self.model);
        self.model.apply(&event);
        self.watcher.after(event);
    }
}

/// The screen's end. Its lock is never held while the terminal is written to.
#[derive(Default)]
pub struct Shared<W>(Arc<Mutex<Observed<W>>>);

impl<W> Clone for Shared<W> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<W> Shared<W> {
    /// A panic of the screen must not take the recording with it, so poisoning is ignored.
    pub fn lock(&self) -> MutexGuard<'_, Observed<W>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn try_lock(&self) -> Option<MutexGuard<'_, Observed<W>>> {
        match self.0.try_lock() {
            Ok(observed) => Some(observed),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

/// The events' end. While the screen reads the model, they are put aside instead of waiting.
#[derive(Default)]
pub struct Feed<W> {
    shared: Shared<W>,
    backlog: Vec<Event>,
    backlog_bytes: usize,
}

impl<W: Watcher> Feed<W> {
    /// Returns the screen's end. Must come before the first event.
    pub fn watch(&self) -> Shared<W> {
        self.shared.lock().is_watched = true;
        self.shared.clone()
    }

    pub fn apply(&mut self, event: Event) {
        if let Some(mut observed) = self.try_observed() {
            return observed.apply(event);
        }
        if self.backlog.is_empty() {
            self.backlog_bytes = 0;
        }
        self.backlog_bytes += weight(&event);
        self.backlog.push(event);
        if self.backlog_bytes >= MAX_BACKLOG_BYTES {
            self.catch_up();
        }
    }

    /// The same for an event that goes on elsewhere. It is copied only for a screen.
    pub fn apply_borrowed(&mut self, event: &Event) {
        if let Some(mut observed) = self.try_observed() {
            return match observed.is_watched {
                true => observed.apply(event.clone()),
                false => observed.model.apply(event),
            };
        }
        self.apply(event.clone());
    }

    /// Applies the events that were put aside. Waits for the screen to finish reading.
    pub fn catch_up(&mut self) {
        drop(self.observed());
    }

    /// The model with every event applied. Waits for the screen to finish reading it.
    pub fn observed(&mut self) -> MutexGuard<'_, Observed<W>> {
        caught_up(self.shared.lock(), &mut self.backlog)
    }

    /// The model with every event applied, unless the screen is reading it.
    pub fn try_observed(&mut self) -> Option<MutexGuard<'_, Observed<W>>> {
        Some(caught_up(self.shared.try_lock()?, &mut self.backlog))
    }
}

fn weight(event: &Event) -> usize {
    let texts = match event {
        Event::Call(Call { launch: Some(launch), .. }) => {
            launch.kernel.as_deref().map_or(0, str::len)
        }
        Event::Call(call) => call.args.0.iter().map(|(_, value)| text_bytes(value)).sum(),
        Event::Image(image) => image.data.as_deref().map_or(0, str::len),
        _ => size_of_json(event),
    };
    size_of::<Event>() + texts
}

fn text_bytes(value: &Value) -> usize {
    if let Value::Text(text) = value { text.len() } else { 0 }
}

fn caught_up<'a, W: Watcher>(
    mut observed: MutexGuard<'a, Observed<W>>,
    backlog: &mut Vec<Event>,
) -> MutexGuard<'a, Observed<W>> {
    if !backlog.is_empty() {
        std::mem::take(backlog).into_iter().for_each(|event| observed.apply(event));
    }
    observed
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Notice;

    #[derive(Default)]
    struct Nothing;

    impl Watcher for Nothing {
        fn before(&mut self, _: &Event, _: &Model) {}
        fn after(&mut self, _: Event) {}
    }

    #[test]
    fn events_do_not_wait_for_the_screen_and_keep_their_order() {
        let notice = |message: &str| {
            Event::Notice(Notice {
                ts_ns: 0,
                pid: None,
                message: message.into(),
                calls_missed: false,
            })
        };
        let mut feed = Feed::<Nothing>::default();
        let shared = feed.watch();
        let reading = shared.lock();
        feed.apply(notice("first"));
        assert!(reading.model.notices.is_empty());
        drop(reading);
        feed.apply(notice("second"));
        let observed = shared.lock();
        let messages: Vec<_> = observed.model.notices.iter().map(|it| &it.message).collect();
        assert_eq!(messages, ["first", "second"]);
    }
}
