//! Applies the calls of the libraries above the driver.

use super::failure::Setting;
use super::stacks::Site;
use super::util::weight;
use super::{Images, Process, totals};
use crate::api::{Layer, Meaning, Vendor};
use crate::event::{Ending, Interpreted, Library, Log, LogSource};

impl Process {
    pub(super) fn add_upper_library(&mut self, library: &Library) {
        if library.api.layer() == Layer::Collective {
            self.communicators.add_library(library);
        }
        self.upper_libraries.insert(library.api, library.clone());
    }

    pub(super) fn apply_upper(&mut self, call: Interpreted, site: Option<Site>, images: &Images) {
        let logs = self.pending_logs.remove(&call.tid).unwrap_or_default();
        let is_counted = self.passage.counts(call);
        // Too few of the runtime's calls are recorded for their totals to mean anything.
        if is_counted && call.api.layer() != Layer::Runtime {
            totals::count(self.upper_calls.entry(call.api).or_default(), call);
        }
        match call.api.layer() {
            Layer::Runtime => self.apply_runtime(call, images),
            Layer::Compiler => self.apply_compiler(call, logs, images),
            Layer::Collective => self.apply_collective(call, is_counted, logs, images),
            Layer::Framework => self.memory.tensors.apply(call, site),
            Layer::Driver => {}
        }
        self.grow(weight::growth_by(call), call.end_ns(), images);
    }

    fn apply_collective(
        &mut self,
        call: Interpreted,
        is_counted: bool,
        logs: Vec<Log>,
        images: &Images,
    ) {
        let is_captured = self.captures.of(call).is_some();
        self.communicators.apply(call, is_counted, is_captured);
        if call.succeeded() {
            self.failures.absorb(call);
            // The end of a group has no arguments by which to tell a retry from any other.
            if !call.args.0.is_empty() {
                self.failures.succeeded(call);
            }
        } else if call.is_failure() {
            self.add_failure(call, Setting { logs, ..Setting::default() }, images);
        }
    }

    /// Files a call of the runtime as a failure, if the runtime refused it by itself.
    fn apply_runtime(&mut self, call: Interpreted, images: &Images) {
        // Without a driver every call fails, and that has a finding of its own.
        let has_driver = self.driver(Vendor::Nvidia).is_some_and(|library| !library.stub);
        if has_driver && self.runtime.apply(call) {
            self.add_failure(call, Setting::default(), images);
        }
    }

    /// Applies a call of NVRTC or nvJitLink, which `logs` belong to.
    fn apply_compiler(&mut self, call: Interpreted, logs: Vec<Log>, images: &Images) {
        if self.entry_only {
            return;
        }
        self.excuse_missing_driver(call);
        let log_bytes = logs.iter().map(|log| log.text.len()).sum();
        let mut setting = Setting { logs, ..Setting::default() };
        self.apply_link_step(call, &mut setting, images);
        if call.ended == Some(Ending::Died) || call.is_failure() {
            self.add_failure(call, setting, images);
        }
        self.grow(log_bytes, call.end_ns(), images);
    }

    /// NVRTC looks for the driver, to use its cache, and does without it.
    fn excuse_missing_driver(&mut self, call: Interpreted) {
        let driver = Vendor::Nvidia.driver();
        let Some(missing) = self.missing_libraries.get(&driver) else { return };
        if missing.ts_ns < call.ts_ns {
            self.runtime.has_missed_driver = true;
        } else if missing.ts_ns <= call.end_ns() && !self.runtime.has_missed_driver {
            self.missing_libraries.remove(&driver);
        }
    }

    /// Whether the call is a compiler's attempt to start the driver, without which it works too.
    pub(super) fn is_tried_by_compiler(&self, call: Interpreted) -> bool {
        call.meaning() == Meaning::Initialise
            && call.parent_ns.is_some()
            && self.upper_libraries.keys().any(|api| api.layer() == Layer::Compiler)
    }

    /// Applies a call that has a part in a link or a compilation, and notes which in `setting`.
    pub(super) fn apply_link_step(
        &mut self,
        call: Interpreted,
        setting: &mut Setting,
        images: &Images,
    ) {
        setting.link = self.links.apply(call, self.passage.counts(call), images);
        let mut logs = setting.logs.iter();
        let errors =
            logs.find(|log| matches!(log.source, LogSource::JitError | LogSource::Compiler));
        let link = setting.link.and_then(|id| self.links.all.get_mut(id));
        if let Some((link, errors)) = link.zip(errors) {
            link.log = Some(errors.text.clone());
        }
    }
}
