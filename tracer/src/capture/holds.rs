//! The threads that wait in a probe until their notice is answered.

use aya::maps::{HashMap, MapData};
use std::sync::{Arc, Mutex, PoisonError};
use tracer_common::Notice;

#[derive(Clone)]
pub struct Holds(Arc<Mutex<HashMap<MapData, Notice, u32>>>);

/// Dropping it lets the thread go on.
pub struct Hold {
    holds: Holds,
    pub notice: Notice,
}

impl Holds {
    pub fn new(map: HashMap<MapData, Notice, u32>) -> Self {
        Self(Arc::new(Mutex::new(map)))
    }

    pub fn of(&self, notice: Notice) -> Hold {
        Hold { holds: self.clone(), notice }
    }
}

impl Hold {
    /// False once the thread has given up waiting, after which anything read from it is suspect.
    pub fn lasts(&self) -> bool {
        self.holds.0.lock().unwrap_or_else(PoisonError::into_inner).get(&self.notice, 0).is_ok()
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let _ = self.holds.0.lock().unwrap_or_else(PoisonError::into_inner).remove(&self.notice);
    }
}
