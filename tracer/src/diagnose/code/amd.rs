//! Rules about code that a HIP runtime refuses. Its result codes differ between releases, and some
//! loads abort or crash, so these go by the image, the GPU and the release alone.

use super::images::IMAGE_TOO_NEW_RULE;
use super::images::NO_CODE_FOR_GPU_RULE;
use super::links::UNRESOLVED_SYMBOL_RULE;
use super::links::symbol_text;
use crate::api::Vendor;
use crate::api::codes::NO_BINARY;
use crate::diagnose::case::{Case, Subject, UNKNOWN_AMD_GPU, holder_name, image_name};
use crate::diagnose::draft::Draft;
use crate::diagnose::rule::Rule;
use crate::diagnose::setup::amd::GFX_OVERRIDE_RULE;
use crate::diagnose::setup::process::{crashed, fate};
use crate::event::Image;
use crate::image::amd::Gfx;
use crate::image::amd::compatibility::{self, judge, judge_fitting};
use crate::image::compatibility::Verdict;
use crate::image::{Code, CodeKind, DefectKind, Kind, Version};
use crate::model::amd::{AmdGpu, OVERRIDE};
use crate::model::code::modules::State;
use crate::text::listed;

pub static RULES: &[&Rule] = &[&MALFORMED_IMAGE_RULE];

/// From this release on, the runtime outlives a program whose own code it cannot use.
const STARTS_REGARDLESS: Version = Version(6, 0);

/// How one image fits the GPUs and the runtime of one process.
struct Fit<'a> {
    subject: Subject<'a>,
    image: &'a Image,
    code: &'a [Code],
    gpus: Vec<AmdGpu>,
}

/// Found by [`refused_code`].
pub static MALFORMED_IMAGE_RULE: Rule = Rule::error("malformed-image", &[]);

pub fn refused_code(case: &Case) -> Option<Draft> {
    // A link takes bitcode for any target, and says what is wrong in its log.
    if !case.is_hip() || case.link().is_some() {
        return None;
    }
    if case.died() && case.image().is_none() {
        return failed_start(case.subject);
    }
    // ROCm 7 crashes in the launch of a kernel that has no code for the GPU.
    let has_crashed = case.died() && case.call.meaning().is_launch() && crashed(case.subject);
    let suspect = case.suspect().or(case.image().filter(|_| has_crashed));
    let fit = suspect.and_then(|image| Fit::of(case.subject, image));
    let Some(fit) = fit else { return unseen_code(case) };
    let gpu = case.amd_gpu();
    let on_own_gpu = fit.on(gpu.as_ref());
    // A bundle in a program has to serve every GPU that the process sees, used or not.
    let serves_all = case.died() || case.module().is_some_and(|module| module.is_registered);
    let draft = on_own_gpu.or_else(|| {
        let note = "that GPU is not the one in use, but the runtime wants code for each that the \
                    process sees";
        Some(fit.on_any().filter(|_| serves_all)?.with_any("note", gpu.as_ref().map(|_| note)))
    });
    let is_unjudged = gpu.is_none_or(|gpu| gpu.target.is_none()) && case.has_code(&[NO_BINARY]);
    let draft = draft.or_else(|| is_unjudged.then(|| fit.no_code(None)))?;
    Some(draft.with_any("the process was", case.died().then(|| fate(case.subject))))
}

/// Explains a refused launch of code that was registered before the attach.
fn unseen_code(case: &Case) -> Option<Draft> {
    let is_unseen = case.call.meaning().is_launch()
        && case.module().is_none()
        && case.subject.process.attached_late();
    // A handle that has a name is one that the program registered.
    let kernel = case.call.launch.as_ref()?.kernel.as_ref()?;
    if !is_unseen || !case.call.is_code_refused() {
        return None;
    }
    let draft = Draft::new(
        &NO_CODE_FOR_GPU_RULE,
        format!("the runtime has no code for {} that it can run here", symbol_text(kernel)),
    );
    Some(
        draft
            .with("the image has", "not known: it was registered before the attach")
            .with("the GPU is", case.gpu_text())
            .fix(
                "see what the program has with `gputrace inspect`, and rebuild it for every GPU \
                 that it sees",
            ),
    )
}

/// Older runtimes read all registered code at the first call, and end the process if they cannot.
fn failed_start(subject: Subject) -> Option<Draft> {
    let process = subject.process;
    if !crashed(subject) || process.view.hip.has_started {
        return None;
    }
    let has_aborted = process.about.as_ref()?.signal == Some(libc::SIGABRT);
    let is_strict = has_aborted && process.hip_version()? < STARTS_REGARDLESS;
    let registered = process
        .modules
        .all
        .iter()
        .filter(|(_, module)| module.is_registered && module.state != State::Unloaded);
    let mut fits =
        registered.filter_map(|(_, module)| Fit::of(subject, subject.image(module.image)?));
    let draft =
        fits.find_map(|fit| fit.unreadable().or_else(|| fit.on_any().filter(|_| is_strict)))?;
    Some(
        draft.with(
            "the process was",
            format!("{}, before any HIP call had returned", fate(subject)),
        ),
    )
}

/// Finds a failed start with no call to show for it: the first call is often not traced.
pub fn untraced_start(subject: Subject) -> Vec<Draft> {
    let has_died_in_call = subject.cases().any(|case| case.is_hip() && case.died());
    Vec::from_iter((!has_died_in_call).then(|| failed_start(subject)).flatten())
}

impl<'a> Fit<'a> {
    fn of(subject: Subject<'a>, image: &'a Image) -> Option<Self> {
        let code = &image.description.as_ref()?.code;
        (image.kind.is_some_and(Kind::is_amd) && !code.is_empty()).then(|| Self {
            subject,
            image,
            code,
            gpus: subject.amd_gpus(),
        })
    }

    fn runtime(&self) -> Option<Version> {
        self.subject.process.hip_version()
    }

    fn suits(&self, gpu: &Gfx) -> bool {
        self.code.iter().any(|code| compatibility::fits(code, gpu))
    }

    /// Why the image cannot run on some GPU that the process sees, if it cannot.
    fn on_any(&self) -> Option<Draft> {
        self.gpus.iter().find_map(|gpu| self.on(Some(gpu)))
    }

    /// A runtime that cannot decompress a bundle never gets to its targets.
    fn unreadable(&self) -> Option<Draft> {
        let container =
            Code { kind: CodeKind::Other, gfx: None, object_version: None, ..self.code[0].clone() };
        self.too_new(&container)
    }

    /// Why the image cannot run on `gpu`, if it cannot.
    fn on(&self, gpu: Option<&AmdGpu>) -> Option<Draft> {
        let (verdict, code) = match gpu.and_then(|gpu| gpu.target.as_ref()) {
            Some(target) => judge(self.code, target, self.runtime()),
            None => self
                .code
                .iter()
                .map(|code| (judge_fitting(code, self.runtime()), Some(code)))
                .min_by_key(|it| it.0)?,
        };
        match verdict {
            Verdict::NoCode => self.overridden(gpu?).or_else(|| Some(self.no_code(gpu))),
            Verdict::ImageTooNew => self.too_new(code?),
            Verdict::Malformed => self.malformed(code?),
            _ => None,
        }
    }

    fn with_facts(&self, draft: Draft, gpu: Option<&AmdGpu>) -> Draft {
        draft
            .with("the image has", listed(&self.image.targets, 24))
            .with("the GPU is", gpu.map_or(UNKNOWN_AMD_GPU.into(), AmdGpu::to_string))
            .with_any("the environment has", self.subject.setting(OVERRIDE))
    }

    fn overridden(&self, gpu: &AmdGpu) -> Option<Draft> {
        let real = gpu.real.as_ref().filter(|real| self.suits(real))?;
        let seen = gpu.target.as_ref().filter(|seen| seen.processor() != real.processor())?;
        self.subject.setting(OVERRIDE)?;
        let message = format!(
            "{OVERRIDE} makes this {} pass for a {}, for which {} has no code",
            real.processor(),
            seen.processor(),
            holder_name(self.image)
        );
        let draft = self.with_facts(Draft::new(&GFX_OVERRIDE_RULE, message), Some(gpu));
        Some(
            draft
                .with_origin(Some(self.image))
                .fix(format!("unset {OVERRIDE}: the image has code for the real GPU")),
        )
    }

    fn no_code(&self, gpu: Option<&AmdGpu>) -> Draft {
        let target = gpu.and_then(|gpu| gpu.target.as_ref());
        let built_for = || {
            self.code
                .iter()
                .filter(|code| code.kind == CodeKind::CodeObject)
                .filter_map(|code| code.gfx.as_ref())
        };
        let conflict = target.and_then(|gpu| {
            built_for().filter(|it| it.covers(gpu)).find_map(|it| it.conflicts(gpu).next())
        });
        let other = self.gpus.iter().enumerate().find(|(_, other)| {
            other.target.as_ref().is_some_and(|it| target.is_some() && self.suits(it))
        });
        let akin = target.and_then(|gpu| built_for().find(|it| it.is_akin(gpu))?.version());
        let rebuild = format!(
            "rebuild with --offload-arch={}",
            target.map_or("native".into(), Gfx::processor)
        );
        let name = holder_name(self.image);
        let (message, fix) = match (conflict, other, akin) {
            (Some((feature, on)), ..) => (
                format!(
                    "{name} was built for {feature}{}, and the GPU has {feature} {}",
                    if on { '+' } else { '-' },
                    if on { "off" } else { "on" }
                ),
                match feature {
                    "xnack" => format!(
                        "set HSA_XNACK={}, or {rebuild}, which runs either way",
                        u8::from(on)
                    ),
                    _ => format!("{rebuild}, which runs either way"),
                },
            ),
            (_, Some((ordinal, _)), _) => (
                format!(
                    "{name} has code for device {ordinal}, but not for the other GPU that the \
                     process sees"
                ),
                format!(
                    "hide the other GPU, as with HIP_VISIBLE_DEVICES={}, or {rebuild} too",
                    self.visible_index(ordinal)
                ),
            ),
            (.., Some((major, minor, stepping))) => (
                format!("{name} has no code that this GPU can run"),
                format!(
                    "{rebuild}; failing that, {OVERRIDE}={major}.{minor}.{stepping} makes it pass \
                     for a close relative"
                ),
            ),
            _ => (format!("{name} has no code that this GPU can run"), rebuild),
        };
        let is_bitcode = self.code.iter().all(|code| code.kind == CodeKind::Lto);
        self.with_facts(Draft::new(&NO_CODE_FOR_GPU_RULE, message), gpu)
            .with_any("but", is_bitcode.then_some("that is bitcode, which has to be linked first"))
            .with_any(
                "the one that fits is",
                other.map(|(ordinal, gpu)| format!("device {ordinal}, {gpu}")),
            )
            .with_origin(Some(self.image))
            .fix(fix)
    }

    /// What `HIP_VISIBLE_DEVICES` calls the device that the process calls `ordinal`.
    fn visible_index(&self, ordinal: usize) -> String {
        let list = crate::model::amd::visible_list(self.subject.process);
        list.and_then(|list| list.split(',').nth(ordinal))
            .map_or(ordinal.to_string(), |entry| entry.trim().into())
    }

    fn too_new(&self, code: &Code) -> Option<Draft> {
        let novelty = compatibility::novelty(code, self.runtime())?;
        let runtime = self.runtime()?;
        let newer = novelty
            .read_from
            .map_or("a newer ROCm".into(), |release| format!("ROCm {release} or newer"));
        let message = format!(
            "{} {}, which ROCm {runtime} cannot read",
            holder_name(self.image),
            novelty.what
        );
        let draft = Draft::new(&IMAGE_TOO_NEW_RULE, message)
            .with("the image has", listed(&self.image.targets, 24))
            .with_any(
                "the runtime is",
                self.subject.process.driver(Vendor::Amd).map(|library| &library.path),
            );
        Some(
            draft
                .with_origin(Some(self.image))
                .fix(format!("use {newer}, or rebuild {}", novelty.avoid)),
        )
    }

    fn malformed(&self, code: &Code) -> Option<Draft> {
        let name = image_name(Some(self.image));
        let draft = match code.defects.iter().find(|defect| defect.kind.stops_a_load()) {
            Some(defect) => {
                let fix = match defect.kind {
                    DefectKind::NotLinked => "link it with `ld.lld -shared`",
                    _ => {
                        "have the tool that made or changed it keep the AMDGPU note and each \
                         kernel's .kd symbol; `gputrace inspect` checks both"
                    }
                };
                let message = format!("{name} cannot be loaded: {}", defect.detail);
                Draft::new(&MALFORMED_IMAGE_RULE, message).fix(fix)
            }
            None => {
                let undefined = &code.symbols.as_ref()?.undefined;
                let names = listed(undefined.iter().map(|symbol| symbol_text(symbol)), 5);
                Draft::new(
                    &UNRESOLVED_SYMBOL_RULE,
                    format!("{name} uses {names} without defining it"),
                )
                .fix(
                    "link the code that defines that into the same code object, with -fgpu-rdc or \
                     the device libraries",
                )
            }
        };
        Some(draft.with_origin(Some(self.image)))
    }
}
