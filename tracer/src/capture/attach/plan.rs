//! Turns a row of the table into the plan that the probes follow.

use crate::api::{self, Api, Class, Function, Layer, Meaning, Returns, Role, Type, Vendor};
use crate::capture::vendor::kernel_handles::SymbolField;
use crate::event::StackPolicy;
use clap::ValueEnum;
use smol_str::SmolStr;
use std::sync::OnceLock;
use tracer_common::{
    ARGUMENT_SPAN, COLLECTIVE_LAYER, DRIVER_LAYER, LAYERS, MAX_PLANS, MAX_READ_BYTES, MAX_READS,
    Place, Plan, RUNTIME_LAYER, Read, budget,
};
use zerocopy::FromZeros;

/// Counts the losses of calls that are probed only to name kernels.
pub const LOST_UNSHOWN: usize = tracer_common::LOST_NOTICES - 1;

/// The probes read zero from here.
const NOWHERE: Place = Place { span: 0, offset: u16::MAX };

// The probes number the layers as `Layer` does.
const _: () = {
    assert!(Layer::Driver as u16 == DRIVER_LAYER);
    assert!(Layer::Runtime as u16 == RUNTIME_LAYER);
    assert!(Layer::Collective as u16 == COLLECTIVE_LAYER);
    assert!(Layer::Framework as u16 + 1 == LAYERS);
};

/// The calling convention of the host.
#[derive(Clone, Copy, PartialEq)]
pub enum Abi {
    SystemV,
    Aapcs64,
}

impl Abi {
    pub const HOST: Self = if cfg!(target_arch = "x86_64") { Self::SystemV } else { Self::Aapcs64 };
}

/// One export, as it is probed.
pub struct Probed {
    pub name: SmolStr,
    pub api: Api,
    pub function: Option<&'static Function>,
    pub returns: &'static Returns,
    /// False if `--calls` leaves it out, but launches could not be named without it.
    pub shown: bool,
    pub plan: Plan,
    /// Of each parameter; `None` for one in a floating-point register, which probes cannot see.
    pub places: Vec<Option<Place>>,
    /// The bytes of span 0 that hold parameters.
    pub registers: std::ops::Range<usize>,
    /// The span of the kernel's symbol, for each value of [`Role::Function`].
    pub symbol_spans: Vec<u16>,
    /// What the span before each of those holds.
    pub symbol_field: Option<SymbolField>,
}

/// The exports by plan id. One thread adds to it while another reads.
pub struct Registry(Vec<OnceLock<Probed>>);

impl Default for Registry {
    fn default() -> Self {
        Self((0..MAX_PLANS).map(|_| OnceLock::new()).collect())
    }
}

impl Registry {
    pub fn get(&self, id: u32) -> Option<&Probed> {
        self.0.get(id as usize)?.get()
    }

    pub fn set(&self, id: u32, probed: Probed) -> Option<&Probed> {
        Some(self.0.get(id as usize)?.get_or_init(|| probed))
    }
}

/// The fields of a struct, or the parameters of a function: where a count or a selector is found.
#[derive(Clone, Copy)]
pub enum Siblings<'a> {
    Parameters(&'static Function, &'a [Option<Place>]),
    Fields(&'static api::Layout, Place),
}

impl Siblings<'_> {
    pub fn find(self, name: &str) -> Option<(&'static Type, Place)> {
        match self {
            Self::Parameters(function, places) => {
                let index = function.parameters.iter().position(|(own, _)| *own == name)?;
                Some((&function.parameters[index].1, places[index]?))
            }
            Self::Fields(layout, start) => {
                let (_, offset, ty) = layout.fields.iter().find(|(own, ..)| *own == name)?;
                Some((ty, after(start, *offset)))
            }
        }
    }
}

pub fn after(place: Place, bytes: usize) -> Place {
    Place { span: place.span, offset: place.offset.saturating_add(bytes as u16) }
}

impl Probed {
    /// For a library whose release is not known.
    pub fn new(api: Api, export: &str, shown: bool, abi: Abi) -> Self {
        let field = api.function(export).and_then(|row| SymbolField::of(api, row, None));
        Self::with_symbol_field(api, export, shown, abi, field)
    }

    pub fn with_symbol_field(
        api: Api,
        export: &str,
        shown: bool,
        abi: Abi,
        symbol_field: Option<SymbolField>,
    ) -> Self {
        let function = api.function(export);
        let class = Class::of(export);
        let mut probed = Self {
            name: export.into(),
            api,
            function,
            returns: api.returns(export),
            shown,
            plan: Plan::new_zeroed(),
            places: Vec::new(),
            registers: 0..0,
            symbol_spans: Vec::new(),
            symbol_field,
        };
        let class_index = Class::value_variants().iter().position(|own| *own == class);
        probed.plan.loss_counter = class_index.filter(|_| shown).unwrap_or(LOST_UNSHOWN) as u16;
        probed.plan.layer = api.layer() as u16;
        probed.plan.flags = flags(api, function, class, shown);
        if let Some(function) = function {
            probed.plan_reads(function, abi);
        }
        probed
    }

    pub fn take_stacks(&mut self, policy: StackPolicy) {
        let meaning = self.function.map_or(Meaning::Nothing, |function| function.meaning);
        let flags = [
            (Plan::STACK_AT_ENTRY, policy.covers(meaning)),
            (Plan::STACK_AT_FAILURE, policy != StackPolicy::None && can_fail(self.function)),
        ];
        self.plan.flags |= sum_of(flags.map(|(flag, applies)| (flag, applies && self.shown)));
        self.plan.stack_budget = match meaning {
            _ if meaning.is_allocation() => budget::ALLOCATION,
            Meaning::DescribeError | Meaning::ReportExhaustion => budget::FAILURE,
            Meaning::ReportTensor => budget::TENSOR,
            _ if meaning.is_sync() => budget::SYNC,
            _ if meaning.is_copy() => budget::COPY,
            // Each layer has budgets of its own.
            _ if meaning.is_collective() => budget::LAUNCH,
            _ if meaning.is_launch() || meaning == Meaning::LaunchGraph => budget::LAUNCH,
            _ => budget::LOAD,
        };
        if self.plan.stack_budget >= budget::SYNC && !meaning.is_collective() {
            self.plan.flags |= Plan::FINGERPRINT;
        }
        self.plan.subject = match meaning {
            // The first word is the stack pointer, so an allocation of unknown size counts as large.
            _ if meaning.is_allocation() => {
                self.word_of(Role::Bytes).unwrap_or(Place { span: 0, offset: 0 })
            }
            Meaning::ReportTensor => self.word_of(Role::Bytes).unwrap_or(NOWHERE),
            Meaning::LaunchGraph => self.word_of(Role::Executable).unwrap_or(NOWHERE),
            _ => self.word_of(Role::Function).unwrap_or(NOWHERE),
        };
    }

    /// For `--sample-returns`.
    pub fn spare_repeats(&mut self) {
        use Meaning::*;
        let Some(function) = self.function else { return };
        let is_of_stream = function.name.contains("Stream");
        self.plan.flags |= match function.meaning {
            Launch | LaunchThreads => Plan::MAY_REPEAT,
            SetKernelAttribute => Plan::SETS_ATTRIBUTE,
            Destroy if is_of_stream => Plan::CHANGES_LAUNCHES,
            Unload | BeginCapture | EndCapture | SetDevice | DescribeError => {
                Plan::CHANGES_LAUNCHES
            }
            _ if function.class == Class::Context => Plan::CHANGES_LAUNCHES,
            _ if function.class == Class::Module && function.name.contains("Set") => {
                Plan::CHANGES_LAUNCHES
            }
            _ => 0,
        };
        let siblings = Siblings::Parameters(function, &self.places);
        let place_of = |role| self.place_of(function.paths(role).next()?, siblings);
        let [attribute, value] = [Role::Name, Role::Value].map(place_of);
        self.plan.attribute = attribute.unwrap_or(NOWHERE);
        self.plan.attribute_value = value.unwrap_or(NOWHERE);
        // A kernel's name follows the pointer to it, and decides nothing.
        let before_name = self.symbol_spans.first().map(|span| span - 1);
        self.plan.last_deciding_span = before_name.unwrap_or(self.plan.entry_reads);
    }

    /// The place of the parameter that has `role`, if that fills a word.
    fn word_of(&self, role: Role) -> Option<Place> {
        let function = self.function?;
        let name = function.paths(role).next()?;
        let (ty, place) = Siblings::Parameters(function, &self.places).find(name)?;
        matches!(ty, Type::U64 | Type::I64 | Type::Pointer).then_some(place)
    }

    /// The span that holds what the pointer at `pointer` points to.
    pub fn target_of(&self, pointer: Place) -> Option<Place> {
        let index = self.plan.reads[..self.plan.all_reads.into()]
            .iter()
            .position(|read| read.pointer == pointer)?;
        Some(Place { span: index as u16 + 1, offset: 0 })
    }

    fn plan_reads(&mut self, function: &'static Function, abi: Abi) {
        self.place_parameters(function, abi);
        let places = self.places.clone();
        let siblings = Siblings::Parameters(function, &places);
        for at_return in [false, true] {
            for ((_, ty), place) in function.parameters.iter().zip(&places) {
                let is_written = matches!(ty, Type::Out(_) | Type::OutText | Type::OutArray(..));
                if let Some(place) = place.filter(|_| is_written == at_return) {
                    self.follow(ty, place, siblings);
                }
            }
            if !at_return {
                self.plan_symbols(function, siblings);
                self.plan.entry_reads = self.plan.all_reads;
            }
        }
        let has_room = usize::from(self.plan.all_reads) < ARGUMENT_SPAN;
        let list = function.paths(Role::Arguments).find_map(|path| self.place_of(path, siblings));
        if let Some(list) = list.filter(|_| has_room && self.shown) {
            self.plan.arguments = list;
            self.plan.flags |= Plan::ARGUMENTS;
        }
    }

    fn place_of(&self, path: &str, siblings: Siblings) -> Option<Place> {
        let (parameter, rest) = path.split_once('.').unwrap_or((path, ""));
        let (ty, place) = siblings.find(parameter)?;
        self.locate(ty, place, rest)
    }

    fn place_parameters(&mut self, function: &'static Function, abi: Abi) {
        let (registers, return_address) = if abi == Abi::SystemV { (6, 8) } else { (8, 0) };
        let returns_through_pointer =
            matches!(&function.returns, Returns::Value(ty) if ty.size() > 16);
        let mut next_register = usize::from(returns_through_pointer && abi == Abi::SystemV);
        let mut stack_bytes = 0;
        let mut by_reference = Vec::new();
        for (index, (_, ty)) in function.parameters.iter().enumerate() {
            let mut words = ty.size().div_ceil(8);
            if words > 2 && abi == Abi::Aapcs64 {
                words = 1;
                by_reference.push(index);
            }
            self.places.push(if matches!(ty, Type::F32 | Type::F64) {
                None
            } else if words <= 2 && next_register + words <= registers {
                next_register += words;
                Some(Place { span: 0, offset: 8 * (1 + next_register - words) as u16 })
            } else {
                // AAPCS64 never goes back to the registers; System V does.
                if abi == Abi::Aapcs64 {
                    next_register = registers;
                }
                stack_bytes += 8 * words;
                Some(Place { span: 1, offset: (stack_bytes - 8 * words) as u16 })
            });
        }
        self.registers = 8..8 * (1 + next_register);
        if stack_bytes > 0 {
            self.add(Read {
                skip: return_address,
                ..bytes_at(Place { span: 0, offset: 0 }, stack_bytes)
            });
        }
        for index in by_reference {
            let size = function.parameters[index].1.size();
            self.places[index] =
                self.places[index].and_then(|pointer| self.add(bytes_at(pointer, size)));
        }
    }

    /// Plans the reads for whatever the value at `place` points to.
    fn follow(&mut self, ty: &'static Type, place: Place, siblings: Siblings) {
        match ty {
            Type::Text | Type::OutText => drop(self.add(text_at(place))),
            Type::In(inner) | Type::Out(inner) => {
                if let Some(target) = self.add(bytes_at(place, inner.size())) {
                    self.follow(inner, target, siblings);
                }
            }
            Type::InArray(element, count) | Type::OutArray(element, count) => {
                if let Some((_, count)) = siblings.find(count) {
                    self.add(Read { kind: Read::ARRAY, count, ..bytes_at(place, element.size()) });
                }
            }
            Type::Struct(layout) => {
                for (_, offset, field) in layout.fields {
                    self.follow(field, after(place, *offset), Siblings::Fields(layout, place));
                }
            }
            _ => {}
        }
    }

    /// Read with each launch, a symbol cannot go stale when its handle is used again.
    fn plan_symbols(&mut self, function: &'static Function, siblings: Siblings) {
        let Some(field) = self.symbol_field else { return };
        let skip = field.offset();
        for path in function.paths(Role::Function) {
            let handle = self.place_of(path, siblings);
            let pointer = handle
                .and_then(|handle| self.add(Read { skip, ..bytes_at(handle, field.bytes()) }));
            let symbol = pointer.and_then(|pointer| self.add(text_at(pointer)));
            self.symbol_spans.extend(symbol.map(|place| place.span));
        }
    }

    fn locate(&self, ty: &'static Type, place: Place, path: &str) -> Option<Place> {
        let (field, rest) = path.split_once('.').unwrap_or((path, ""));
        match ty {
            _ if path.is_empty() => Some(place),
            Type::In(inner) => self.locate(inner, self.target_of(place)?, path),
            Type::Choice { cases, .. } => {
                cases.iter().find_map(|(_, case)| self.locate(case, place, path))
            }
            Type::Struct(layout) => {
                let (ty, place) = Siblings::Fields(layout, place).find(field)?;
                self.locate(ty, place, rest)
            }
            _ => None,
        }
    }

    /// Gives the place of what the read will copy, unless the plan is full.
    fn add(&mut self, read: Read) -> Option<Place> {
        let index = usize::from(self.plan.all_reads);
        (index < MAX_READS).then(|| {
            self.plan.reads[index] = read;
            self.plan.all_reads += 1;
            Place { span: self.plan.all_reads, offset: 0 }
        })
    }
}

fn bytes_at(pointer: Place, size: usize) -> Read {
    Read { pointer, size: size.min(MAX_READ_BYTES) as u16, kind: Read::BYTES, ..Read::new_zeroed() }
}

fn text_at(pointer: Place) -> Read {
    Read { kind: Read::TEXT, ..bytes_at(pointer, 0) }
}

fn flags(api: Api, function: Option<&Function>, class: Class, shown: bool) -> u16 {
    let meaning = function.map_or(Meaning::Nothing, |function| function.meaning);
    let has = |role| function.is_some_and(|function| function.has(role));
    let is_compiler = api.layer() == Layer::Compiler;
    let may_log = has(Role::OptionValues) || meaning.makes_image();
    let takes_code = function.is_some_and(Function::takes_code);
    let compiles = api.is_from(Vendor::Amd) && meaning == Meaning::CompleteLink
        || is_compiler && has(Role::Options);
    let names_image_file = meaning.takes_image() && has(Role::Path);
    let is_common =
        matches!(class, Class::Launch | Class::Copy | Class::Stream | Class::Sync | Class::Query);
    let keeps_log = api.is_driver() || is_compiler || api.layer() == Layer::Collective;
    let leaves_evidence = keeps_log && class != Class::Query && can_fail(function);
    let flags = [
        (Plan::BULK, is_common || meaning == Meaning::ReportTensor),
        (
            Plan::HOLD_FOR_LONG_TEXT,
            matches!(meaning, Meaning::LookUpKernel | Meaning::LookUpSymbol),
        ),
        (Plan::HOLD_AT_ENTRY, shown && (takes_code || compiles || meaning == Meaning::Initialise)),
        (Plan::CPU_TIME, shown && may_compile(meaning)),
        (
            Plan::HOLD_AT_RETURN,
            shown && (may_log || names_image_file || meaning == Meaning::MeasureOutput),
        ),
        (Plan::HOLD_AT_FAILURE, shown && (may_log || leaves_evidence)),
        (Plan::ONLY_FAILURES, api.layer() == Layer::Runtime && meaning != Meaning::DescribeError),
        (Plan::NOT_FOR_SUCCESS, meaning == Meaning::DescribeError),
    ];
    sum_of(flags)
}

/// A lookup can, when loading is lazy.
fn may_compile(meaning: Meaning) -> bool {
    meaning.takes_image() || meaning == Meaning::LookUpKernel
}

fn sum_of(flags: impl IntoIterator<Item = (u16, bool)>) -> u16 {
    flags.into_iter().filter(|(_, applies)| *applies).map(|(flag, _)| flag).sum()
}

/// Whether a result other than zero is a failure.
fn can_fail(function: Option<&Function>) -> bool {
    function.is_none_or(|it| {
        matches!(it.returns, Returns::Code(_))
            && !matches!(it.meaning, Meaning::Inquire | Meaning::RecallError)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(export: &str, abi: Abi) -> Vec<(u16, u16)> {
        let probed = Probed::new(Vendor::Amd.driver(), export, true, abi);
        probed.places.iter().flatten().map(|place| (place.span, place.offset)).collect()
    }

    #[test]
    fn dim3_takes_two_registers() {
        assert_eq!(
            places("hipLaunchKernel", Abi::SystemV),
            [(0, 8), (0, 16), (0, 32), (0, 48), (1, 0), (1, 8)]
        );
        assert_eq!(
            places("hipLaunchKernel", Abi::Aapcs64),
            [(0, 8), (0, 16), (0, 32), (0, 48), (0, 56), (0, 64)]
        );
    }

    #[test]
    fn a_large_struct_is_on_the_stack_or_behind_a_pointer() {
        assert_eq!(places("hipIpcOpenMemHandle", Abi::SystemV), [(0, 8), (1, 0), (0, 16)]);
        assert_eq!(places("hipIpcOpenMemHandle", Abi::Aapcs64), [(0, 8), (1, 0), (0, 24)]);
    }

    #[test]
    fn every_pointer_that_the_table_follows_fits_its_plan() {
        for api in Api::all() {
            for function in api.functions() {
                let probed = Probed::new(api, function.name, true, Abi::SystemV);
                for ((name, ty), place) in function.parameters.iter().zip(&probed.places) {
                    use Type::*;
                    if matches!(ty, Text | OutText | In(_) | Out(_) | InArray(..) | OutArray(..)) {
                        assert!(
                            probed.target_of(place.unwrap()).is_some(),
                            "{}: {name}",
                            function.name
                        );
                    }
                }
            }
        }
    }
}
