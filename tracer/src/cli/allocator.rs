//! Keeps the memory of a command that runs for weeks from settling at its highest peak.

/// glibc keeps what is freed, in each thread's arena, until it is told otherwise.
pub fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks what it works on.
    unsafe {
        libc::malloc_trim(0)
    };
}
