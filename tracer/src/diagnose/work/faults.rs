//! The rule for a fault on the GPU: which kernel it was, and what that pointed to.

use super::kernels::{kernel_list, kernel_name, parameters};
use crate::api::Class;
use crate::api::codes::*;
use crate::diagnose::arguments::{freed_text, region_text};
use crate::diagnose::case::Case;
use crate::diagnose::draft::Draft;
use crate::diagnose::rule::{Check, Rule, Stage};
use crate::diagnose::setup::hardware;
use crate::event::{Address, FaultedWork, WorkKind};
use crate::model::failure::faults::Dangling;
use crate::model::ownership::XLA;
use crate::text::listed;
use smol_str::SmolStr;
use std::collections::BTreeSet;

pub static RULES: &[&Rule] = &[&STICKY_ERROR_RULE];

/// The settings under which a launch returns only when its kernel has ended.
const SERIALISING: [&str; 4] = [
    "CUDA_LAUNCH_BLOCKING=1",
    "HIP_LAUNCH_BLOCKING=1",
    "AMD_SERIALIZE_KERNEL=2",
    "AMD_SERIALIZE_KERNEL=3",
];

/// The one kernel that can have faulted.
struct Culprit<'a> {
    symbol: &'a SmolStr,
    /// How that is known, if not by its being the only one that was launched.
    proof: Option<&'static str>,
    /// When it was launched, if that is known, and from where.
    call_ns: Option<u64>,
    stack: Option<u64>,
}

pub static STICKY_ERROR_RULE: Rule =
    Rule::error("sticky-error", &[Check::Failure(Stage::Fault, sticky_error)]);

fn sticky_error(case: &Case) -> Option<Draft> {
    if !case.has_code(&STICKY) {
        return None;
    }
    if let Some(draft) = ended_from_outside(case) {
        return Some(draft);
    }
    let culprit = culprit(case);
    let dangling = dangling(case, culprit.as_ref());
    let subject = culprit.as_ref().map_or("work on the GPU".into(), |culprit| {
        format!("the kernel {}", kernel_name(culprit.symbol))
    });
    let failed = format!("{subject} failed with {}", case.call.outcome());
    let message = match dangling.first() {
        Some(pointer) => format!("{failed}; {}", pointing_text(pointer, culprit.is_some())),
        None if case.has_code(&[ASSERTION]) => format!("{failed}: a device-side assert fired"),
        None => format!("{failed}, which leaves the context unusable"),
    };
    let mut draft = Draft::new(&STICKY_ERROR_RULE, message);
    for pointer in &dangling {
        let (index, address) = (pointer.index + 1, Address(pointer.address));
        let region = region_text(&pointer.freed.region);
        draft = draft
            .with(&format!("argument {index}"), format!("{address}, in {region}"))
            .with("freed by", freed_text(case, &pointer.freed));
    }
    draft = match &culprit {
        Some(culprit) if culprit.proof.is_some() => with_launch(draft, case, culprit),
        _ => with_suspects(draft, case),
    };
    let pointers = culprit.as_ref().map_or(Vec::new(), |culprit| Pointer::given_to(case, culprit));
    let hint = pointer_hint(case, &pointers).filter(|_| dangling.is_empty());
    // A kernel may well take a null pointer, so these are only shown.
    draft =
        draft.with_any("its null pointers", named(pointers.iter().filter(|it| it.address == 0)));
    draft = draft.with_any("its GPU reported", hardware::faults_reported(case.subject));
    let fix = fix(case, culprit.is_some(), dangling.first().copied());
    Some(match hint {
        Some(Hint { label, arguments, advice }) => {
            draft.with(label, arguments).fix(format!("{advice}; otherwise {fix}"))
        }
        None => draft.fix(fix),
    })
}

/// The sticky errors of which no kernel is the cause.
fn ended_from_outside(case: &Case) -> Option<Draft> {
    let (cause, fix) = match case.call.status()? {
        MPS_CLIENT_TERMINATED => (
            "the MPS server terminated this client",
            "see the MPS server's log for why, and start the process again",
        ),
        EXTERNAL_DEVICE => (
            "a device outside the GPU reported an error, to this call or to work queued before it",
            "check that device; if later calls fail alike, start the process again",
        ),
        _ => return None,
    };
    Some(Draft::new(&STICKY_ERROR_RULE, format!("{cause} ({})", case.call.outcome())).fix(fix))
}

fn is_serialised(case: &Case) -> bool {
    let is_set = |setting: &&str| {
        let name = setting.split('=').next().unwrap_or_default();
        case.subject.setting(name).as_deref() == Some(*setting)
    };
    SERIALISING.iter().filter(|it| it.starts_with("CUDA") != case.is_hip()).any(is_set)
}

fn may_have_missed_work(case: &Case) -> bool {
    let clean_ns = case.failure.context.clean_ns.unwrap_or(0);
    case.may_have_missed(&[Class::Launch, Class::Graph], clean_ns)
}

/// What the GPU had started and not ended, if that was read and is of this failure.
fn running<'a>(case: &Case<'a>) -> &'a [FaultedWork] {
    let fault = case.subject.process.faults.first.as_ref();
    let is_whole = !case.lost_since(&[Class::Launch, Class::Copy, Class::Graph], 0);
    let own = fault.filter(|fault| fault.ts_ns == case.call.end_ns() && is_whole);
    own.map_or(&[], |fault| &fault.running)
}

fn culprit<'a>(case: &Case<'a>) -> Option<Culprit<'a>> {
    let call = &case.failure.call;
    // The launch that failed first may have had no return probe.
    let is_first_to_fail = is_serialised(case) && !case.subject.model.samples_returns();
    if let Some(launch) = call.launch.as_ref().filter(|_| is_first_to_fail) {
        return Some(Culprit {
            symbol: launch.kernel.as_ref()?,
            proof: Some("launches wait for their kernels in this process, and its launch failed"),
            call_ns: Some(call.ts_ns),
            stack: call.stack,
        });
    }
    match (running(case), &case.failure.context.unfinished[..]) {
        ([only], _) if only.item.kind == WorkKind::Kernel => Some(Culprit {
            symbol: only.item.kernel.as_ref()?,
            proof: Some("it alone had started on the GPU and not ended"),
            call_ns: only.call_ns,
            stack: only.item.stack,
        }),
        (_, [Some(symbol)]) if !may_have_missed_work(case) => {
            Some(Culprit { symbol, proof: None, call_ns: None, stack: None })
        }
        _ => None,
    }
}

/// The pointers into freed memory, of one launch or graph that can have been the one to fault.
fn dangling<'a>(case: &Case<'a>, culprit: Option<&Culprit>) -> Vec<&'a Dangling> {
    let is_of_culprit = |pointer: &Dangling| {
        culprit.is_none_or(|culprit| {
            *culprit.symbol == pointer.kernel
                && culprit.call_ns.is_none_or(|call_ns| pointer.call_ns == Some(call_ns))
        })
    };
    let is_pointer = |pointer: &Dangling| {
        let parameters = parameters(case, &pointer.kernel).unwrap_or_default();
        parameters.get(pointer.index).is_some_and(|parameter| parameter.may_be_pointer)
    };
    let mut found: Vec<&Dangling> = case.failure.context.dangling.iter().collect();
    found.retain(|it| !case.lost_since(&[Class::Memory, Class::Graph], it.freed.ts_ns));
    found.retain(|it| is_of_culprit(it) && is_pointer(it));
    let first = found.first().map(|first| (&first.kernel, first.call_ns));
    found.retain(|it| Some((&it.kernel, it.call_ns)) == first);
    found
}

fn pointing_text(pointer: &Dangling, is_named: bool) -> String {
    let name = kernel_name(&pointer.kernel);
    let subject = match (pointer.call_ns, is_named) {
        (None, _) => format!("the graph's kernel {name}"),
        (Some(_), true) => "it".into(),
        (Some(_), false) => format!("the kernel {name}"),
    };
    format!("{subject} points into memory that was freed")
}

fn with_launch(draft: Draft, case: &Case, culprit: &Culprit) -> Draft {
    let stacks = &case.subject.model.stacks;
    let line = stacks.line_of(culprit.stack);
    draft.with_any("known because", culprit.proof).with_any("launched from", line)
}

/// An argument of the culprit.
struct Pointer {
    number: usize,
    address: u64,
    /// Of its allocation, from there on.
    bytes_after: Option<u64>,
}

impl Pointer {
    /// In the launch that faulted or, if that is not known, in any that may have.
    fn given_to(case: &Case, culprit: &Culprit) -> Vec<Self> {
        let process = case.subject.process;
        let clean_ns = case.failure.context.clean_ns.unwrap_or(0);
        let period = culprit.call_ns.map_or(clean_ns..=case.call.ts_ns, |ts_ns| ts_ns..=ts_ns);
        let parameters = parameters(case, culprit.symbol).unwrap_or_default();
        let cache_of = |stack| case.subject.model.stacks.get(stack)?.cache;
        let mut pointers = Vec::new();
        for launch in process.faults.launches_of(culprit.symbol, period) {
            for (number, (parameter, word)) in (1..).zip(parameters.iter().zip(&launch.words)) {
                let Some(Address(address)) = *word else { continue };
                let region = process.memory.region(address);
                if parameter.is_pointer || parameter.may_be_pointer && region.is_some() {
                    // XLA has all its tensors in one block, whose size says nothing of theirs.
                    let region = region.filter(|it| cache_of(it.stack) != Some(XLA));
                    let bytes_after = region.map(|it| it.bytes.saturating_sub(address - it.start));
                    pointers.push(Self { number, address, bytes_after });
                }
            }
        }
        pointers
    }
}

fn named<'a>(pointers: impl Iterator<Item = &'a Pointer>) -> Option<String> {
    let numbers: BTreeSet<usize> = pointers.map(|pointer| pointer.number).collect();
    (!numbers.is_empty()).then(|| listed(numbers.iter().map(|it| format!("argument {it}")), 8))
}

/// Arguments that often cause this kind of fault, though they need not have.
struct Hint {
    label: &'static str,
    arguments: String,
    advice: &'static str,
}

fn pointer_hint(case: &Case, pointers: &[Pointer]) -> Option<Hint> {
    match case.call.status()? {
        MISALIGNED_ADDRESS if pointers.iter().all(|it| it.address % 16 == 0) => Some(Hint {
            label: "aligned to 16 bytes",
            arguments: named(pointers.iter())?,
            advice: "if it uses wide elements such as float4, make each row and each offset a \
                     multiple of their size",
        }),
        MISALIGNED_ADDRESS => Some(Hint {
            label: "not aligned to 16 bytes",
            arguments: named(pointers.iter().filter(|it| it.address % 16 != 0))?,
            advice: "if it reads a slice of a tensor as wider elements, copy the slice first",
        }),
        ILLEGAL_ADDRESS => Some(Hint {
            label: "in an allocation that goes on for over 2 GiB",
            arguments: named(pointers.iter().filter(|it| it.bytes_after > Some(1 << 31)))?,
            advice: "if it computes offsets in 32 bits, use 64",
        }),
        _ => None,
    }
}

fn with_suspects(draft: Draft, case: &Case) -> Draft {
    let suspects = &case.failure.context.unfinished;
    let launched = kernel_list(suspects).map_or("none".into(), |list| {
        if suspects.len() > 1 { format!("{list} (latest first)") } else { list }
    });
    let work_text = |work: &FaultedWork| match (work.item.kind, &work.item.kernel) {
        (WorkKind::Kernel, Some(symbol)) => kernel_name(symbol),
        (WorkKind::Graph, _) => "the replay of a graph".into(),
        _ => work.item.function.as_deref().unwrap_or("work that matches no call").into(),
    };
    let running = running(case);
    let started = (!running.is_empty()).then(|| listed(running.iter().map(work_text), 8));
    let unseen = may_have_missed_work(case).then_some("launches that were not seen");
    draft
        .with_any("started and not ended", started)
        .with("launched since the last clean sync", launched)
        .with_any("also possible", unseen)
}

fn fix(case: &Case, is_named: bool, dangling: Option<&Dangling>) -> String {
    let for_line = case.says("under compute-sanitizer", "under rocgdb");
    match dangling {
        Some(Dangling { call_ns: None, .. }) => {
            "a graph keeps the addresses that it was built with: keep its buffers allocated, or \
             build it again"
                .into()
        }
        Some(_) => "keep the buffer allocated until the kernel has ended".into(),
        None if is_named && case.has_code(&[ASSERTION]) => {
            "the program's stderr has the condition that failed; it is often an index or a label \
             out of range"
                .into()
        }
        None if is_named || is_serialised(case) => {
            format!("check its indices and its pointers, or run {for_line} for the line")
        }
        None => format!(
            "the call that reports it is not the cause: run with {} for the kernel, or {for_line} \
             for the line",
            case.says("CUDA_LAUNCH_BLOCKING=1", "AMD_SERIALIZE_KERNEL=3")
        ),
    }
}
