//! Keeps the memory of a command that runs for weeks from settling at its highest peak.

use std::time::{Duration, Instant};

const RELEASE_INTERVAL: Duration = Duration::from_secs(60);

/// Releases freed memory now and then.
pub struct Releaser(Instant);

impl Releaser {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn release_if_due(&mut self) {
        if self.0.elapsed() >= RELEASE_INTERVAL {
            release_freed_memory();
            self.0 = Instant::now();
        }
    }
}

/// glibc keeps what is freed, in each thread's arena, until it is told otherwise.
pub fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks what it works on.
    unsafe {
        libc::malloc_trim(0)
    };
}
