//! Gives each launch its kernel's name and its shape.

use super::decode::{CUT_MARK, Record};
use super::plan::Probed;
use super::target::Target;
use crate::api::codes::INVALID_HANDLE;
use crate::api::{Meaning, Role};
use crate::event::{Address, Call, Interpreted, Launch, Value};
use foldhash::HashMap;
use smol_str::SmolStr;
use tracer_common::Place;

pub const MAX_SYMBOL_BYTES: u64 = 256 << 10;
/// Entries that only save an allocation are dropped beyond this many.
const MAX_REMEMBERED: usize = 1 << 16;

/// What one process's kernel handles stand for.
#[derive(Clone, Default)]
pub struct Kernels {
    looked_up: HashMap<u64, SmolStr>,
    by_module: HashMap<u64, Vec<u64>>,
    last_read: HashMap<u64, SmolStr>,
    shapes: HashMap<u64, SetShape>,
    /// Whether symbols read from handles match observed lookups; `None` until one is compared.
    layout_holds: Option<bool>,
}

#[derive(Clone, Copy, Default)]
struct SetShape {
    block: Option<[u32; 3]>,
    shared_bytes: Option<u64>,
}

impl Kernels {
    /// After lost events a handle may have been unloaded and used again unseen.
    pub fn forget_lookups(&mut self) {
        self.looked_up.clear();
        self.by_module.clear();
    }

    pub fn observe(&mut self, call: &mut Call, probed: &Probed, record: Record) {
        let seen = Interpreted { call, function: probed.function };
        match seen.meaning() {
            meaning if meaning.is_launch() => call.launch = Some(self.launch(seen, probed, record)),
            Meaning::SetNode => call.node_kernel = self.symbol(seen, probed, record),
            meaning if meaning.informs_launches() && seen.succeeded() => drop(self.learn(seen)),
            _ => {}
        }
    }

    fn learn(&mut self, call: Interpreted) -> Option<()> {
        match call.meaning() {
            Meaning::LookUpKernel => {
                let handle = call.handle(Role::Function)?;
                if self.looked_up.insert(handle, call.text(Role::Name)?).is_none() {
                    self.by_module.entry(call.number(Role::Module)?).or_default().push(handle);
                }
            }
            Meaning::Unload => {
                for handle in self.by_module.remove(&call.number(Role::Module)?)? {
                    self.looked_up.remove(&handle);
                    self.shapes.remove(&handle);
                }
            }
            Meaning::SetLaunchShape => {
                let shape = self.shapes.entry(call.handle(Role::Function)?).or_default();
                shape.block =
                    call.dimensions(Role::Block).filter(|_| call.has(Role::Block)).or(shape.block);
                shape.shared_bytes = call.bytes().or(shape.shared_bytes);
            }
            // The handles of a dead context will be used again, and the probe can read their symbols.
            _ if self.layout_holds == Some(true) => self.forget_lookups(),
            _ => {}
        }
        Some(())
    }

    fn launch(&mut self, call: Interpreted, probed: &Probed, record: Record) -> Launch {
        let given = |role| call.dimensions(role).filter(|_| call.has(role));
        let mut launch = Launch {
            kernel: self.symbol(call, probed, record),
            grid: given(Role::Grid),
            block: given(Role::Block),
            cluster: cluster(call),
            shared_bytes: call.bytes(),
            stream: call.number(Role::Stream).map(Address),
        };
        if call.meaning() == Meaning::LaunchThreads {
            let blocks = |(threads, block): ([u32; 3], [u32; 3])| {
                [0, 1, 2].map(|axis| threads[axis].div_ceil(block[axis]))
            };
            launch.grid =
                launch.grid.zip(launch.block.filter(|block| !block.contains(&0))).map(blocks);
        } else if call.meaning() == Meaning::LaunchWithSetShape {
            let shape = call
                .handle(Role::Function)
                .and_then(|handle| self.shapes.get(&handle))
                .copied()
                .unwrap_or_default();
            launch.grid = call.dimensions(Role::Grid);
            launch.block = shape.block;
            launch.shared_bytes = shape.shared_bytes;
            launch.stream.get_or_insert_default();
        }
        launch
    }

    fn symbol(&mut self, call: Interpreted, probed: &Probed, record: Record) -> Option<SmolStr> {
        let (index, handle) =
            call.values(Role::Function).enumerate().find_map(|(index, value)| {
                value.as_u64().filter(|handle| *handle != 0).map(|handle| (index, handle))
            })?;
        // What a refused handle points to may be anything.
        let span =
            probed.symbol_spans.get(index).copied().filter(|_| call.code != Some(INVALID_HANDLE));
        let read = span.and_then(|span| record.text(span));
        let is = |symbol: &SmolStr, (text, whole): (&[u8], bool)| match whole {
            true => symbol.as_bytes() == text,
            false => symbol.as_bytes().starts_with(text),
        };
        if let Some(symbol) = self.looked_up.get(&handle) {
            if self.layout_holds != Some(true) && call.succeeded() && span.is_some() {
                self.layout_holds = Some(read.is_some_and(|read| is(symbol, read)));
            }
            return Some(symbol.clone());
        }

        let (text, whole) = read.filter(|_| self.layout_holds != Some(false))?;
        if let Some(symbol) =
            self.last_read.get(&handle).filter(|symbol| whole && is(symbol, (text, whole)))
        {
            return Some(symbol.clone());
        }
        if !whole {
            // The span before a symbol's holds the pointer to it.
            let address = record.number(Place { span: span? - 1, offset: 0 }, 8)?;
            return self.long_symbol(handle, text, Target(call.pid), address);
        }
        let symbol = as_symbol(text)?;
        self.remember(handle, &symbol);
        Some(symbol)
    }

    /// Reads the rest of a symbol from the process, which may have moved on or ended.
    fn long_symbol(
        &mut self,
        handle: u64,
        start: &[u8],
        target: Target,
        address: u64,
    ) -> Option<SmolStr> {
        let now = target.string(address, MAX_SYMBOL_BYTES).as_deref().and_then(as_symbol);
        let earlier = || self.last_read.get(&handle).cloned();
        let Some(symbol) =
            now.or_else(earlier).filter(|symbol| symbol.as_bytes().starts_with(start))
        else {
            return Some(format!("{}{CUT_MARK}", as_symbol(start)?).into());
        };
        self.remember(handle, &symbol);
        Some(symbol)
    }

    fn remember(&mut self, handle: u64, symbol: &SmolStr) {
        if self.last_read.len() >= MAX_REMEMBERED {
            self.last_read.clear();
        }
        self.last_read.insert(handle, symbol.clone());
    }
}

fn cluster(call: Interpreted) -> Option<[u32; 3]> {
    call.values(Role::Options).flat_map(Value::as_list).find_map(|attribute| {
        let Value::Fields(fields) = attribute else { return None };
        (fields.get("id")?.as_text()? == "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION").then_some(())?;
        let axis = |path| u32::try_from(fields.get(path)?.as_u64()?).ok();
        Some([axis("value.x")?, axis("value.y")?, axis("value.z")?])
    })
}

/// The text, if PTX would accept it as an identifier.
fn as_symbol(text: &[u8]) -> Option<SmolStr> {
    let is_allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"_$%.".contains(byte);
    let is_symbol = !text.first()?.is_ascii_digit() && text.iter().all(is_allowed);
    is_symbol.then(|| String::from_utf8_lossy(text).into())
}
