//! Saves a model into `state` events and restores it, so that a recording can do without the
//! events that made it.
//!
//! The whole model is saved, by `derive`, so a new field is either saved too or does not compile.
//! Fields are saved by name, so a later gputrace reads them: see [`LAYOUT`]. A reader that cannot
//! restore it keeps the model that the lines before it gave, in which the dropped calls are lost.

use super::Model;
use super::util::room::MIB;
use crate::event::{Dropped, State};
use crate::text::{counted, duration};
use anyhow::{Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::io::{self, BufReader, BufWriter, Read, Write};

/// Raise this when a released model's fields change, and keep the older ones readable: give a new
/// field `#[serde(default)]` and a renamed one an `alias`. The tests have files of each layout.
pub const LAYOUT: u32 = 2;
/// Well within the limit on a line.
const PART_BYTES: usize = MIB;
/// Of a saved model, compressed or not.
const MAX_BYTES: usize = 512 * MIB;
const MAX_DEPTH: usize = 128;
const ZSTD_LEVEL: i32 = 1;

/// The point before which `--keep` has dropped a recording's events.
pub struct Cut {
    pub dropped: Dropped,
    /// Why the model lacks what they did. `None` once it has been restored.
    pub obstacle: Option<String>,
    /// The parts of the saved model so far.
    saved: Vec<u8>,
}

/// What was dropped, and what that means to a reader.
impl fmt::Display for Cut {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let calls = counted(self.dropped.calls, "call");
        write!(f, "--keep dropped the {calls} of the first {}; ", duration(self.dropped.ts_ns))?;
        f.write_str(match self.obstacle {
            None => "totals and findings cover them, but timelines and profiles do not",
            Some(_) => "they count as lost",
        })
    }
}

impl Model {
    /// The model as the parts of a `state` event.
    pub fn save(&self) -> Result<Vec<State>> {
        let mut encoder = zstd::Encoder::new(Vec::new(), ZSTD_LEVEL)?;
        encoder.include_checksum(true)?;
        encode(self, &mut encoder)?;
        let saved = encoder.finish()?;
        let count = saved.len().div_ceil(PART_BYTES);
        let parts = saved.chunks(PART_BYTES).zip(1..);
        Ok(parts.map(|(part, n)| State { data: BASE64.encode(part), more: n < count }).collect())
    }

    pub(super) fn add_cut(&mut self, dropped: &Dropped) {
        self.call_events = self.call_events.saturating_add(dropped.calls);
        self.last_ns = self.last_ns.max(dropped.ts_ns);
        let obstacle = match self.range {
            Some(_) => "their totals cannot be split by a range",
            None => "their totals are not in it",
        };
        let obstacle = Some(obstacle.into());
        self.cut = Some(Cut { dropped: dropped.clone(), obstacle, saved: Vec::new() });
    }

    pub(super) fn add_state(&mut self, part: &State) {
        let Some(cut) = self.cut.as_mut().filter(|_| self.range.is_none()) else { return };
        // A part that is damaged or left out here fails the checksum.
        if cut.saved.len() < MAX_BYTES {
            cut.saved.extend(BASE64.decode(&part.data).unwrap_or_default());
        }
        if part.more {
            return;
        }
        match restore(&std::mem::take(&mut cut.saved)) {
            Ok(model) => {
                cut.obstacle = None;
                *self = Self { cut: self.cut.take(), ..model };
            }
            Err(error) if error.is::<NewerLayout>() => {
                cut.obstacle = Some("only a newer gputrace can read their totals".into())
            }
            Err(_) => cut.obstacle = Some("their totals are damaged".into()),
        }
    }
}

#[derive(Debug)]
struct NewerLayout;

impl fmt::Display for NewerLayout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a newer gputrace saved it")
    }
}

/// Returns how many bytes it wrote.
fn encode(model: &Model, output: impl Write) -> Result<usize> {
    let mut output = BufWriter::new(Counting { output, bytes: 0 });
    let mut serializer = rmp_serde::Serializer::new(&mut output).with_struct_map();
    shared_count::begin();
    LAYOUT.serialize(&mut serializer)?;
    model.serialize(&mut serializer)?;
    output.flush()?;
    Ok(output.get_ref().bytes)
}

fn restore(saved: &[u8]) -> Result<Model> {
    let mut input = BufReader::new(zstd::Decoder::new(saved)?).take(MAX_BYTES as u64);
    let mut deserializer = rmp_serde::Deserializer::new(&mut input);
    deserializer.set_max_depth(MAX_DEPTH);
    shared_count::begin();
    let layout = u32::deserialize(&mut deserializer)?;
    ensure!(layout <= LAYOUT, NewerLayout);
    let mut model = Model::deserialize(&mut deserializer)?;
    // The checksum is verified at the end.
    ensure!(input.read(&mut [0])? == 0, "something follows it");
    // Serde passes over a field that it does not know, and makes up an `Option` that is missing.
    let bytes = MAX_BYTES - input.limit() as usize;
    let is_as_written = layout < LAYOUT || encode(&model, io::sink())? == bytes;
    ensure!(is_as_written, "its fields are not those of its layout");
    ensure!(model.range.is_none() && model.stacks.relink(), "it contradicts itself");
    Ok(model)
}

struct Counting<W> {
    output: W,
    bytes: usize,
}

impl<W: Write> Write for Counting<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.output.write(bytes)?;
        self.bytes += written;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

/// Saves an `IndexMap` or an `IndexSet` as the list of its items.
pub(super) mod as_list {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<'a, C, S: Serializer>(items: &'a C, serializer: S) -> Result<S::Ok, S::Error>
    where
        &'a C: IntoIterator<Item: Serialize>,
    {
        serializer.collect_seq(items)
    }

    pub fn deserialize<'de, C, D: Deserializer<'de>>(deserializer: D) -> Result<C, D::Error>
    where
        C: IntoIterator<Item: Deserialize<'de>> + FromIterator<C::Item>,
    {
        Vec::<C::Item>::deserialize(deserializer).map(C::from_iter)
    }
}

/// Saves a count that several tables share, so that they share it again when they are restored.
pub(super) mod shared_count {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};
    use std::cell::RefCell;
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering};

    type Count = Arc<AtomicUsize>;

    thread_local! {
        /// The counts met so far in the model that this thread saves or restores.
        static MET: RefCell<Vec<Count>> = const { RefCell::new(Vec::new()) };
    }

    pub(super) fn begin() {
        MET.take();
    }

    pub fn serialize<S: Serializer>(count: &Count, serializer: S) -> Result<S::Ok, S::Error> {
        let number = MET.with_borrow_mut(|met| {
            met.iter().position(|other| Arc::ptr_eq(other, count)).unwrap_or_else(|| {
                met.push(count.clone());
                met.len() - 1
            })
        });
        (number as u8, count.load(Ordering::Relaxed)).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Count, D::Error> {
        let (number, value) = <(u8, usize)>::deserialize(deserializer)?;
        Ok(MET.with_borrow_mut(|met| {
            let number = usize::from(number);
            met.resize_with(met.len().max(number + 1), || Arc::new(value.into()));
            met[number].clone()
        }))
    }
}
