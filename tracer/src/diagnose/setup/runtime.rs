//! Rules about the errors that the CUDA runtime raises by itself, where no call of the driver
//! failed.

use super::process::DRIVER_MISMATCH_RULE;
use crate::api::codes::*;
use crate::api::{Class, Layer, Meaning, Role};
use crate::diagnose::case::{Case, Subject, brief};
use crate::diagnose::code::lookups::without_device_code;
use crate::diagnose::draft::Draft;
use crate::diagnose::rule::{Check, Rule, Stage};
use crate::event::{Interpreted, Severity, Value};
use crate::model::runtime::{OWN_CODES, Unseen};
use crate::text::{KERNEL_WRAPPER, file_name, grouped, unqualified};
use clap::ValueEnum;

pub static RULES: &[&Rule] = &[&RUNTIME_REFUSAL_RULE, &NO_SUCH_DEVICE_RULE];

pub static RUNTIME_REFUSAL_RULE: Rule = Rule::error(
    "runtime-refusal",
    &[Check::Failure(Stage::Library, refusal), Check::Process(unseen_refusals)],
)
.since(2);

const DEVICE_FIX: &str = "a process numbers the devices that it may see from 0; choose by the rank \
                          on this host (LOCAL_RANK), not in the whole job";
const DRIVER_FIX: &str =
    "upgrade the driver, or build with a toolkit of the driver's major version";

/// What a code says by itself, and the fix.
const CAUSES: [(i32, &str, &str); 14] = [
    (
        INVALID_CONFIGURATION,
        "a launch's grid or block is empty, or beyond the device's limits",
        "launch at least one block and one thread, at most 1,024 threads in a block, and at most \
         65,535 blocks in y and z",
    ),
    (
        INVALID_PITCH,
        "a pitch is less than the width, or beyond the device's limit",
        "give pitches and widths in bytes",
    ),
    (
        INVALID_SYMBOL,
        "the symbol is no __device__ or __constant__ variable that the runtime knows",
        "pass the variable itself: not its name as a string, a field of it, nor a pointer to GPU \
         memory; one in another library needs that library's runtime",
    ),
    (
        INVALID_CHANNEL,
        "the channel descriptor is no format that arrays and textures can have",
        "use 1, 2 or 4 channels of equal size, 8, 16 or 32 bits each; pad 3 channels to 4",
    ),
    (
        INVALID_DIRECTION,
        "the direction of a copy is not one that the function takes",
        "pass cudaMemcpyDefault, and check the order of the arguments",
    ),
    (
        INVALID_FILTER,
        "linear filtering was asked of a texture that is read as integers",
        "use cudaFilterModePoint, or read it with cudaReadModeNormalizedFloat",
    ),
    (
        INVALID_NORMALISATION,
        "the texture's format cannot be read as a normalised float",
        "use cudaReadModeElementType; only integers of 8 or 16 bits can be normalised",
    ),
    (INSUFFICIENT_DRIVER, "the driver is older than this runtime needs", DRIVER_FIX),
    (CALL_REQUIRES_NEWER_DRIVER, "the driver is older than this function needs", DRIVER_FIX),
    (
        MISSING_CONFIGURATION,
        "a kernel was called without a grid and a block",
        "launch it with <<<grid, block>>> or cudaLaunchKernel",
    ),
    (
        INVALID_DEVICE_FUNCTION,
        "the function is no kernel that the runtime knows, or has no code for this GPU",
        "pass the __global__ function itself, link its file with the runtime that launches it, and \
         keep __CUDA_ARCH__ away from its instantiation; --calls default,cudaLaunchKernel may show \
         the launch",
    ),
    (INVALID_DEVICE, "there is no device of that number", DEVICE_FIX),
    (
        NO_BINARY,
        "a kernel has no code for this GPU",
        "build for this GPU's target; `gputrace inspect FILE` lists those that a file has",
    ),
    (
        UNSUPPORTED_PTX,
        "a kernel has only PTX for this GPU, of a toolkit that is newer than the driver",
        "build for this GPU's target, or upgrade the driver",
    ),
];

/// The pitches that a function may have, each with its width.
const PITCHES: [(&str, &str, &str); 6] = [
    ("source pitch", "spitch", "width"),
    ("destination pitch", "dpitch", "width"),
    ("pitch", "pitch", "width"),
    ("source pitch", "p.srcPtr.pitch", "p.extent.width"),
    ("destination pitch", "p.dstPtr.pitch", "p.extent.width"),
    ("pitch", "pitchedDevPtr.pitch", "extent.width"),
];

/// Explains every failed call of the runtime.
fn refusal(case: &Case) -> Option<Draft> {
    if case.call.api.layer() != Layer::Runtime {
        return None;
    }
    let explained = match case.call.status()? {
        INSUFFICIENT_DRIVER | CALL_REQUIRES_NEWER_DRIVER => Some(old_driver(case)),
        INVALID_DEVICE => no_such_device(case),
        INVALID_DEVICE_FUNCTION => hollow_kernel(case),
        INVALID_PITCH => narrow_pitch(case.call),
        INVALID_DIRECTION => wrong_direction(case.call),
        INVALID_SYMBOL => pointer_as_symbol(case),
        INVALID_VALUE => narrow_pitch(case.call)
            .or_else(|| few_rows(case.call))
            .or_else(|| beyond_symbol(case.call)),
        _ => None,
    };
    let name = case.call.outcome();
    let lead = format!("the CUDA runtime refused {} with {name}", case.call.name);
    let draft = explained.unwrap_or_else(|| by_code(lead, case.call.status(), &name));
    Some(draft.with_any("reported only later", late_report(case)))
}

/// Thrust, CUB and PyTorch take whatever error is pending for that of their own launch.
fn late_report(case: &Case) -> Option<String> {
    let report = case.subject.process.runtime.late_report(case.failure.latest_ns)?;
    let line = case.subject.model.stacks.line_of(report.stack);
    Some(format!(
        "{}; an error stays pending until cudaGetLastError, so later code can seem to have failed",
        line.map_or("after further calls".into(), |line| format!("at {line}"))
    ))
}

fn by_code(lead: String, code: Option<i32>, name: &str) -> Draft {
    match CAUSES.iter().find(|(own, ..)| Some(*own) == code) {
        Some((_, cause, fix)) => {
            Draft::new(&RUNTIME_REFUSAL_RULE, format!("{lead}: {cause}")).fix(*fix)
        }
        None => Draft::new(&RUNTIME_REFUSAL_RULE, lead)
            .fix(format!("see what the runtime's documentation gives as causes of {name}")),
    }
}

fn old_driver(case: &Case) -> Draft {
    let subject = case.subject;
    let runtime = subject.process.upper_libraries.get(&case.call.api).map(|it| it.path.as_str());
    let release = runtime.and_then(|path| file_name(path).strip_prefix("libcudart.so."));
    let major = release.and_then(|release| release.split('.').next()?.parse::<u32>().ok());
    let message = match (subject.driver(), major) {
        (Some(driver), Some(major)) if driver.0 < major => {
            format!(
                "the driver is for CUDA {driver}, older than the program's CUDA {major} runtime"
            )
        }
        _ if case.has_code(&[CALL_REQUIRES_NEWER_DRIVER]) => {
            format!("the driver lacks something that {} needs", case.call.name)
        }
        _ => "the driver is older than the program's CUDA runtime needs".into(),
    };
    Draft::new(&DRIVER_MISMATCH_RULE, message)
        .with_any("the runtime is in", runtime)
        .with_any("the library is", subject.libcuda().map(|library| &library.path))
        .with_any("the library has", subject.driver_text())
        .fix(DRIVER_FIX)
}

pub static NO_SUCH_DEVICE_RULE: Rule = Rule::error("no-such-device", &[]).since(2);

fn no_such_device(case: &Case) -> Option<Draft> {
    let visible = case.subject.process.view.device_count;
    let mut devices = case.call.values(Role::Device);
    let is_absent = |device: &&Value| match (device.as_u64(), visible) {
        (Some(number), Some(visible)) => number >= visible,
        (Some(_), None) => case.call.values(Role::Device).count() == 1,
        (None, _) => matches!(device, Value::Negative(_)),
    };
    let device = devices.find(is_absent)?;
    let message = match visible {
        Some(1) => format!("device {device} was asked for, and one is visible"),
        Some(visible) => format!("device {device} was asked for, and {visible} are visible"),
        None => format!("device {device} was asked for, and the runtime refuses that number"),
    };
    let draft = Draft::new(&NO_SUCH_DEVICE_RULE, message)
        .with_any("the environment has", case.subject.setting("CUDA_VISIBLE_DEVICES"));
    Some(draft.fix(if device.as_u64().is_some() {
        DEVICE_FIX
    } else {
        "devices are numbered from 0"
    }))
}

/// nvcc launches a null function in place of a kernel that its device pass did not see.
fn hollow_kernel(case: &Case) -> Option<Draft> {
    if case.call.number(Role::Address)? != 0 {
        return None;
    }
    let stack = case.subject.model.stacks.get(case.call.stack);
    let mut functions = stack.iter().flat_map(|it| &it.frames).flat_map(|frame| &frame.function);
    let kernel = functions.find_map(|function| Some(function.split_once(KERNEL_WRAPPER)?.1));
    let Some(kernel) = kernel else {
        let message = format!("{} was given a null function", case.call.name);
        let fix = "pass a kernel; nvcc passes null for a template with __CUDA_ARCH__ around its \
                   instantiation";
        return Some(Draft::new(&RUNTIME_REFUSAL_RULE, message).fix(fix));
    };
    Some(without_device_code(&unqualified(kernel)))
}

fn number(call: Interpreted, path: &str) -> Option<u64> {
    call.args.get(path)?.as_u64()
}

/// Where an array takes part in a 3D copy, the width is in its elements, and a pointer is unused.
fn has_array(call: Interpreted) -> bool {
    ["p.srcArray", "p.dstArray"].iter().any(|path| number(call, path).is_some_and(|it| it != 0))
}

fn narrow_pitch(call: Interpreted) -> Option<Draft> {
    let (name, pitch, width) = PITCHES.iter().find_map(|(name, pitch, width)| {
        let is_unused =
            has_array(call) && number(call, &pitch.replace(".pitch", ".ptr")) == Some(0);
        let (pitch, width) = number(call, pitch).zip(number(call, width))?;
        (pitch < width && !is_unused).then_some((name, pitch, width))
    })?;
    let message = format!(
        "the {name}, {}, is less than the width, {}, in {}",
        grouped(pitch),
        grouped(width),
        call.name
    );
    let fix = match [2, 4, 8, 16].into_iter().find(|size| pitch.checked_mul(*size) == Some(width)) {
        Some(size) => {
            format!("give the pitch in bytes; it seems to count elements of {size} bytes")
        }
        None => {
            "give the pitch as the bytes from one row to the next, which is at least the width; \
                 check that it is the pitch of this buffer"
                .into()
        }
    };
    Some(Draft::new(&RUNTIME_REFUSAL_RULE, message).fix(fix))
}

/// A slice of a 3D copy has fewer rows than are copied of it.
fn few_rows(call: Interpreted) -> Option<Draft> {
    let height = number(call, "p.extent.height")?;
    let sides = [("source", "p.srcPtr"), ("destination", "p.dstPtr")];
    let (side, rows) = sides.into_iter().find_map(|(side, path)| {
        number(call, &format!("{path}.ptr")).filter(|pointer| *pointer != 0)?;
        Some((side, number(call, &format!("{path}.ysize")).filter(|rows| *rows < height)?))
    })?;
    let message = format!(
        "the {side} has {} rows in a slice, fewer than the height, {}, in {}",
        grouped(rows),
        grouped(height),
        call.name
    );
    let fix =
        "give make_cudaPitchedPtr the pointer, the pitch, the width and the height, in that order";
    Some(Draft::new(&RUNTIME_REFUSAL_RULE, message).fix(fix))
}

fn wrong_direction(call: Interpreted) -> Option<Draft> {
    let (message, fix) = match call.values(Role::Kind).next()? {
        Value::Text(kind) => (
            format!("{} cannot copy in the direction {kind}", call.name),
            "pass cudaMemcpyDefault; a symbol or an array is always on the device",
        ),
        Value::Unknown => return None,
        other => (
            format!("{other} is no direction of a copy, in {}", call.name),
            "pass a cudaMemcpyKind, and check the order of the arguments",
        ),
    };
    Some(Draft::new(&RUNTIME_REFUSAL_RULE, message).fix(fix))
}

fn pointer_as_symbol(case: &Case) -> Option<Draft> {
    case.failure.context.region.as_ref().filter(|_| case.call.has(Role::Code))?;
    let message =
        format!("{} was given a pointer to GPU memory in the place of a symbol", case.call.name);
    let fix = "copy with cudaMemcpy, or pass the __device__ or __constant__ variable itself";
    Some(Draft::new(&RUNTIME_REFUSAL_RULE, message).fix(fix))
}

fn beyond_symbol(call: Interpreted) -> Option<Draft> {
    let bytes = call.bytes().filter(|_| call.has(Role::Code))?;
    let offset = call.number(Role::Value)?;
    let message = format!(
        "{} refused {} bytes at offset {}, which likely reach beyond the variable",
        call.name,
        grouped(bytes),
        grouped(offset)
    );
    let fix = "copy at most the size of the variable; if it is a pointer, that is 8 bytes, and what \
               it points to takes cudaMemcpy";
    Some(Draft::new(&RUNTIME_REFUSAL_RULE, message).fix(fix))
}

/// The classes of the driver's calls that the runtime's probed functions make.
const INNER_CLASSES: [Class; 6] =
    [Class::Device, Class::Context, Class::Module, Class::Memory, Class::Copy, Class::Stream];

/// Whether the error may be that of a call of the driver's that was lost.
pub fn may_be_the_drivers(case: &Case) -> bool {
    case.call.api.layer() == Layer::Runtime
        && !case.has_code(&OWN_CODES)
        && case.subject.lost(&INNER_CLASSES, case.call.ts_ns..=case.call.end_ns())
}

/// How the program made a refusal good, if it did.
pub fn made_good(case: &Case) -> Option<String> {
    let process = case.subject.process;
    let is_first_absent = case.call.number(Role::Device) == process.view.device_count;
    let is_question = case.call.meaning() == Meaning::Inquire && case.has_code(&[INVALID_DEVICE]);
    if is_question && is_first_absent && !case.subject.process.has_failed() {
        return Some("taking that for the end of the devices".into());
    }
    let next = process.runtime.sequel(case.failure.latest_ns)?;
    let is_alike = |role| next.interpret().handle(role) == case.call.handle(role);
    let is_copy = case.call.handle(Role::Source).is_some();
    let is_replacement = if is_copy {
        is_alike(Role::Source) && (case.call.has(Role::Code) || is_alike(Role::Address))
    } else {
        next.name == case.call.name && is_alike(Role::Address)
    };
    is_replacement.then(|| brief(next))
}

/// The errors of functions that have no probes, which show when the program asks for their text.
fn unseen_refusals(subject: Subject) -> Vec<Draft> {
    let draft = |unseen: &Unseen| {
        let mut lead =
            format!("the CUDA runtime gave {} in a call that is not traced", unseen.name);
        if subject.model.samples_returns() {
            lead += ", or in a launch whose result was inferred";
        }
        let severity = if subject.process.has_failed() { Severity::Error } else { Severity::Note };
        by_code(lead, Some(unseen.code), &unseen.name)
            .severity(severity)
            .identity(unseen.name.as_str())
            .count(unseen.count)
            .stack(unseen.call.stack)
            .citing(&unseen.call)
            .with("seen as", brief(&unseen.call))
    };
    let may_have_missed_it = |unseen: &Unseen| {
        subject.process.attached_late()
            || subject.lost(Class::value_variants(), 0..=unseen.call.ts_ns)
    };
    subject.process.runtime.unseen().filter(|it| !may_have_missed_it(it)).map(draft).collect()
}
