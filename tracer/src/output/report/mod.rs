//! The report: the model as `report --json` prints it. The summary is drawn from this too.

mod code;
mod collectives;
mod counters;
mod gpu;
mod memory;
mod notices;
mod omissions;
mod sites;
mod snapshot;
mod work;

pub use code::{Image, Link, LinkInput, Module};
pub use collectives::{Communicator, CommunicatorRank};
pub use counters::GpuCounters;
pub use gpu::{BusyPeriod, Gpu, HostActivity};
pub use memory::{Device, LiveSize, Memory, Tensors, TimelinePoint, Trend};
pub use notices::notices;
pub use omissions::{Hidden, Omission, Omitted, omissions};
pub use sites::{CallSite, MemoryLine, MemorySite, Operator};
pub use snapshot::{Activity, GpuState, LogLine, Snapshot, State, Thread};
pub use work::{Copies, Graph, Kernel, Syncs};

use crate::api::{Api, Layer};
use crate::diagnose::{Diagnosed, own_findings_of};
use crate::event::{Call, CaptureOptions, FORMAT, Finding, ImagePolicy, Severity};
use crate::model::collectives::rank::Rank;
use crate::model::range::Range;
use crate::model::roster::FoldedProcesses;
use crate::model::totals::CallsByName;
use crate::model::work::counters::Utilisation;
use crate::model::{self, Model};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use std::collections::BTreeMap;

/// What `gputrace report --json` prints. Times are host-side, except `gpu_ns` and those in `gpu`.
#[derive(Serialize, JsonSchema)]
pub struct Report {
    pub format: u32,
    /// Rises with each release that adds rules. An earlier report without it has 1.
    pub rule_set: u32,
    /// Whether the recording ends with `end`, and holds what that counts.
    pub complete: bool,
    /// Why it is not complete. Left out if it is.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub gaps: Vec<String>,
    /// The distinct ways in which the recordings were made.
    pub options: Vec<CaptureOptions>,
    /// What is counted, if not everything. Live memory is then that at its end, and peaks are those
    /// within it; both include what was allocated earlier. Failures are findings wherever they are.
    pub range: Option<Range>,
    pub duration_ns: u64,
    pub lost: u64,
    pub lost_by_class: BTreeMap<String, u64>,
    /// A process or a library had its probes late, so calls may be missing that `lost` cannot
    /// count.
    pub calls_missed: bool,
    /// What limits this report.
    pub notices: Vec<String>,
    /// What limits on size have left out.
    pub omitted: Vec<Omission>,
    /// The exited processes that are not in `processes`, for want of room.
    pub folded_processes: FoldedProcesses,
    /// Those that made calls, then those that only mapped a GPU library or that the user named.
    pub processes: Vec<Process>,
    /// Those of NCCL and RCCL that were used, the busiest first. Left out if there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub communicators: Vec<Communicator>,
    /// Errors first.
    pub findings: Vec<Finding>,
    /// Images whose bytes are in the recording.
    pub saved_images: u64,
    pub saved_bytes: u64,
    /// Images that should be, but did not fit or could not be read.
    pub unsaved_images: u64,
}

#[derive(Serialize, JsonSchema)]
pub struct Process {
    pub pid: u32,
    /// The user named it, or gputrace started it.
    pub root: bool,
    pub command: Option<Vec<String>>,
    pub rank: Option<u32>,
    pub container: Option<String>,
    /// The exit code, or 128 plus the signal; null if it was still running.
    pub exit_status: Option<i32>,
    pub signal: Option<i32>,
    /// It could make calls before it was traced, so what it loaded or allocated then is unknown.
    pub attached_late: bool,
    /// With a range, where the process ended up in relation to it.
    pub range: Option<Stage>,
    /// Those of `findings` that are this process's; PIDs can repeat across recordings.
    pub rules: Vec<Rule>,
    pub libraries: Vec<Library>,
    /// The errors that the driver's own log held at a late attach.
    pub earlier_driver_log: Option<String>,
    /// Null if its threads were not looked at: that takes an attach or a stall, and stacks.
    pub snapshot: Option<Snapshot>,
    pub calls: Vec<CallTotals>,
    /// Its calls of NCCL and RCCL, which `calls` leaves out. Left out if there are none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub collective_calls: Vec<CallTotals>,
    #[serde(skip)]
    pub ranks: Vec<Rank>,
    /// Calls whose return was neither seen nor inferred: at most 64, and those still open.
    pub unreturned: Vec<Call>,
    /// Of those no longer loaded, the last 10,000.
    pub modules: Vec<Module>,
    /// All of them, failed ones included. Null under `--entry-only`.
    pub module_loads: Option<u64>,
    pub links: Vec<Link>,
    /// Null if it is not known.
    pub gpu: Option<Gpu>,
    /// By the vendor's counters, which are coarser than `gpu` but need no private layout.
    pub utilisation: Option<Utilisation>,
    /// For each GPU that the process is known to use.
    pub counters: Vec<GpuCounters>,
    pub kernels: Vec<Kernel>,
    pub graphs: Vec<Graph>,
    pub copies: Vec<Copies>,
    pub syncs: Vec<Syncs>,
    /// Over all devices. Null if allocations or frees were left out or lost, or under
    /// `--entry-only`.
    pub memory: Option<Memory>,
    /// Null without `--tensors`, or if no tensor on a GPU was seen, or some were lost.
    pub tensors: Option<Tensors>,
    pub devices: Vec<Device>,
    /// The 32 sizes that hold the most.
    pub live_sizes: Vec<LiveSize>,
    /// Live allocations whose size is not among those. Null if `memory` is.
    pub other_live_allocations: Option<u64>,
    /// By stack: the 100 that hold the most, and the rest.
    pub memory_sites: Vec<MemorySite>,
    /// How many stacks make up that rest.
    pub other_memory_sites: u64,
    /// The same by the user's own line, all of them.
    pub memory_lines: Vec<MemoryLine>,
    /// The calls that `--stacks` covers, by the user's own line, function and kernel.
    pub call_sites: Vec<CallSite>,
    /// Under `--stacks all`, PyTorch's operators by their time on the GPU. Left out if there are
    /// none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub operators: Vec<Operator>,
    pub memory_timeline: Vec<TimelinePoint>,
    /// Imports of other processes' memory, and arrays of a packed format. Their bytes are in no
    /// figure.
    pub unsized_allocations: u64,
    /// Resident host memory.
    pub rss: Option<Trend>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    /// It made calls, but none in the range.
    Before,
    Inside,
    After,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Rule {
    pub rule: String,
    pub severity: Severity,
    /// The first `rule_set` to report it. Left out if that is 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub struct Library {
    pub api: Api,
    pub path: String,
    pub version: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct CallTotals {
    pub name: SmolStr,
    pub count: u64,
    /// Answers such as "not ready" are not errors. Null under `--entry-only`, as times are.
    pub errors: Option<u64>,
    pub errors_by_result: BTreeMap<SmolStr, u64>,
    pub unreturned: u64,
    pub total_ns: Option<u64>,
    pub max_ns: Option<u64>,
}

impl Rule {
    fn of(Diagnosed { finding, since, .. }: &Diagnosed) -> Self {
        let since = (*since > 1).then_some(*since);
        Self { rule: finding.rule.clone(), severity: finding.severity, since }
    }
}

impl Report {
    pub fn of(model: &Model) -> Self {
        let shown = model
            .processes()
            .filter(|process| process.is_root || process.uses_gpu() || process.is_failed_rank());
        let mut processes = Vec::new();
        let mut findings = Vec::new();
        for process in shown {
            let mut rules = Vec::new();
            for diagnosed in own_findings_of(model, process) {
                rules.push(Rule::of(&diagnosed));
                findings.push(diagnosed.finding);
            }
            processes.push(Process::of(model, process, rules));
        }
        processes.sort_by_key(|process| process.calls.is_empty());
        let report = Self {
            format: FORMAT,
            rule_set: crate::diagnose::RULE_SET,
            complete: model.gap().is_none(),
            gaps: model.gap().into_iter().collect(),
            options: model.start.iter().map(|start| start.options.clone()).collect(),
            range: model.range(),
            duration_ns: model.duration_ns(),
            lost: model.lost_events(),
            lost_by_class: model.lost.clone(),
            calls_missed: model.calls_missed,
            notices: notices(model),
            omitted: omissions(model),
            folded_processes: model.folded_processes().clone(),
            findings,
            saved_images: model.images.saved_count,
            saved_bytes: model.images.saved_bytes,
            unsaved_images: unsaved_images(model),
            processes,
            communicators: Vec::new(),
        };
        report.with_ranks_compared()
    }

    /// One report of several recordings. `None` of none.
    pub fn merged(reports: Vec<Self>) -> Option<Self> {
        reports.into_iter().reduce(Self::merge).map(Self::with_ranks_compared)
    }

    fn merge(mut self, other: Self) -> Self {
        self.complete &= other.complete;
        self.calls_missed |= other.calls_missed;
        self.gaps.extend(other.gaps);
        for options in other.options {
            if !self.options.contains(&options) {
                self.options.push(options);
            }
        }
        self.duration_ns = self.duration_ns.max(other.duration_ns);
        self.lost = self.lost.saturating_add(other.lost);
        for (class, count) in other.lost_by_class {
            let all = self.lost_by_class.entry(class).or_default();
            *all = all.saturating_add(count);
        }
        self.notices.extend(
            other
                .notices
                .into_iter()
                .filter(|notice| !self.notices.contains(notice))
                .collect::<Vec<_>>(),
        );
        self.omitted.extend(other.omitted);
        self.folded_processes.add(&other.folded_processes);
        self.processes.extend(other.processes);
        self.findings.extend(other.findings);
        self.saved_images += other.saved_images;
        self.saved_bytes = self.saved_bytes.saturating_add(other.saved_bytes);
        self.unsaved_images += other.unsaved_images;
        self
    }
}

fn unsaved_images(model: &Model) -> u64 {
    if model.start.as_ref().is_none_or(|start| start.options.images == ImagePolicy::None) {
        return 0;
    }
    let failures = model.processes().flat_map(|process| process.failures.iter());
    let failed = failures
        .filter_map(|failure| model.images.get(failure.call.image?))
        .filter(|image| image.open_error.is_none());
    failed
        .filter(|image| image.sha256.as_ref().is_none_or(|hash| !model.images.saved.contains(hash)))
        .count() as u64
}

impl Process {
    fn of(model: &Model, process: &model::Process, rules: Vec<Rule>) -> Self {
        let about = process.about.as_ref();
        let knows_memory = model.knows_memory(process) && process.passage.has_entered();
        let stage = match process.passage {
            passage if passage.is_inside() => Stage::Inside,
            passage if passage.has_entered() => Stage::After,
            _ => Stage::Before,
        };
        let has_failed = rules.iter().any(|rule| rule.severity == Severity::Error);
        let snapshot = Snapshot::of(model, process, has_failed);
        let library = |it: &crate::event::Library| Library {
            api: it.api,
            path: it.path.clone(),
            version: it.version.clone(),
        };
        let live_sizes = if knows_memory { memory::live_sizes(model, process) } else { Vec::new() };
        let (memory_sites, other_memory_sites) =
            if knows_memory { sites::memory_sites(model, process) } else { Default::default() };
        Self {
            pid: process.pid,
            root: process.is_root,
            range: model.range().filter(|_| process.has_called).map(|_| stage),
            rules,
            command: about.and_then(|about| about.command.clone()),
            rank: about.and_then(|about| about.rank),
            container: about.and_then(|about| about.container.clone()),
            exit_status: about.and_then(|about| about.exit_status),
            signal: about.and_then(|about| about.signal),
            attached_late: process.attached_late(),
            libraries: process.libraries.iter().map(library).collect(),
            earlier_driver_log: process.earlier_driver_log.clone(),
            snapshot,
            calls: calls(model, &process.calls),
            collective_calls: process
                .upper_calls
                .iter()
                .filter(|(api, _)| api.layer() == Layer::Collective)
                .flat_map(|(_, own)| calls(model, own))
                .collect(),
            ranks: model.ranks_of(process),
            unreturned: process.unreturned.iter().chain(process.open.values()).cloned().collect(),
            modules: code::modules(model, process),
            module_loads: observed(model, process.modules.loads),
            links: code::links(model, process),
            gpu: Gpu::of(model, process),
            utilisation: model.utilisation(process),
            counters: model.used_gpus(process).map(GpuCounters::of).collect(),
            kernels: work::kernels(model, process),
            graphs: work::graphs(model, process),
            copies: work::copies(model, process),
            syncs: work::syncs(model, process),
            memory: knows_memory.then(|| Memory::of(&process.memory.total)),
            tensors: Tensors::of(model, process),
            devices: if knows_memory { memory::devices(model, process) } else { Vec::new() },
            other_live_allocations: knows_memory
                .then(|| memory::other_live_allocations(process, &live_sizes)),
            live_sizes,
            memory_sites,
            other_memory_sites,
            memory_lines: if knows_memory {
                sites::memory_lines(model, process)
            } else {
                Vec::new()
            },
            call_sites: sites::call_sites(model, process),
            operators: sites::operators(model, process),
            memory_timeline: if knows_memory { memory::timeline(process) } else { Vec::new() },
            unsized_allocations: process.memory.imports + process.memory.unsized_arrays,
            rss: process.samples.rss.map(Trend::from),
        }
    }
}

/// A figure that takes the calls' returns to know.
fn observed(model: &Model, figure: u64) -> Option<u64> {
    (!model.is_entry_only()).then_some(figure)
}

fn calls(model: &Model, calls: &CallsByName) -> Vec<CallTotals> {
    let totals = calls.iter().map(|(name, totals)| CallTotals {
        name: name.clone(),
        count: totals.count,
        errors: observed(model, totals.failures.values().sum()),
        errors_by_result: totals.failures.clone(),
        unreturned: totals.unreturned,
        total_ns: observed(model, totals.total_ns),
        max_ns: observed(model, totals.max_ns),
    });
    let mut totals: Vec<_> = totals.collect();
    totals.sort_by(|a, b| {
        (b.total_ns.unwrap_or(b.count), &a.name).cmp(&(a.total_ns.unwrap_or(a.count), &b.name))
    });
    totals
}
