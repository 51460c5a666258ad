//! The details of a link, an input or a module.

use super::{Mark, Node, What};
use crate::api::Meaning;
use crate::model::Process;
use crate::model::failure::Failure;
use crate::text::{duration, listed, readable};
use crate::tui::panels::{findings, images, kernels};
use crate::tui::state::snapshot::{Scope, Snapshot};
use crate::tui::widgets::sheet::Sheet;
use crate::tui::widgets::text::{clock, strong, tinted};
use crate::tui::widgets::theme;

const LISTED_KERNELS: usize = 20;

/// `None` if the model has forgotten it.
pub fn of(node: &Node, snapshot: &Snapshot, scope: &Scope) -> Option<Sheet> {
    let process = *scope.processes.iter().rfind(|process| process.pid == node.pid)?;
    let mut sheet = Sheet::new(strong(node.title()));
    sheet.add_all("process", snapshot.has_many.then_some(node.pid));
    match &node.mark {
        Mark::Failed(outcome) => sheet.tinted("failed", outcome, theme::BAD),
        Mark::Neither(word) => sheet.add("state", word),
        Mark::Sound => {}
    }
    let failure = match &node.what {
        What::Kernel { name, .. } => return Some(kernels::details(name, snapshot, scope)),
        What::Module(id) => add_module(&mut sheet, *id, process, scope)?,
        What::Link { id, .. } | What::Maker { id, .. } => {
            add_link(&mut sheet, *id, process, scope)?
        }
        What::Input { link, index, .. } => add_input(&mut sheet, *link, *index, process, scope)?,
    };
    if let Some(finding) = failure.and_then(|failure| findings::explaining(failure, snapshot)) {
        sheet.gap();
        sheet.tinted("cause", &finding.message, theme::of_severity(finding.severity).1);
        sheet.pieces("fix", finding.fix.iter().map(|fix| tinted(fix, theme::GOOD)));
    }
    let loaded = if let What::Module(id) = node.what { process.modules.all.get(id) } else { None };
    let stack = loaded.and_then(|module| module.stack).or(failure.and_then(|it| it.call.stack));
    if let Some(stack) = scope.model.stacks.get(stack) {
        sheet.gap();
        sheet.stack("stack", &stack.frames);
    }
    Some(sheet)
}

fn add_module<'a>(
    sheet: &mut Sheet,
    id: u64,
    process: &'a Process,
    scope: &Scope,
) -> Option<Option<&'a Failure>> {
    let module = process.modules.all.get(id)?;
    let image = module.image.and_then(|id| scope.model.images.get(id));
    let took = module.load_ns.map(|ns| format!(", in {}", duration(ns))).unwrap_or_default();
    sheet.add("load", format!("{} at {}{took}", module.call, clock(module.ts_ns)));
    sheet.add_all("output of", module.link.map(|link| format!("link {link}")));
    images::add(sheet, image);
    sheet.add_all("sha256", image.and_then(|image| image.sha256.as_ref()));
    let kernels = module.kernels.keys().take(LISTED_KERNELS).map(|symbol| readable(symbol));
    let more = module.kernels.len().checked_sub(LISTED_KERNELS).filter(|more| *more > 0);
    sheet.add_all("looked up", kernels.chain(more.map(|more| format!("and {more} more"))));
    // Repeats of a failure are kept under the first module that had it.
    let identity = |id: Option<u64>| scope.model.images.get(id?)?.identity();
    let failure = process.failures.iter().find(|failure| {
        let is_same_code = || {
            identity(module.image).is_some_and(|own| identity(failure.setting.image) == Some(own))
        };
        module.code != Some(0)
            && failure.call.code == module.code
            && (failure.setting.module == Some(id) || is_same_code())
    });
    let logs = failure.iter().flat_map(|failure| &failure.setting.logs);
    images::add_logs(sheet, module.logs.iter().chain(logs), image, scope);
    Some(failure)
}

fn add_link<'a>(
    sheet: &mut Sheet,
    id: u64,
    process: &'a Process,
    scope: &Scope,
) -> Option<Option<&'a Failure>> {
    let link = process.links.all.get(id)?;
    let inputs = link.inputs.iter().map(|input| {
        let text = format!("{}: {}", input.name.as_deref().unwrap_or("(no name)"), input.outcome);
        tinted(
            text,
            if input.code.is_some_and(|code| code != 0) { theme::BAD } else { theme::TEXT },
        )
    });
    sheet.pieces("inputs", inputs);
    sheet.add_all("options", (!link.options.is_empty()).then(|| link.options.join(" ")));
    sheet.add_all(
        "note",
        (!link.seen_created).then_some("it may have inputs from before the attach"),
    );
    images::add(sheet, link.output.and_then(|id| scope.model.images.get(id)));
    if let Some(log) = &link.log {
        sheet.gap();
        sheet.add("log", log);
    }
    Some(process.failures.iter().find(|failure| failure.setting.link == Some(id)))
}

fn add_input<'a>(
    sheet: &mut Sheet,
    link: u64,
    index: usize,
    process: &'a Process,
    scope: &Scope,
) -> Option<Option<&'a Failure>> {
    let input = process.links.all.get(link)?.inputs.get(index)?;
    let image = input.image.and_then(|id| scope.model.images.get(id));
    sheet.add("of", format!("link {link}"));
    sheet.add_all("given as", &input.declared);
    sheet.add_all("output of", input.link.map(|link| format!("link {link}")));
    images::add(sheet, image);
    if let Some(symbols) = image.and_then(|image| image.description.as_ref()?.symbols().next()) {
        for (label, names) in [("defines", &symbols.defined), ("needs", &symbols.undefined)] {
            sheet.add_all(label, (!names.is_empty()).then(|| listed(names, LISTED_KERNELS)));
        }
    }
    let failure = process.failures.iter().find(|Failure { call, setting, .. }| {
        let is_step =
            setting.link == Some(link) && call.interpret().meaning() != Meaning::CompleteLink;
        is_step && call.image == input.image && call.code == input.code
    });
    images::add_logs(sheet, failure.iter().flat_map(|failure| &failure.setting.logs), image, scope);
    Some(failure)
}
