//! Runs a plan's reads, appending what they copy to the thread's record.

use crate::sys::{checked, clear, copy_user, copy_user_text, unknown};
use core::mem::MaybeUninit;
use tracer_common::*;

pub const PAGE_BYTES: u64 = 4096;
/// Leaves room for the reads that follow an array.
const MAX_ARRAY_BYTES: u64 = 1024;

/// Runs `plan.reads[first..end]`.
#[inline(always)]
pub fn run(thread: &mut Thread, plan: &Plan, first: u16, end: u16) {
    for index in 0..MAX_READS {
        if index >= usize::from(end) {
            break;
        }
        if index >= usize::from(first) {
            append(thread, &plan.reads[index], index as u32 + 1);
        }
    }
}

#[inline(always)]
pub fn filled_a_read(thread: &Thread) -> bool {
    usize::from(thread.head.used) >= MAX_TEXT_BYTES
}

#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn append(thread: &mut Thread, read: &Read, span: u32) -> u32 {
    let (Some(thread), Some(read)) = (checked(thread), checked(read)) else { return 0 };
    let pointer = word(thread, read.pointer);
    if pointer == 0 {
        return 0;
    }
    let address = pointer + u64::from(read.skip);
    let size = if read.kind == Read::ARRAY {
        // The low half of a count is right for both 32-bit and 64-bit ones.
        let count = word(thread, read.count) & 0xffff_ffff;
        (count * u64::from(read.size)).min(MAX_ARRAY_BYTES)
    } else {
        u64::from(read.size)
    };
    let start = unknown(usize::from(thread.head.used));
    if start > LAST_READ_START {
        return 0;
    }
    let room = &mut thread.data[start..start + MAX_READ_BYTES];
    let len = if read.kind == Read::TEXT {
        text(&mut room[..MAX_TEXT_BYTES], address)
    } else if few_bytes(room, address, size) {
        size as usize
    } else {
        bytes(room, address, size)
    };
    if let Some(span) = thread.head.spans.get_mut(unknown(span as usize)) {
        *span = Span { start: start as u16, len: len as u16 };
        thread.head.used = (start + len).next_multiple_of(8) as u16;
    }
    0
}

/// The eight bytes at `place`; zero if they were not read.
#[inline(always)]
pub fn word(thread: &Thread, place: Place) -> u64 {
    let Some(span) = thread.head.spans.get(unknown(place.span.into())) else { return 0 };
    let at = unknown(usize::from(span.start) + usize::from(place.offset));
    if place.offset >= span.len || at > DATA_BYTES - 8 {
        return 0;
    }
    // SAFETY: the eight bytes are within `data`. BPF on both architectures loads unaligned words.
    unsafe { thread.data.as_ptr().add(at).cast::<u64>().read() }
}

/// Goes by way of the stack, since a hardened kernel takes long to check a copy to anywhere else.
#[inline(always)]
fn few_bytes(room: &mut [u8], address: u64, size: u64) -> bool {
    let mut words = MaybeUninit::<[u64; 6]>::uninit();
    // SAFETY: they are cleared first, and any bytes are words.
    let bytes = unsafe {
        clear::<6>(words.as_mut_ptr().cast());
        core::slice::from_raw_parts_mut(words.as_mut_ptr().cast(), size_of_val(&words))
    };
    let is_copied =
        bytes.get_mut(..unknown(size as usize)).is_some_and(|into| copy_user(into, address));
    if is_copied {
        // SAFETY: the room is far longer, and starts at a multiple of eight.
        unsafe { room.as_mut_ptr().cast::<[u64; 6]>().write(words.assume_init()) };
    }
    is_copied
}

/// Copies `size` bytes, or those before an unmapped page.
#[inline(always)]
fn bytes(room: &mut [u8], address: u64, size: u64) -> usize {
    for size in [size, size.min(PAGE_BYTES - address % PAGE_BYTES)] {
        if let Some(into) = room.get_mut(..unknown(size as usize))
            && copy_user(into, address)
        {
            return size as usize;
        }
    }
    0
}

#[inline(always)]
fn text(room: &mut [u8], address: u64) -> usize {
    // The string helper cannot fault a page in. Touch one only once it is known to be needed.
    for page in [address, (address | (PAGE_BYTES - 1)) + 1] {
        if let Some(len) = copy_user_text(room, address) {
            return len;
        }
        copy_user(&mut [0], page);
    }
    copy_user_text(room, address).unwrap_or(0)
}
