//! Rules about contexts, and about handles that are not valid where they are used.

use crate::api::codes::*;
use crate::api::{Class, Meaning, Role};
use crate::diagnose::arguments;
use crate::diagnose::case::Case;
use crate::diagnose::draft::Draft;
use crate::diagnose::rule::{Check, Rule, Stage};
use crate::diagnose::setup::process::crashed;
use crate::event::Address;
use crate::model::failure::context::Tombstone;
use crate::model::work::captures::Stream;
use crate::text::{duration, readable};

pub static RULES: &[&Rule] = &[&NO_CONTEXT_RULE, &WRONG_CONTEXT_RULE, &STALE_HANDLE_RULE];

/// The null, the legacy and the per-thread stream are each the current context's.
const LAST_DEFAULT_STREAM: u64 = 2;

/// Which call released a handle, and how long before the failure.
pub fn release_text(case: &Case, released: &Tombstone) -> String {
    let thread = if released.tid == case.call.tid {
        "the same thread".into()
    } else {
        format!("thread {}", released.tid)
    };
    format!(
        "{} on {thread}, {} earlier",
        released.by,
        duration(case.call.ts_ns.saturating_sub(released.ts_ns))
    )
}

pub static NO_CONTEXT_RULE: Rule =
    Rule::error("no-context", &[Check::Failure(Stage::Arguments, no_context)])
        .resting_on(&[Class::Context]);

pub fn no_context(case: &Case) -> Option<Draft> {
    let location = case.failure.setting.location;
    // Of a green context, only the device may be known.
    let has_context =
        location.context.is_some() || location.device.is_some() || case.call.has(Role::Context);
    if !case.has_code(&[INVALID_CONTEXT]) || case.is_hip() || has_context {
        return None;
    }
    let message = format!("thread {} called the driver without a current context", case.call.tid);
    let fix = "a context is current per thread: call cuCtxSetCurrent or cudaSetDevice on this \
               thread first";
    Some(Draft::new(&NO_CONTEXT_RULE, message).fix(fix))
}

pub static WRONG_CONTEXT_RULE: Rule = Rule::error(
    "wrong-context",
    &[
        Check::Failure(Stage::Arguments, wrong_context),
        Check::Failure(Stage::Arguments, wrong_device),
        Check::Failure(Stage::Arguments, foreign_stream),
    ],
)
.resting_on(&[Class::Context, Class::Device, Class::Module]);

/// HIP has no contexts, and ties a module to the device on which it was loaded.
pub fn wrong_device(case: &Case) -> Option<Draft> {
    let is_refused =
        case.has_code(&[INVALID_DEVICE, INVALID_HANDLE]) || case.died() && crashed(case.subject);
    let module = case.module()?;
    let own = module.location.device?;
    let current = case.failure.setting.location.device?;
    if !case.is_hip() || !is_refused || module.is_library || own == current {
        return None;
    }
    let draft = Draft::new(
        &WRONG_CONTEXT_RULE,
        format!("a module was loaded on device {own} and used on device {current}"),
    );
    Some(draft.fix("call hipSetDevice first, or load the module on each device"))
}

pub fn wrong_context(case: &Case) -> Option<Draft> {
    let is_refused = case.has_code(&[INVALID_HANDLE, INVALID_CONTEXT]);
    let module = case.module()?;
    let own = module.location.context?;
    let current = case.failure.setting.location.context?;
    if !is_refused || module.is_library || case.call.meaning().is_load() || own == current {
        return None;
    }
    let kernel = case.call.launch.as_ref().and_then(|launch| launch.kernel.as_deref());
    let what = kernel.map_or("a module".into(), readable);
    let draft = Draft::new(
        &WRONG_CONTEXT_RULE,
        format!("{what} was loaded in one context and used in another"),
    );
    let draft =
        draft.with("loaded in", module.location).with("used in", case.failure.setting.location);
    Some(draft.fix("make its own context current first, or load the module in each context"))
}

/// A stream takes only the kernels and the events of its own context.
fn foreign_stream(case: &Case) -> Option<Draft> {
    let is_refused = case.has_code(&[INVALID_HANDLE, INVALID_CONTEXT, INVALID_VALUE]);
    if !is_refused || case.lost_since(&[Class::Stream], 0) {
        return None;
    }
    let made_in = |handle| Some(case.failure.context.operands.pointee(handle)?.object?.location);
    let current = case.failure.setting.location;
    let stream = Stream::of(case.call)?.0;
    let own = if stream <= LAST_DEFAULT_STREAM { current } else { made_in(stream)? };
    let (message, other) = match case.call.meaning() {
        Meaning::RecordEvent => {
            let event = made_in(case.call.handle(Role::Event)?)?;
            (format!("an event of {event} was recorded on a stream of {own}"), event)
        }
        // A launch that is refused with "invalid value" has a likelier cause in its shape.
        meaning if meaning.is_launch() && !case.has_code(&[INVALID_VALUE]) => {
            (format!("the stream was created in {own}, and {current} is current"), current)
        }
        _ => return None,
    };
    let fix = "create the stream and its events while the device that uses them is current";
    own.is_apart_from(other).then(|| Draft::new(&WRONG_CONTEXT_RULE, message).fix(fix))
}

pub static STALE_HANDLE_RULE: Rule =
    Rule::error("stale-handle", &[Check::Failure(Stage::Arguments, stale_handle)]).resting_on(&[
        Class::Context,
        Class::Module,
        Class::Link,
        Class::Graph,
        Class::Memory,
        Class::Stream,
    ]);

pub fn stale_handle(case: &Case) -> Option<Draft> {
    let is_refused =
        case.has_code(&[INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, CONTEXT_DESTROYED])
            || case.is_hip() && case.has_code(&[NOT_FOUND, INVALID_DEVICE])
            || case.died() && crashed(case.subject);
    let release = case.failure.context.released.as_ref();
    let is_about_context = release.is_none_or(|it| Class::of(&it.by) == Class::Context);
    // A lost change of context matters however long ago it was.
    if is_about_context && case.lost_since(&[Class::Context], 0) {
        return None;
    }
    let released_ns = release.map_or(0, |it| it.ts_ns);
    let is_free = case.call.meaning().is_release();
    let fix = "keep it alive until its last use, or get a new one";
    // The check of a call's memory says more of that.
    if let Some(draft) = arguments::use_after_free(case).filter(|_| is_refused) {
        return Some(draft);
    }
    let Some(released) = release.filter(|_| is_refused && !is_free) else {
        return case.has_code(&[CONTEXT_DESTROYED]).then(|| {
            Draft::new(&STALE_HANDLE_RULE, "the current context has been destroyed")
                .since(released_ns)
                .fix(fix)
        });
    };
    let what = released.symbol.as_deref().map_or(Address(released.handle).to_string(), |symbol| {
        format!("the kernel {}", readable(symbol))
    });
    let draft = Draft::new(
        &STALE_HANDLE_RULE,
        format!("{} used {what} after it had been released", case.call.name),
    );
    Some(draft.since(released_ns).with("released by", release_text(case, released)).fix(fix))
}
