//! The entry and return probes. A call is built up in its thread's state and sent once.

use crate::arch::{ARGUMENTS, Registers};
use crate::hold::{hold_thread, may_hold_failure};
use crate::maps::{self, BLANK, HOLDS, PLANS, SETTINGS, State, THREADS, count_lost};
use crate::nesting::{self, Position, is_probed_again};
use crate::processes::is_traced;
use crate::rings::report;
use crate::sys::{self, CAN_SLEEP, kernel_tid, now_ns};
use crate::task::Task;
use crate::{diagnostics, kernel_arguments, reads, repeats, stacks};
use aya_ebpf::macros::{uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use tracer_common::*;

const NOT_READY: u32 = 600;
/// What NCCL returns for each call on a non-blocking communicator.
const IN_PROGRESS: u32 = 7;
const REGISTER_BYTES: u16 = (1 + ARGUMENTS as u16) * 8;

/// For a session link, which runs one program at both ends of a call. Returning 1 at the entry
/// declines the return probe, which leaves the call's return address alone. aya's `uprobe`
/// attribute would discard that result.
#[unsafe(no_mangle)]
#[cfg_attr(feature = "basic", unsafe(link_section = "uprobe"))]
#[cfg_attr(not(feature = "basic"), unsafe(link_section = "uprobe.s"))]
pub fn call_session(context: *mut core::ffi::c_void) -> u32 {
    let context = ProbeContext::new(context);
    let registers = Registers::of(&context);
    // At a return the thread is already back in the caller.
    if sys::probed_address(&context) != registers.instruction_pointer() {
        leave(&registers);
        return 0;
    }
    if enter::<true>(&registers, sys::cookie(&context)) { 0 } else { 1 }
}

#[cfg_attr(feature = "basic", uprobe)]
#[cfg_attr(not(feature = "basic"), uprobe(sleepable))]
pub fn call_entry(context: ProbeContext) -> u32 {
    enter::<false>(&Registers::of(&context), sys::cookie(&context));
    0
}

#[cfg_attr(feature = "basic", uretprobe)]
#[cfg_attr(not(feature = "basic"), uretprobe(sleepable))]
pub fn call_return(context: RetProbeContext) -> u32 {
    leave(&Registers::of(&context));
    0
}

/// Handles the entry of a call. Returns whether its return is wanted.
#[inline(always)]
fn enter<const CAN_DECLINE: bool>(registers: &Registers, cookie: u64) -> bool {
    let Some(cookie) = maps::own_cookie(cookie, registers.instruction_pointer()) else {
        return false;
    };
    let plan_id = cookie as u32;
    let (Some(settings), Some(plan)) = (SETTINGS.get(0), PLANS.get(plan_id)) else { return false };
    if plan.flags & Plan::NOT_FOR_SUCCESS != 0 && registers.first_argument() as u32 == 0 {
        return false;
    }
    let stack_pointer = registers.stack_pointer();
    let Some(driver) = thread_state(State::DRIVER, plan, stack_pointer) else {
        return false;
    };
    let (state, parent_ns) =
        match nesting::position::<CAN_DECLINE>(driver, registers, plan.layer, cookie) {
            Position::Outermost => (State::of_layer(plan.layer), 0),
            Position::Inside(parent_ns) => (State::of_layer(plan.layer), parent_ns),
            Position::Beside if plan.flags & Plan::ONLY_FAILURES == 0 => (State::BESIDE, 0),
            Position::Beside | Position::LeftOut => {
                // Without its return probe, a launch would not hide the calls that it makes.
                driver.launch_hash = 0;
                return false;
            }
        };
    let will_return = cookie & cookie::ENTRY_ONLY == 0 && state != State::BESIDE;
    let thread = if state == State::DRIVER {
        driver
    } else {
        let Some(other) = thread_state(state, plan, stack_pointer) else { return false };
        // If the call is dropped below, the next entry finds no open call and clears the bit.
        driver.open_layers |= u64::from(will_return) << (plan.layer % 64);
        if will_return {
            other.return_address = registers.return_address();
        }
        other
    };
    if is_probed_again(thread, cookie)
        && stack_pointer <= thread.latest_stack_pointer
        && core::mem::replace(&mut thread.echo_cookie, cookie) != cookie
    {
        // The same call again, or an interposer that passes it on.
        return false;
    }
    if settings.stopped != 0 {
        return false;
    }
    begin(thread, plan, registers, cookie);
    thread.head.parent_ns = parent_ns;
    attend_entry(thread, plan, registers, will_return);
    if plan.flags & Plan::CPU_TIME != 0 {
        thread.head.cpu_ns = Task::current().cpu_time_ns(settings);
    }
    let is_spared = CAN_DECLINE && will_return && repeats::is_spared(thread, plan);
    // Last, so that the duration is the driver's and not ours.
    thread.head.entered_ns = now_ns();
    if will_return && !is_spared {
        thread.stack_pointer = stack_pointer;
        return true;
    }
    thread.latest_stack_pointer = stack_pointer;
    thread.echo_cookie = 0;
    thread.head.ended_ns = thread.head.entered_ns;
    thread.head.ending = if is_spared { CallHead::REPEATED } else { CallHead::UNOBSERVED };
    report(thread, plan, plan.flags & Plan::BULK != 0);
    false
}

/// Starts the call's record with its registers, and what its plan reads at entry.
#[inline(always)]
fn begin(thread: &mut Thread, plan: &Plan, registers: &Registers, cookie: u64) {
    let words = thread.data.as_mut_ptr().cast::<u64>();
    // SAFETY: `data` is aligned like the words before it, and far longer than the registers.
    unsafe {
        words.write(registers.stack_pointer());
        words.add(1).cast::<[u64; ARGUMENTS]>().write(registers.arguments());
    }
    thread.cookie = cookie;
    let head = &mut thread.head;
    head.serial += 1;
    head.stack = 0;
    head.result = 0;
    head.plan = cookie as u32;
    head.ending = CallHead::OPEN;
    head.used = REGISTER_BYTES;
    // SAFETY: the spans start at a multiple of eight, and are two to a word.
    unsafe {
        sys::clear::<{ size_of::<[Span; MAX_READS + 1]>() / 8 }>(head.spans.as_mut_ptr().cast())
    };
    head.spans[0].len = REGISTER_BYTES;
    reads::run(thread, plan, 0, plan.entry_reads);
}

/// Takes the stack and holds the thread, if the plan asks for that at entry.
#[inline(always)]
fn attend_entry(thread: &mut Thread, plan: &Plan, registers: &Registers, will_return: bool) {
    if plan.flags & Plan::ARGUMENTS != 0 && will_return {
        kernel_arguments::take(thread, plan, registers.stack_pointer());
    }
    if plan.flags & Plan::STACK_AT_ENTRY != 0 {
        stacks::take_at_entry(thread, plan, registers);
    }
    let long_text = plan.flags & Plan::HOLD_FOR_LONG_TEXT != 0 && reads::filled_a_read(thread);
    if plan.flags & Plan::HOLD_AT_ENTRY != 0 || long_text {
        hold_call(thread, registers.stack_pointer(), will_return);
    }
}

/// Handles the return of a call, and sends its record.
#[inline(always)]
fn leave(registers: &Registers) {
    let Some(mut thread) = maps::thread(State::DRIVER.key(kernel_tid())) else { return };
    let entered_at = registers.stack_pointer() - Registers::RETURN_POPS;
    if thread.stack_pointer != entered_at {
        // Otherwise the call was left out, or began before the probes were placed.
        let Some(above) = nesting::returning_above(thread, entered_at) else { return };
        thread = above;
    }
    let Some(plan) = PLANS.get(thread.head.plan) else { return };
    close(thread, plan);
    thread.head.ended_ns = now_ns();
    let code = registers.result() as u32;
    repeats::note_return(thread, plan, !matches!(code, 0 | NOT_READY));
    // A slow call may have been announced as open, so its end must not be left out.
    let is_quick = thread.head.ended_ns - thread.head.entered_ns < OPEN_AFTER_NS;
    if plan.flags & Plan::ONLY_FAILURES != 0 {
        let code_before = core::mem::replace(&mut thread.latest_code, code);
        let is_routine = match plan.layer {
            RUNTIME_LAYER => code == 0 && code_before == 0,
            _ => matches!(code, 0 | NOT_READY) && is_quick,
        };
        if is_routine {
            return;
        }
    }
    if plan.flags & Plan::CPU_TIME != 0
        && let Some(settings) = SETTINGS.get(0)
    {
        thread.head.cpu_ns = Task::current().cpu_time_ns(settings) - thread.head.cpu_ns;
    }
    thread.head.ending = CallHead::RETURNED;
    thread.head.result = registers.result();
    reads::run(thread, plan, plan.entry_reads, plan.all_reads);

    let is_in_progress = plan.layer == COLLECTIVE_LAYER && code == IN_PROGRESS;
    let failed = code != 0 && !is_in_progress;
    if failed
        && code != NOT_READY
        && plan.flags & Plan::STACK_AT_FAILURE != 0
        && (thread.head.stack == 0 || thread.head.stack & FINGERPRINT_BIT != 0)
    {
        stacks::take(thread, registers, budget::FAILURE, true);
    }
    if plan.flags & Plan::HOLD_AT_RETURN != 0
        || failed && plan.flags & Plan::HOLD_AT_FAILURE != 0 && may_hold_failure(&thread.head)
    {
        hold_call(thread, entered_at, false);
    }
    report(thread, plan, plan.flags & Plan::BULK != 0 && !failed && is_quick);
}

/// One of the current thread's states. It is set up at its first use, if the process is traced.
#[inline(always)]
fn thread_state(state: State, plan: &Plan, stack_pointer: u64) -> Option<&'static mut Thread> {
    let key = state.key(kernel_tid());
    if let Some(thread) = maps::thread(key) {
        return Some(thread);
    }
    add_state(state.0.into(), plan.loss_counter.into(), stack_pointer);
    maps::thread(key)
}

#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn add_state(state: u32, loss_counter: u32, stack_pointer: u64) -> u32 {
    let (Some(settings), Some(blank)) = (SETTINGS.get(0), BLANK.get(0)) else { return 0 };
    let state = State(state as u16);
    let task = Task::current();
    let pid = task.pid(settings);
    if settings.stopped != 0 || state == State::DRIVER && !is_traced(settings, pid, stack_pointer) {
        return 0;
    }
    let key = state.key(kernel_tid());
    if THREADS.insert(key, blank, 0).is_err() {
        count_lost(loss_counter as usize);
        diagnostics::no_room_for_thread(pid);
    }
    let Some(thread) = maps::thread(key) else { return 0 };
    thread.key = key;
    thread.head.pid = pid;
    thread.head.tid = task.tid(settings);
    thread.head.serial = state.first_serial();
    0
}

/// Reports the thread's open call as one that will not return.
#[inline(always)]
pub fn abandon(thread: &mut Thread, ending: u16) {
    if let Some(plan) = PLANS.get(thread.head.plan) {
        close(thread, plan);
        thread.head.ended_ns = now_ns();
        thread.head.ending = ending;
        report(thread, plan, false);
    }
}

#[inline(always)]
fn close(thread: &mut Thread, plan: &Plan) {
    thread.stack_pointer = 0;
    if !CAN_SLEEP && plan.flags & (Plan::HOLD_AT_ENTRY | Plan::HOLD_FOR_LONG_TEXT) != 0 {
        let _ = HOLDS.remove(thread.notice);
    }
}

/// Where a probe cannot wait, a call that `stays_open` counts as held until it returns.
#[inline(always)]
fn hold_call(thread: &mut Thread, stack_pointer: u64, stays_open: bool) {
    let CallHead { pid, tid, .. } = thread.head;
    thread.notice = Notice { ts_ns: now_ns(), pid, tid, kind: Notice::CALL, detail: 0 };
    if !CAN_SLEEP && stays_open {
        let _ = HOLDS.insert(thread.notice, 0, 0);
    }
    hold_thread(thread.key, stack_pointer);
}
