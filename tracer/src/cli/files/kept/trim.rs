//! Makes a shorter copy of a recording, on a thread of its own, while the recording grows.

use super::draft::Draft;
use super::slice::Slice;
use crate::cli::allocator::release_freed_memory;
use crate::event::{Reader, Writer};
use crate::helper::outcome;
use crate::output::head::Head;
use anyhow::{Result, ensure};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

/// Dropping it gives the work up.
pub struct Trim {
    /// Where, in the longer file, the copied events begin and end.
    pub cut: u64,
    pub copied_to: u64,
    is_abandoned: Arc<AtomicBool>,
    thread: Option<JoinHandle<io::Result<Trimmed>>>,
}

pub struct Trimmed {
    pub draft: Draft,
    pub head_bytes: u64,
}

impl Trim {
    /// `kept` is what stays as it is. All before it becomes `head`.
    pub fn start(path: PathBuf, kept: Slice, head: Head) -> io::Result<Self> {
        let cut = kept.range.start;
        let copied_to = kept.range.end;
        let is_abandoned = Arc::new(AtomicBool::new(false));
        let to_watch = is_abandoned.clone();
        let work = move || {
            let trimmed = copy(&path, kept, head, &to_watch);
            // A trim builds a whole model.
            release_freed_memory();
            trimmed.map_err(|error| io::Error::other(format!("{error:#}")))
        };
        let thread = std::thread::Builder::new().name("trim".into()).spawn(work)?;
        Ok(Self { cut, copied_to, is_abandoned, thread: Some(thread) })
    }

    pub fn is_done(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    pub fn wait(&mut self) -> io::Result<Trimmed> {
        outcome(self.thread.take())
    }
}

impl Drop for Trim {
    fn drop(&mut self) {
        self.is_abandoned.store(true, Ordering::Relaxed);
        // Its draft must be gone before gputrace exits.
        let _ = self.wait();
    }
}

fn copy(path: &Path, kept: Slice, mut head: Head, is_abandoned: &AtomicBool) -> Result<Trimmed> {
    let mut dropped = Reader::new(Slice { file: kept.file.clone(), range: 0..kept.range.start })?;
    while let Some(event) = dropped.lend()? {
        ensure!(!is_abandoned.load(Ordering::Relaxed), "the recording has ended");
        head.add(event);
    }
    drop(dropped);

    let draft = Draft::of(path)?;
    let mut writer = Writer::for_path(path, draft.file.clone())?;
    head.into_events()?.iter().try_for_each(|event| writer.write(event))?;
    writer.finish()?;
    let head_bytes = draft.file.metadata()?.len();
    kept.append_to(&draft.file)?;
    // Otherwise a crash of the host could leave the new name without its contents.
    draft.file.sync_data()?;
    Ok(Trimmed { draft, head_bytes })
}
