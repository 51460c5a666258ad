//! Gives each launch its kernel's name and its shape.

use super::decode::{CUT_MARK, Record};
use super::recent::USES_OF_A_COPY;
use crate::api::codes::INVALID_HANDLE;
use crate::api::{Meaning, Role};
use crate::capture::attach::plan::Probed;
use crate::capture::target::Target;
use crate::capture::vendor::kernel_handles::{self, MAX_SYMBOL_BYTES, as_symbol};
use crate::event::{Address, Call, Ending, Interpreted, Launch, Value};
use foldhash::HashMap;
use smol_str::SmolStr;
use tracer_common::Place;

/// Entries that only save an allocation are dropped beyond this many.
const MAX_REMEMBERED: usize = 1 << 16;
/// Launches nest only when the argument of one makes another.
const MAX_CONFIGURED: usize = 16;

/// What the kernel handles of one API in one process stand for.
#[derive(Clone, Default)]
pub struct Kernels {
    looked_up: HashMap<u64, SmolStr>,
    by_module: HashMap<u64, Vec<u64>>,
    last_read: HashMap<u64, SmolStr>,
    shapes: HashMap<u64, SetShape>,
    /// By thread.
    configured: HashMap<u32, Vec<Launch>>,
    /// Whether symbols read from handles match observed lookups; `None` until one is compared.
    layout_holds: Option<bool>,
    /// Since a symbol was last copied afresh.
    launches: u32,
}

#[derive(Clone, Copy, Default)]
struct SetShape {
    block: Option<[u32; 3]>,
    shared_bytes: Option<u64>,
}

/// What naming a call's kernel showed, which is worth keeping once the call has ended.
#[derive(Default)]
struct Observation {
    layout_holds: Option<bool>,
    /// A handle, and the symbol that was newly read from it.
    read: Option<(u64, SmolStr)>,
}

impl Kernels {
    /// Takes in kernels whose lookups were not seen.
    pub fn adopt(&mut self, kernels: Vec<(u64, SmolStr)>) {
        self.looked_up.extend(kernels);
    }

    /// After lost events a handle may have been unloaded and used again unseen.
    pub fn forget_lookups(&mut self) {
        self.looked_up.clear();
        self.by_module.clear();
    }

    /// Names the kernels of a call that has ended, and learns from it. A launch comes with the
    /// shape that its arguments give.
    pub fn observe(&mut self, call: &mut Call, probed: &Probed, record: Record) {
        let observation = self.name_kernels(call, probed, record);
        self.layout_holds = observation.layout_holds.or(self.layout_holds);
        if let Some((handle, symbol)) = observation.read {
            if self.last_read.len() >= MAX_REMEMBERED {
                self.last_read.clear();
            }
            self.last_read.insert(handle, symbol);
        }
        let call = Interpreted { call, function: probed.function };
        self.launches += u32::from(call.launch.is_some());
        if self.launches == USES_OF_A_COPY {
            self.launches = 0;
            self.copy_symbol_afresh(call);
        }
        let took_effect = call.succeeded() || call.ended == Some(Ending::Unobserved);
        if call.meaning() == Meaning::LaunchAsConfigured {
            self.configured.get_mut(&call.tid).and_then(Vec::pop);
        } else if call.meaning().informs_launches() && took_effect {
            self.learn(call);
        }
    }

    /// See [`USES_OF_A_COPY`].
    fn copy_symbol_afresh(&mut self, launch: Interpreted) {
        let Some(handle) = launch.handle(Role::Function) else { return };
        if let Some(symbol) = self.looked_up.get_mut(&handle).or(self.last_read.get_mut(&handle)) {
            *symbol = symbol.as_str().into();
        }
    }

    /// Names the kernels of a call that is still open, and will be observed when it ends.
    pub fn preview(&self, call: &mut Call, probed: &Probed, record: Record) {
        self.name_kernels(call, probed, record);
    }

    fn name_kernels(&self, call: &mut Call, probed: &Probed, record: Record) -> Observation {
        let mut observation = Observation::default();
        let given = call.launch.take();
        let seen = Interpreted { call, function: probed.function };
        match seen.meaning() {
            Meaning::LaunchEach => {
                let mut launches =
                    seen.list(Role::Value).iter().filter_map(|it| self.listed_launch(it));
                let first = launches.next();
                call.other_launches = launches.collect();
                call.launch = first;
            }
            meaning if meaning.is_launch() => {
                let kernel = self.symbol(seen, probed, record, &mut observation);
                call.launch = given.map(|given| Launch { kernel, ..self.shape(seen, given) });
            }
            Meaning::SetNode => {
                call.node_kernel = self.symbol(seen, probed, record, &mut observation);
            }
            _ => {}
        }
        observation
    }

    fn learn(&mut self, call: Interpreted) {
        match call.meaning() {
            Meaning::LookUpKernel => {
                let Some(handle) = call.handle(Role::Function) else { return };
                let Some(symbol) = call.text(Role::Name) else { return };
                let is_new = self.looked_up.insert(handle, symbol).is_none();
                if is_new && let Some(module) = call.number(Role::Module) {
                    self.by_module.entry(module).or_default().push(handle);
                }
            }
            Meaning::Unload => {
                let Some(module) = call.number(Role::Module) else { return };
                for handle in self.by_module.remove(&module).unwrap_or_default() {
                    self.looked_up.remove(&handle);
                    self.shapes.remove(&handle);
                }
            }
            Meaning::SetLaunchShape => {
                let Some(handle) = call.handle(Role::Function) else { return };
                let shape = self.shapes.entry(handle).or_default();
                shape.block =
                    call.dimensions(Role::Block).filter(|_| call.has(Role::Block)).or(shape.block);
                shape.shared_bytes = call.bytes().or(shape.shared_bytes);
            }
            Meaning::ConfigureLaunch => {
                if self.configured.len() >= MAX_REMEMBERED {
                    self.configured.clear();
                }
                let stack = self.configured.entry(call.tid).or_default();
                stack.drain(..stack.len().saturating_sub(MAX_CONFIGURED));
                stack.push(given_shape(call));
            }
            // A dead context's handles will be used again, and the probe can read their symbols.
            _ if kernel_handles::all_are_objects(call.api) && self.layout_holds == Some(true) => {
                self.forget_lookups();
            }
            _ => {}
        }
    }

    /// Completes the shape that a launch's own arguments give.
    fn shape(&self, call: Interpreted, given: Launch) -> Launch {
        let mut launch = given;
        if call.meaning() == Meaning::LaunchAsConfigured {
            let configured = self.configured.get(&call.tid).and_then(|stack| stack.last());
            return configured.cloned().unwrap_or(launch);
        }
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

    /// One element of a list of launches. Its fields have two spellings.
    fn listed_launch(&self, element: &Value) -> Option<Launch> {
        let Value::Fields(fields) = element else { return None };
        let number = |one: &str, other: &str| fields.get(one).or(fields.get(other))?.as_u64();
        let shape = |name: &str| {
            let axis =
                |x: &str| number(&format!("{name}.{x}"), &format!("{name}{}", x.to_uppercase()));
            Some([axis("x")? as u32, axis("y")? as u32, axis("z")? as u32])
        };
        Some(Launch {
            kernel: number("func", "function")
                .and_then(|handle| self.looked_up.get(&handle).cloned()),
            grid: shape("gridDim"),
            block: shape("blockDim"),
            cluster: None,
            shared_bytes: number("sharedMem", "sharedMemBytes"),
            stream: number("stream", "hStream").map(Address),
        })
    }

    fn symbol(
        &self,
        call: Interpreted,
        probed: &Probed,
        record: Record,
        observation: &mut Observation,
    ) -> Option<SmolStr> {
        let (index, handle) =
            call.values(Role::Function).enumerate().find_map(|(index, value)| {
                value.as_u64().filter(|handle| *handle != 0).map(|handle| (index, handle))
            })?;
        // What a refused handle points to may be anything.
        let span =
            probed.symbol_spans.get(index).copied().filter(|_| call.code != Some(INVALID_HANDLE));
        let source = span.zip(probed.symbol_field);
        let read = source.and_then(|(span, field)| {
            let (text, is_whole) = record.text(span)?;
            let fits = field.fits(handle, record.span(span - 1), is_whole.then_some(text.len()));
            fits.then_some((text, is_whole))
        });
        if let Some(symbol) = self.looked_up.get(&handle) {
            let is_object = source.is_some_and(|(_, field)| field.is_certain(call.meaning()));
            if self.layout_holds != Some(true) && call.succeeded() && is_object {
                let agrees = |(text, is_whole): (&[u8], bool)| {
                    symbol.as_bytes().starts_with(text) && (!is_whole || symbol.len() == text.len())
                };
                observation.layout_holds = Some(read.is_some_and(agrees));
            }
            return Some(symbol.clone());
        }

        let (text, is_whole) = read.filter(|_| self.layout_holds != Some(false))?;
        let earlier = self.last_read.get(&handle);
        if is_whole && earlier.is_some_and(|symbol| symbol.as_bytes() == text) {
            return earlier.cloned();
        }
        let symbol = if is_whole {
            as_symbol(text)?
        } else {
            // The rest is read from the process, which may have moved on or ended.
            let address = record.number(Place { span: span? - 1, offset: 0 }, 8)?;
            let now = Target(call.pid).string(address, MAX_SYMBOL_BYTES);
            let whole = now.as_deref().and_then(as_symbol).or_else(|| earlier.cloned());
            match whole.filter(|symbol| symbol.as_bytes().starts_with(text)) {
                Some(symbol) => symbol,
                None => return Some(format!("{}{CUT_MARK}", as_symbol(text)?).into()),
            }
        };
        observation.read = Some((handle, symbol.clone()));
        Some(symbol)
    }
}

pub fn given_shape(call: Interpreted) -> Launch {
    let given = |role| call.dimensions(role).filter(|_| call.has(role));
    Launch {
        kernel: None,
        grid: given(Role::Grid),
        block: given(Role::Block),
        cluster: cluster(call),
        shared_bytes: call.bytes(),
        stream: call.number(Role::Stream).map(Address),
    }
}

fn cluster(call: Interpreted) -> Option<[u32; 3]> {
    call.values(Role::Options).flat_map(Value::as_list).find_map(|attribute| {
        let Value::Fields(fields) = attribute else { return None };
        if fields.get("id")?.as_text()? != "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION" {
            return None;
        }
        let axis = |path| u32::try_from(fields.get(path)?.as_u64()?).ok();
        Some([axis("value.x")?, axis("value.y")?, axis("value.z")?])
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Vendor;
    use crate::capture::attach::plan::Abi;
    use crate::capture::collect::recent::Recent;
    use tracer_common::{CallHead, Span};
    use zerocopy::{FromZeros, IntoBytes};

    /// Passes a HIP call to `kernels` as the collector would. Returns the grid that it is given.
    fn grid_of(kernels: &mut Kernels, export: &str, first: u64, ending: u16) -> Option<[u32; 3]> {
        let probed = Probed::new(Vendor::Amd.driver(), export, true, Abi::SystemV);
        let registers = [0, first, 1, 1 << 32 | 1, 1, 0, 0u64];
        let mut head = CallHead { ending, ..CallHead::new_zeroed() };
        head.spans[0] = Span { start: 0, len: size_of_val(&registers) as u16 };
        let record = Record { head: &head, data: registers.as_bytes(), long_texts: &[] };
        let mut call = Recent::default().decode(&probed, record, 0);
        if ending == CallHead::OPEN {
            kernels.preview(&mut call, &probed, record);
        } else {
            kernels.observe(&mut call, &probed, record);
        }
        call.launch?.grid
    }

    #[test]
    fn an_open_launch_does_not_use_up_its_configuration() {
        let kernels = &mut Kernels::default();
        for blocks in [5, 7] {
            grid_of(kernels, "hipConfigureCall", 1 << 32 | blocks, CallHead::RETURNED);
        }
        let mut launch = |ending| grid_of(kernels, "hipLaunchByPtr", 0xf00, ending);
        assert_eq!(launch(CallHead::OPEN), Some([7, 1, 1]));
        assert_eq!(launch(CallHead::RETURNED), Some([7, 1, 1]));
        assert_eq!(launch(CallHead::RETURNED), Some([5, 1, 1]));
        assert_eq!(launch(CallHead::RETURNED), None);
    }
}
