//! Groups a process's failed calls by cause, and makes one finding of each.

use super::case::{Case, Subject, brief};
use super::code::links;
use super::draft::Draft;
use super::rule::{self, Rule};
use super::{Diagnosed, arguments, finish, recovery, setup, work};
use crate::event::{LogSource, Severity};
use crate::text::{counted, listed};
use foldhash::{HashMap, HashSet};
use indexmap::{IndexMap, IndexSet};

/// The draft of the first check that explains the failure, and that no loss casts doubt on.
fn explain(case: &Case) -> Option<Draft> {
    let mut drafts = rule::FAILURE_CHECKS.iter().filter_map(|(_, check)| check(case));
    drafts.find(|draft| !case.lost_since(draft.rule.rests_on, draft.since_ns))
}

pub fn explains_a_failure(subject: Subject, rule: &Rule) -> bool {
    subject.cases().filter_map(|case| explain(&case)).any(|draft| draft.rule.name == rule.name)
}

/// The failures that make one finding.
struct Cause<'a> {
    draft: Draft,
    cases: Vec<Case<'a>>,
    /// The messages that the later failures would have had alone.
    others: IndexSet<String>,
}

/// One finding for each cause of failed calls.
pub fn of_failures(subject: Subject) -> Vec<Diagnosed> {
    // Many libraries built for the wrong GPU, or many paths tried for one file, are one cause.
    let mut causes: IndexMap<(&str, String, Severity), Cause> = IndexMap::new();
    // So are the failures of one family that fared alike.
    let mut of_family: HashMap<(&str, u64, Severity), usize> = HashMap::default();
    for (case, draft) in judged(subject) {
        let family = (draft.rule.name, case.failure.family, draft.severity);
        let message = draft.message.clone();
        let index = *of_family.entry(family).or_insert_with(|| {
            let entry = causes.entry((draft.rule.name, message.clone(), draft.severity));
            let index = entry.index();
            let draft = draft.identity(case.failure.id.to_string());
            entry.or_insert(Cause { draft, cases: Vec::new(), others: IndexSet::new() });
            index
        });
        let cause = &mut causes[index];
        cause.cases.push(case);
        if message != cause.draft.message {
            cause.others.insert(message);
        }
    }
    let diagnose = |Cause { draft, cases, others }| {
        let others = (!others.is_empty()).then(|| listed(others.iter().rev(), 3));
        finish(with_calls(draft.with_any("later", others), &cases), subject, &cases)
    };
    causes.into_values().map(diagnose).collect()
}

/// Each failure that is a cause of its own, with what its rule says.
fn judged(subject: Subject<'_>) -> Vec<(Case<'_>, Draft)> {
    let followers = subject.process.failures.followers().map(|failure| subject.case(failure));
    let mut recovered = HashSet::default();
    let mut judged = Vec::new();
    for case in subject.cases().chain(followers) {
        let is_consequence =
            case.failure.suspected_cause.is_some_and(|id| !recovered.contains(&id));
        if is_consequence || !case.failure.is_mixed && needs_no_finding(&case) {
            continue;
        }
        let Some(mut draft) = explain(&case) else { continue };
        if case.failure.spans_functions {
            draft = Draft::new(
                &setup::process::CALL_FAILED_RULE,
                "yet more calls failed, of several functions",
            );
        }
        if let Some(how) = recovery::made_good(&case) {
            draft = draft.severity(Severity::Note).with("made good by", how);
            draft.fix = None;
            recovered.insert(case.failure.id);
        }
        judged.push((case, draft));
    }
    judged
}

fn needs_no_finding(case: &Case) -> bool {
    links::is_explained_elsewhere(case)
        || work::tensors::is_explained_elsewhere(case)
        || setup::process::is_routine_at_exit(case)
        || setup::runtime::may_be_the_drivers(case)
}

/// Adds what the compilers and the driver said, and how the failure showed itself.
fn with_calls(mut draft: Draft, cases: &[Case]) -> Draft {
    for log in cases[0].logs() {
        let label = match log.source {
            LogSource::JitError => "error log",
            LogSource::Compiler => cases[0].says("log", "hiprtc says"),
            LogSource::JitInfo => "info log",
            LogSource::Driver => "driver log",
            LogSource::Collective => "its last warning",
            LogSource::RecompiledByDriver => "the driver, asked again, says",
            LogSource::RecompiledByPtxas => "ptxas says",
        };
        // The driver ends many lines with the same advice to pass a log buffer.
        let lines = log
            .text
            .lines()
            .map(|line| line.split(", to get more information").next().unwrap_or(line));
        let text = lines.collect::<Vec<_>>().join("\n");
        draft = match draft.rule.name == arguments::BAD_ARGUMENT_RULE.name {
            true => draft.led_by(label, text),
            false if draft.message.ends_with(&text) => draft,
            false => draft.with(label, text),
        };
    }
    draft.stack = cases.iter().find_map(|case| case.call.stack);
    draft.count = cases.iter().map(|case| case.failure.count).sum();
    let repeats = if draft.count > 1 {
        format!(", and {} more like it", draft.count - 1)
    } else {
        String::new()
    };
    let followers = followers(cases, draft.severity);
    if cases.iter().any(|case| case.failure.is_mixed) {
        draft = draft.with("note", "too many failures to tell apart; some may have been made good");
    }
    let followed = match followers.values().sum() {
        0 => String::new(),
        all => format!(
            ", and {} that followed ({})",
            counted(all, "failure"),
            listed(followers.keys(), 3)
        ),
    };
    let call = &cases[0].failure.call;
    draft.citing(call).with("seen as", format!("{}{repeats}{followed}", brief(call)))
}

/// How many calls of each function failed because these did.
fn followers<'a>(cases: &[Case<'a>], severity: Severity) -> IndexMap<&'a str, u64> {
    let mut followers: IndexMap<&str, u64> = IndexMap::new();
    for ((name, _), count) in cases.iter().flat_map(|case| &case.failure.consequences) {
        *followers.entry(name).or_default() += count;
    }
    if severity == Severity::Note {
        // What failed after the recovery has a finding of its own.
        let is_own = |id| cases.iter().any(|case| Some(case.failure.id) == id);
        let later = cases[0].subject.process.failures.followers();
        for failure in later.filter(|it| is_own(it.suspected_cause)) {
            let count = followers.entry(&failure.call.name).or_default();
            *count = count.saturating_sub(failure.count);
        }
        followers.retain(|_, count| *count > 0);
    }
    followers
}
