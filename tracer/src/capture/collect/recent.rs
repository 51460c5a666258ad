//! A program in a loop makes the same calls again and again, so their arguments are decoded once.

use super::decode::{self, Record};
use super::launches;
use crate::capture::attach::plan::Probed;
use crate::event::{Call, Fields, Interpreted, Launch};
use foldhash::fast::RandomState;
use std::hash::BuildHasher;
use tracer_common::CallHead;

const SLOTS: usize = 1 << 13;
/// With `SLOTS`, this bounds the memory that is held.
const MAX_KEY_BYTES: usize = 384;
/// Every thread that a call passes touches the count of what it shares with its repeats. So in a
/// tight loop that is copied afresh after this many, and the threads do not contend for one count.
/// It is prime, so that it keeps step with no loop.
pub const USES_OF_A_COPY: u32 = 31;
/// A loop is tight if those uses take less than this.
const TIGHT_NS: u64 = 1_000_000;

pub struct Recent {
    slots: Vec<Slot>,
    hasher: RandomState,
    key: Vec<u8>,
}

#[derive(Clone, Default)]
struct Slot {
    /// Of the latest call to come here. One is kept only once it has come twice.
    hash: u64,
    kept: Option<Box<Kept>>,
}

/// The key, and what was decoded from it.
#[derive(Clone)]
struct Kept {
    key: Vec<u8>,
    args: Fields,
    launch: Option<Launch>,
    /// How often it has been used since `counted_ns`.
    uses: u32,
    counted_ns: u64,
}

impl Kept {
    fn share_arguments(&mut self, now_ns: u64) -> Fields {
        self.uses += 1;
        if self.uses == USES_OF_A_COPY {
            if now_ns < self.counted_ns + TIGHT_NS {
                self.args = self.args.0.iter().cloned().collect();
            }
            self.uses = 0;
            self.counted_ns = now_ns;
        }
        self.args.clone()
    }
}

impl Default for Recent {
    fn default() -> Self {
        Self {
            slots: vec![Slot::default(); SLOTS],
            hasher: RandomState::default(),
            key: Vec::new(),
        }
    }
}

impl Recent {
    /// A launch has the shape that its arguments give, and no kernel yet.
    pub fn decode(&mut self, probed: &Probed, record: Record, epoch_ns: u64) -> Call {
        self.set_key(probed, record);
        let hash = self.hasher.hash_one(&self.key);
        let slot = &mut self.slots[hash as usize % SLOTS];
        let is_repeat = std::mem::replace(&mut slot.hash, hash) == hash;
        if let Some(kept) = slot.kept.as_deref_mut().filter(|kept| kept.key == self.key) {
            let args = kept.share_arguments(record.head.ended_ns);
            let mut call = decode::with_arguments(probed, record, epoch_ns, Some(args));
            call.launch = kept.launch.clone();
            return call;
        }
        let mut call = decode::call(probed, record, epoch_ns);
        let seen = Interpreted { call: &call, function: probed.function };
        call.launch = seen.meaning().is_launch().then(|| launches::given_shape(seen));
        // A text that was read whole later is too long to be kept.
        if is_repeat && self.key.len() <= MAX_KEY_BYTES {
            slot.kept = Some(Box::new(Kept {
                key: self.key.clone(),
                args: call.args.clone(),
                launch: call.launch.clone(),
                uses: 0,
                counted_ns: 0,
            }));
        }
        call
    }

    /// All that the arguments are decoded from, and nothing else: not the registers that hold none.
    fn set_key(&mut self, probed: &Probed, record: Record) {
        let CallHead { plan, ending, result, .. } = *record.head;
        self.key.clear();
        self.key.extend_from_slice(
            &(u64::from(plan) << 48 | u64::from(ending) << 32 | u64::from(result as u32))
                .to_ne_bytes(),
        );
        self.key
            .extend_from_slice(record.span(0).get(probed.registers.clone()).unwrap_or_default());
        for span in 1..=probed.plan.all_reads {
            // The span before a symbol's holds the pointer to it.
            if !probed.symbol_spans.iter().any(|symbol| span == *symbol || span + 1 == *symbol) {
                let bytes = record.span(span);
                self.key.extend_from_slice(&(bytes.len() as u16).to_ne_bytes());
                self.key.extend_from_slice(bytes);
            }
        }
    }
}
