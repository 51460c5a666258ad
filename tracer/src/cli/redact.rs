//! `gputrace redact`.

use super::report::replay;
use crate::event::Writer;
use crate::output::redaction::Redactor;
use anyhow::{Context, Result, ensure};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub fn run(recording: &Path, output: &Path) -> Result<()> {
    let is_same = recording
        .canonicalize()
        .ok()
        .is_some_and(|input| Some(input) == output.canonicalize().ok());
    ensure!(!is_same, "{} is the recording itself; choose another path for -o", output.display());
    let mut redactor = Redactor::default();
    if recording != Path::new("-") {
        // A first pass learns the names, so that a log which comes before them is redacted too.
        replay(recording, |event| {
            redactor.redact(event);
            Ok(())
        })?;
    }
    // The output appears only once it is whole.
    let cannot_write = || format!("cannot write {}", output.display());
    let folder =
        output.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let draft = tempfile::Builder::new()
        .permissions(PermissionsExt::from_mode(0o666))
        .tempfile_in(folder)
        .with_context(cannot_write)?;
    let mut writer = Writer::for_path(output, draft.reopen()?)?;
    replay(recording, |event| {
        redactor
            .redact(event)
            .map_or(Ok(()), |event| writer.write(&event).with_context(cannot_write))
    })?;
    writer.finish().with_context(cannot_write)?;
    ensure!(!output.exists() || output.is_file(), "{} is not a regular file", output.display());
    draft.persist(output).with_context(cannot_write)?;
    Ok(())
}
