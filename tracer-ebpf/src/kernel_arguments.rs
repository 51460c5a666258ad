//! Copies the first word of each of a kernel's arguments, so that a fault can be traced to a pointer.

use crate::maps::SETTINGS;
use crate::reads::{self, PAGE_BYTES};
use crate::sys::{checked, copy_present, unknown};
use crate::task::Task;
use tracer_common::*;

const MAX_WORDS: usize = 16;
/// A thread has the arguments of one launch read in this time, and of 10,000 at once.
const INTERVAL_NS: u64 = 200_000;
const BURST_NS: u64 = 10_000 * INTERVAL_NS;

/// `thread` has just read what its plan asks for at entry.
#[inline(always)]
pub fn take(thread: &mut Thread, plan: &Plan, stack_pointer: u64) {
    // The entry of the call before is near enough to now, and costs nothing to learn.
    let now_ns = thread.head.entered_ns;
    if thread.arguments_paid_ns <= now_ns + BURST_NS {
        thread.arguments_paid_ns = thread.arguments_paid_ns.max(now_ns) + INTERVAL_NS;
        let list = reads::word(thread, plan.arguments);
        copy_arguments(thread, list, stack_pointer);
    }
}

/// Nothing says how long `list` is, so its later entries may point anywhere. Only those into the
/// thread's own stack are followed, since reading a device's memory could have effects.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn copy_arguments(thread: &mut Thread, list: u64, stack_pointer: u64) -> u64 {
    let (Some(thread), Some(settings)) = (checked(thread), SETTINGS.get(0)) else { return 0 };
    let top = Task::current().stack_top(settings, stack_pointer);
    let stack_bytes = top.wrapping_sub(stack_pointer).min(MAX_STACK_BYTES);
    let start = unknown(usize::from(thread.head.used));
    if list == 0 || start > LAST_READ_START {
        return 0;
    }
    let words = &mut thread.data[start..start + 8 * MAX_WORDS];
    // Each read is dear, so those of the list's entries that share its page are copied at once.
    let listed = unknown((PAGE_BYTES - list % PAGE_BYTES) as usize).min(8 * MAX_WORDS);
    if !copy_present(&mut words[..listed], list) {
        return 0;
    }
    let mut len = 0;
    let mut word = [0; 8];
    while len < 8 * MAX_WORDS {
        // SAFETY: it is within `words`, which start at a multiple of eight.
        let entry = unsafe { &mut *words.as_mut_ptr().add(len).cast::<u64>() };
        if len + 8 > unknown(listed) {
            // The kernel clears what it cannot read, and no stack is at zero.
            copy_present(&mut word, list + len as u64);
            *entry = u64::from_ne_bytes(word);
        }
        if entry.wrapping_sub(stack_pointer) >= stack_bytes || !copy_present(&mut word, *entry) {
            break;
        }
        *entry = u64::from_ne_bytes(word);
        len += 8;
    }
    thread.head.spans[ARGUMENT_SPAN] = Span { start: start as u16, len: len as u16 };
    thread.head.used = (start + len) as u16;
    0
}
