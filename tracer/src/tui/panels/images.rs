//! What details say of an image, and of the logs about it.

use crate::event::{Image, Log, LogSource};
use crate::text::{bytes, file_name, listed};
use crate::tui::state::snapshot::Scope;
use crate::tui::widgets::sheet::Sheet;
use crate::tui::widgets::theme;

/// "libops.so: fatbin, 2.1 MiB, sm_80 sm_90"
pub fn summary(image: &Image) -> String {
    let file = image.origin.as_ref().map(|origin| format!("{}: ", file_name(&origin.path)));
    file.unwrap_or_default() + &contents(image)
}

fn contents(image: &Image) -> String {
    let targets = Some(image.targets.join(" ")).filter(|targets| !targets.is_empty());
    let kind = image.kind.map_or("not read".into(), |kind| kind.to_string());
    listed([Some(kind), image.bytes.map(bytes), targets].into_iter().flatten(), 3)
}

pub fn add(sheet: &mut Sheet, image: Option<&Image>) {
    let Some(image) = image else { return };
    sheet.add("image", contents(image));
    let place = image.origin.iter().map(|origin| match origin.offset {
        0 => origin.path.clone(),
        offset => format!("{}, at byte {offset}", origin.path),
    });
    sheet.add_all("file", place);
    let problem = image.description.as_ref().and_then(|it| Some(&it.problem.as_ref()?.detail));
    for problem in image.open_error.iter().chain(problem) {
        sheet.tinted("problem", problem, theme::BAD);
    }
}

/// Adds each log once, with the lines of PTX that it names.
pub fn add_logs<'a>(
    sheet: &mut Sheet,
    logs: impl Iterator<Item = &'a Log>,
    image: Option<&Image>,
    scope: &'a Scope,
) {
    let afterwards = image.and_then(|image| scope.model.images.log(image.id));
    let mut seen = foldhash::HashSet::default();
    for log in logs.chain(afterwards).filter(|log| seen.insert(&log.text)) {
        let label = match log.source {
            LogSource::JitError => "JIT log",
            LogSource::JitInfo => "JIT info",
            LogSource::Compiler => "hiprtc",
            LogSource::Driver => "driver log",
            LogSource::Collective => "last warning",
            LogSource::RecompiledByDriver | LogSource::RecompiledByPtxas => "recompiled",
        };
        sheet.gap();
        sheet.add(label, &log.text);
        if let Some(image) = image {
            sheet.source(&scope.observed.watcher.sources.excerpt(image, &log.text));
        }
    }
}
