//! What a check is given.

use crate::api::codes::*;
use crate::api::{Class, Meaning, Role, Vendor};
use crate::event::{Call, Ending, Image, Interpreted, Library, Log, LogSource, Value};
use crate::image::{Description, Flaw, Version, compatibility};
use crate::model::amd::AmdGpu;
use crate::model::code::links::Link;
use crate::model::code::modules::Module;
use crate::model::failure::Failure;
use crate::model::machine::Gpu;
use crate::model::{Model, Process};
use crate::text::{self, file_name};
use std::ops::RangeInclusive;

pub const UNKNOWN_AMD_GPU: &str =
    "not known: neither the program's queries nor the kernel driver told";

/// The process that is being diagnosed.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub model: &'a Model,
    pub process: &'a Process,
}

impl<'a> Subject<'a> {
    /// Whether calls of any of these classes may have been lost in that period.
    pub fn lost(self, classes: &[Class], period: RangeInclusive<u64>) -> bool {
        self.model.latest_loss_ns(self.process, classes, period).is_some()
    }

    pub fn case(self, failure: &'a Failure) -> Case<'a> {
        Case { subject: self, failure, call: failure.call.interpret() }
    }

    pub fn cases(self) -> impl Iterator<Item = Case<'a>> {
        self.process.failures.iter().map(move |failure| self.case(failure))
    }

    pub fn image(self, id: Option<u64>) -> Option<&'a Image> {
        self.model.images.get(id?)
    }

    pub fn description(self, id: Option<u64>) -> Option<&'a Description> {
        self.image(id)?.description.as_ref()
    }

    pub fn libcuda(self) -> Option<&'a Library> {
        self.process.driver(Vendor::Nvidia)
    }

    pub fn driver(self) -> Option<Version> {
        self.model.host.driver_release(
            &self.process.view,
            self.libcuda().and_then(|library| library.version.as_deref()),
        )
    }

    /// The driver in words, such as "CUDA 13.0 (580.65.06), which compiles PTX up to 9.0".
    pub fn driver_text(self) -> Option<String> {
        let cuda = self.driver()?;
        let version = self
            .libcuda()
            .and_then(|it| it.version.as_ref())
            .map(|it| format!(" ({it})"))
            .unwrap_or_default();
        let ptx = compatibility::newest_ptx(cuda)
            .map(|it| format!(", which compiles PTX up to {it}"))
            .unwrap_or_default();
        Some(format!("CUDA {cuda}{version}{ptx}"))
    }

    pub fn amd_gpus(self) -> Vec<AmdGpu> {
        self.model.host.amd_gpus(self.process)
    }

    /// A variable of the environment as `NAME=value`, if it is set.
    pub fn setting(self, name: &str) -> Option<String> {
        self.process.view.variable(name).map(|value| format!("{name}={value}"))
    }
}

/// One failed call of the subject.
pub struct Case<'a> {
    pub subject: Subject<'a>,
    pub failure: &'a Failure,
    pub call: Interpreted<'a>,
}

impl<'a> Case<'a> {
    /// Whether calls of any of these classes may have been lost between `from_ns` and the failure.
    pub fn lost_since(&self, classes: &[Class], from_ns: u64) -> bool {
        self.subject.lost(classes, from_ns..=self.call.end_ns())
    }

    /// Whether calls of these classes may have been lost since `from_ns`, or preceded the attach.
    pub fn may_have_missed(&self, classes: &[Class], from_ns: u64) -> bool {
        self.subject.process.attached_late() || self.lost_since(classes, from_ns)
    }

    pub fn has_code(&self, codes: &[i32]) -> bool {
        self.call.status().is_some_and(|code| codes.contains(&code))
    }

    pub fn is_hip(&self) -> bool {
        self.call.api.is_from(Vendor::Amd)
    }

    /// Chooses between two values by the call's vendor.
    pub fn says<T>(&self, cuda: T, hip: T) -> T {
        if self.is_hip() { hip } else { cuda }
    }

    pub fn died(&self) -> bool {
        self.call.ended == Some(Ending::Died)
    }

    pub fn image(&self) -> Option<&'a Image> {
        self.subject.image(self.failure.setting.image)
    }

    pub fn description(&self) -> Option<&'a Description> {
        self.subject.description(self.failure.setting.image)
    }

    /// The image, unless the call failed for a reason that no image could cause.
    pub fn suspect(&self) -> Option<&'a Image> {
        let is_unrelated = self.has_code(&STICKY)
            || self.has_code(&[
                OUT_OF_MEMORY,
                NOT_INITIALISED,
                DEINITIALISED,
                NO_DEVICE,
                INVALID_DEVICE,
                INVALID_CONTEXT,
                INVALID_HANDLE,
                CONTEXT_DESTROYED,
            ])
            || self.died() && !super::setup::process::crashed(self.subject);
        self.image().filter(|_| {
            self.call.is_code_refused() || self.call.meaning().takes_image() && !is_unrelated
        })
    }

    /// What is wrong with the suspected image, if it has one of these flaws.
    pub fn flaw(&self, flaws: &[Flaw]) -> Option<&'a str> {
        let problem = self.suspect()?.description.as_ref()?.problem.as_ref()?;
        flaws.contains(&problem.flaw).then_some(&problem.detail)
    }

    pub fn module(&self) -> Option<&'a Module> {
        self.subject.process.modules.all.get(self.failure.setting.module?)
    }

    pub fn link(&self) -> Option<&'a Link> {
        self.subject.process.links.all.get(self.failure.setting.link?)
    }

    /// The NVIDIA GPU that the call used. For a HIP call, nothing about it is known.
    pub fn gpu(&self) -> Gpu {
        let Subject { model, process } = self.subject;
        self.says(
            model.host.gpu(&process.view, self.failure.setting.location.device),
            Gpu::default(),
        )
    }

    /// An attribute of the call's NVIDIA GPU, if the program asked for it.
    pub fn attribute(&self, name: &str) -> Option<u64> {
        let device = self.failure.setting.location.device;
        self.subject.process.view.attribute(device, name).filter(|_| !self.is_hip())
    }

    /// The AMD GPU that the call used. If its device is not known, the first, if all are alike.
    pub fn amd_gpu(&self) -> Option<AmdGpu> {
        let gpus = self.subject.amd_gpus();
        let are_alike = gpus.iter().all(|gpu| gpu.target == gpus[0].target);
        let ordinal = self.failure.setting.location.device.or(are_alike.then_some(0))?;
        gpus.into_iter().nth(ordinal as usize)
    }

    /// The GPU of either vendor, for a sentence.
    pub fn gpu_text(&self) -> String {
        match self.amd_gpu().filter(|_| self.is_hip()) {
            Some(gpu) => gpu.to_string(),
            None if self.is_hip() => UNKNOWN_AMD_GPU.into(),
            None => self.gpu().to_string(),
        }
    }

    pub fn logs(&self) -> impl Iterator<Item = &'a Log> + use<'a> {
        let afterwards =
            self.failure.setting.image.and_then(|id| self.subject.model.images.log(id));
        self.failure.setting.logs.iter().chain(afterwards)
    }

    /// The first thing that the driver logged about the failure.
    pub fn driver_log(&self) -> Option<&'a str> {
        self.logs().find(|log| log.source == LogSource::Driver)?.text.lines().next()
    }

    pub fn compiler_log(&self) -> Option<&'a str> {
        let is_compilers = |log: &&Log| {
            !matches!(log.source, LogSource::Driver | LogSource::JitInfo | LogSource::Collective)
        };
        self.logs().find(is_compilers).map(|log| log.text.as_str())
    }

    /// What to call the image in a sentence.
    pub fn image_name(&self) -> String {
        let given = self
            .call
            .text(Role::Name)
            .filter(|name| self.call.meaning() == Meaning::AddLinkInput && is_given(name));
        given.map_or_else(|| image_name(self.image()), |name| file_name(&name).to_owned())
    }
}

/// Whether the program passed a name. A null pointer reads as `0x0`.
pub fn is_given(name: &str) -> bool {
    !name.is_empty() && name != "0x0"
}

pub fn image_name(image: Option<&Image>) -> String {
    match image.map(|image| (image.kind, &image.origin)) {
        Some((_, Some(origin))) if origin.offset == 0 => file_name(&origin.path).to_owned(),
        Some((Some(kind), Some(origin))) => format!("the {kind} in {}", file_name(&origin.path)),
        Some((Some(kind), None)) => format!("the {kind} in memory"),
        _ => "the image".into(),
    }
}

/// The file that holds the image, where there is one.
pub fn holder_name(image: &Image) -> String {
    image
        .origin
        .as_ref()
        .map_or_else(|| image_name(Some(image)), |origin| file_name(&origin.path).into())
}

impl std::fmt::Display for Gpu {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match (&self.architecture, &self.name) {
            (Some(architecture), Some(name)) => write!(f, "{architecture} ({name})"),
            (Some(architecture), None) => write!(f, "{architecture}"),
            (None, Some(name)) => write!(f, "{name}, of a target that is not known"),
            (None, None) => {
                f.write_str("not known: the program did not ask, and NVML did not tell")
            }
        }
    }
}

impl std::fmt::Display for AmdGpu {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Some(target) = &self.target else { return f.write_str(UNKNOWN_AMD_GPU) };
        let integrated =
            self.real.as_ref().filter(|real| real.is_integrated()).map(|_| "integrated");
        let details = text::listed(self.name.as_deref().into_iter().chain(integrated), 2);
        if details.is_empty() { write!(f, "{target}") } else { write!(f, "{target} ({details})") }
    }
}

/// A call with only the arguments that tell it from others.
pub fn brief(call: &Call) -> String {
    let seen = call.interpret();
    let named = [Role::Path, Role::Name]
        .into_iter()
        .find_map(|role| seen.text(role))
        .filter(|name| is_given(name));
    let arguments = match (&call.launch, named) {
        (Some(launch), _) => text::shortened(&launch.to_string(), 200),
        (None, Some(name)) => Value::text(&text::shortened(&name, 200)).to_string(),
        _ if seen.has(Role::Image) || seen.has(Role::Link) => String::new(),
        _ => {
            let known = call.args.0.iter().filter(|(_, value)| {
                !matches!(value, Value::Unknown | Value::Fields(_) | Value::List(_))
            });
            known.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(", ")
        }
    };
    let joint = if call.dur_ns.is_some() { " =" } else { ":" };
    format!("{}({arguments}){joint} {}", call.name, call.outcome())
}
