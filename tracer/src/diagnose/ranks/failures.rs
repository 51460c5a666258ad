//! The rule for a call that NCCL or RCCL failed by itself.

use crate::api::codes::collective::*;
use crate::api::{Layer, Meaning, Role};
use crate::diagnose::case::{Case, Subject};
use crate::diagnose::draft::Draft;
use crate::diagnose::rule::{Check, Rule, Stage};
use crate::event::{Device, LogSource};

pub static RULES: &[&Rule] = &[&COLLECTIVE_FAILED_RULE];

pub static COLLECTIVE_FAILED_RULE: Rule =
    Rule::error("collective-failed", &[Check::Failure(Stage::Library, collective_failed)]).since(2);

const ASK_NCCL: &str = "NCCL_DEBUG=WARN prints the reason";
const ASK_FOR_ALL: &str = "NCCL_DEBUG=WARN prints every warning";
/// The words of NCCL's warning that it could not make its shared memory.
pub const FULL_SHM: [&str; 2] = ["/dev/shm", "No space left on device"];

pub fn tells_of_full_shm(warning: &str) -> bool {
    FULL_SHM.iter().all(|words| warning.contains(words))
}

/// Explains every failed call of a collective library.
fn collective_failed(case: &Case) -> Option<Draft> {
    if case.call.api.layer() != Layer::Collective {
        return None;
    }
    if let Some(draft) = two_ranks_on_one_gpu(case) {
        return Some(draft);
    }
    let warning = case.logs().find(|log| log.source == LogSource::Collective).map(|log| &log.text);
    let lacks_room = warning.is_some_and(|it| tells_of_full_shm(it));
    let (cause, advice) = match case.call.code? {
        SYSTEM_ERROR if lacks_room => (
            "/dev/shm has no room for its shared memory",
            "enlarge it: docker run --shm-size, or in Kubernetes an emptyDir with medium Memory; ",
        ),
        GPU_ERROR => ("the GPU's runtime gave it an error", ""),
        SYSTEM_ERROR if case.subject.process.is_in_container() => (
            "a call of the system or the network failed",
            "a container's /dev/shm is often too small (docker run --shm-size); ",
        ),
        SYSTEM_ERROR => (
            "a call of the system or the network failed",
            "check the room in /dev/shm, and that the hosts reach each other (NCCL_SOCKET_IFNAME); ",
        ),
        INVALID_ARGUMENT => ("it refused an argument", ""),
        INVALID_USAGE => ("it refused this use", "check that each rank has a GPU of its own; "),
        REMOTE_ERROR => (
            "another rank has ended, or the network failed",
            "look for the rank that failed first; ",
        ),
        _ => ("the library gave up", ""),
    };
    let message = format!("{} failed with {}: {cause}", case.call.name, case.call.outcome());
    let more = if warning.is_some() { ASK_FOR_ALL } else { ASK_NCCL };
    Some(Draft::new(&COLLECTIVE_FAILED_RULE, message).fix(format!("{advice}{more}")))
}

/// A destructor that runs after the GPU's runtime has shut down gets this.
pub fn may_be_late_release(case: &Case) -> bool {
    const RELEASES: [&str; 5] = ["Destroy", "Abort", "Finalize", "Deregister", "Free"];
    case.call.api.layer() == Layer::Collective
        && case.call.code == Some(GPU_ERROR)
        && RELEASES.iter().any(|ending| case.call.name.ends_with(ending))
}

fn two_ranks_on_one_gpu(case: &Case) -> Option<Draft> {
    let own = RefusedRank::of(case)?;
    let model = case.subject.model;
    let cases = model.processes().flat_map(|process| Subject { model, process }.cases());
    let other = cases.filter_map(|case| RefusedRank::of(&case)).find(|other| {
        other.communicator == own.communicator
            && other.gpu.index == own.gpu.index
            && other.number != own.number
    })?;
    let message = format!(
        "{} refused rank {}, which is on the same GPU as rank {}",
        case.call.name, own.number, other.number
    );
    let fix = "give each rank a GPU of its own, by its rank on this host (LOCAL_RANK), before it \
               makes a communicator";
    let draft = Draft::new(&COLLECTIVE_FAILED_RULE, message);
    Some(draft.with("the GPU is", format!("number {} of nvidia-smi", own.gpu.index)).fix(fix))
}

/// A rank that was refused its communicator, and whose GPU is known.
struct RefusedRank<'a> {
    communicator: smol_str::SmolStr,
    number: u64,
    gpu: &'a Device,
}

impl<'a> RefusedRank<'a> {
    fn of(case: &Case<'a>) -> Option<Self> {
        let is_refused = case.call.meaning() == Meaning::CreateCommunicator
            && case.call.code == Some(INVALID_USAGE);
        if !is_refused || case.is_hip() {
            return None;
        }
        let Subject { model, process } = case.subject;
        let gpus = model.host.candidates(&process.view, case.failure.setting.location.device);
        let [gpu] = gpus[..] else { return None };
        let communicator = case.call.text(Role::Name)?;
        Some(Self { communicator, number: case.call.number(Role::Rank)?, gpu })
    }
}
