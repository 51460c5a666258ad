//! Rules from the model to findings. The cause picks the rule, whatever the code, and the most
//! specific rule wins. One cause gives one finding.

mod arguments;
mod case;
mod causes;
mod code;
mod draft;
mod ranks;
mod recovery;
mod rule;
mod setup;
mod uncompiled;
pub mod verdict;
mod work;

pub use ranks::failures::{FULL_SHM, tells_of_full_shm};
pub use ranks::findings_among;
pub use rule::{RULE_SET, Rule, rules};
pub use uncompiled::{Uncompiled, uncompiled};

use crate::event::{Finding, Severity};
use crate::model::{Model, Process};
use case::{Case, Subject};
use code::waste;
use draft::Draft;
use foldhash::HashMap;
use std::time::Duration;

/// A finding, with what its readers need to follow it from one diagnosis to the next.
pub struct Diagnosed {
    pub identity: Identity,
    pub finding: Finding,
    /// The ids of the failures that it explains.
    pub failures: Vec<u64>,
    pub doubt: Doubt,
    /// The first [`RULE_SET`] to report it.
    pub since: u32,
}

/// Why a finding about a running process may yet go away, or become a note.
#[derive(Clone, Copy)]
pub enum Doubt {
    None,
    /// What it describes may be over within this time.
    MayPass {
        patience: Duration,
    },
    /// The program may still make good the call that failed at `failed_ns`.
    MayRecover {
        failed_ns: u64,
        patience: Duration,
        is_about_code: bool,
    },
    /// The thread that failed is inside a call that may make the failure good.
    Recovering,
}

/// The findings of every process, errors first.
pub fn findings(model: &Model) -> Vec<Finding> {
    let own = model.processes().flat_map(|process| own_findings_of(model, process));
    let ranks = ranks::in_model(model);
    let shared = findings_among(&ranks).into_iter().map(|(_, diagnosed)| diagnosed);
    let mut findings: Vec<Finding> = own.chain(shared).map(|it| it.finding).collect();
    findings.sort_by_key(|finding| finding.severity);
    findings
}

/// Tells a finding from the others of its process. It stays the same while the message changes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Identity(&'static str, Severity, String);

/// The findings of one process, errors first.
pub fn findings_of(model: &Model, process: &Process) -> Vec<Diagnosed> {
    let mut findings = own_findings_of(model, process);
    findings.extend(ranks::findings_of(model, process));
    findings.sort_by_key(|diagnosed| diagnosed.finding.severity);
    findings
}

/// The same without those that compare it with other ranks.
pub fn own_findings_of(model: &Model, process: &Process) -> Vec<Diagnosed> {
    let subject = Subject { model, process };
    let mut findings = causes::of_failures(subject);
    for draft in rule::process_checks().flat_map(|check| check(subject)) {
        if !subject.lost(draft.rule.rests_on, draft.since_ns..=u64::MAX) {
            findings.push(finish(draft, subject, &[]));
        }
    }
    findings.sort_by_key(|diagnosed| diagnosed.finding.severity);
    findings
}

fn finish(draft: Draft, subject: Subject, cases: &[Case]) -> Diagnosed {
    let patience = draft.patience;
    // The first traced nothing but the drivers.
    let is_above_driver = cases.iter().any(|case| !case.call.api.is_driver());
    Diagnosed {
        since: if is_above_driver { draft.rule.since.max(2) } else { draft.rule.since },
        doubt: cases
            .first()
            .map_or(Doubt::MayPass { patience }, |case| recovery::doubt(case, patience)),
        identity: Identity(draft.rule.name, draft.severity, draft.identity.clone()),
        finding: draft.finish(subject),
        failures: cases.iter().map(|case| case.failure.id).collect(),
    }
}

/// The time spent loading and linking each image that the driver must compile, by its id.
pub fn jit_ns(model: &Model) -> HashMap<u64, u64> {
    let mut by_image = HashMap::default();
    for process in model.processes() {
        for (image, ns) in waste::compiled(Subject { model, process }) {
            let total: &mut u64 = by_image.entry(image.id).or_default();
            *total = total.saturating_add(ns);
        }
    }
    by_image
}
