//! Turns the images that were taken into events.

use super::evidence::{Store, Taken};
use crate::event::{Call, Event, Image};
use crate::image::{self, Depth};
use sha2::{Digest, Sha256};

#[derive(Default)]
pub struct Images {
    count: u64,
}

impl Images {
    /// Emits the event for the image of `call`, and gives its id. Without `taken`, the thread was not held.
    pub fn admit(&mut self, call: &Call, taken: Option<Taken>, emit: &mut dyn FnMut(Event)) -> u64 {
        self.count += 1;
        let bytes = taken.as_ref().and_then(Taken::bytes);
        let sha256 = taken.as_ref().and_then(|taken| match &taken.store {
            Store::Copied(bytes) if !taken.cut => Some(hex::encode(Sha256::digest(bytes))),
            _ => None,
        });
        emit(Event::Image(Image {
            ts_ns: call.ts_ns,
            pid: call.pid,
            id: self.count,
            kind: bytes.map(image::kind),
            bytes: bytes.map(|bytes| bytes.len()),
            sha256,
            origin: taken.as_ref().and_then(|taken| taken.origin.clone()),
            targets: bytes
                .map(|bytes| image::describe(bytes, Depth::Outline).targets())
                .unwrap_or_default(),
            cut: taken.as_ref().is_none_or(|taken| taken.cut),
        }));
        self.count
    }
}
