//! Runs AMD's real HIP runtime on the stand-in for its kernel driver.

use crate::cases;
use crate::common::{in_tests, run};
use crate::rig::*;
use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

/// The folder of ROCm 7's libraries, which only `cargo xtask test --rocm7` sets up.
const ROCM_7: &str = "GPUTRACE_TEST_ROCM7";

pub fn releases() -> Vec<&'static str> {
    ["5.2", "6.3"].into_iter().chain(std::env::var_os(ROCM_7).map(|_| "7.2")).collect()
}

/// A machine with AMD GPUs, and a program to run on it.
pub struct Rocm {
    pub command: Vec<String>,
    pub topology: PathBuf,
    dispatch_log: PathBuf,
}

pub fn built_for_hip(name: &str) -> Result<PathBuf, Missing> {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    need_program("clang-15")?;
    let folder = FOLDER.get_or_init(|| {
        let folder = scratch();
        run(Command::new("sh").arg(in_tests("programs/hip/build.sh")).arg(&folder)).ok();
        folder
    });
    Ok(folder.join(name))
}

impl Rocm {
    /// `line` is as in `hip_cases.txt`.
    pub fn new(release: &str, line: &str) -> Result<Self, Missing> {
        if release != "5.2" {
            need_installed("GPUTRACE_TEST_ROCM")?;
        }
        let variant = setting(line, "PROGRAM").map(|it| format!("-{it}")).unwrap_or_default();
        let libraries = std::env::var(ROCM_7).ok().filter(|_| release == "7.2");
        let mut rocm = Self::of_program(&format!("hip_steps-{release}{variant}"), line)?;
        if let Some(folder) = libraries {
            rocm.command[0] = built_for_hip("env-7.2")?.display().to_string();
            rocm.command.insert(2, format!("LD_LIBRARY_PATH={folder}"));
        }
        Ok(rocm)
    }

    pub fn of_program(name: &str, line: &str) -> Result<Self, Missing> {
        let words: Vec<&str> = line.split_whitespace().collect();
        let (settings, steps) =
            words.split_at(words.iter().take_while(|word| word.contains('=')).count());
        let (topology, dispatch_log) = (scratch(), scratch().join("dispatches"));
        run(Command::new("env")
            .args(settings)
            .arg("sh")
            .arg(in_tests("programs/kfd/topology.sh"))
            .arg(&topology)
            .args(setting(line, "GPUS").unwrap_or("90010").split(',')))
        .ok();
        let fixed = [
            "env".into(),
            format!("--chdir={}", in_tests("fixtures/amd").display()),
            format!("LD_PRELOAD={}", built_for_hip("libkfd-stand-in.so")?.display()),
            format!("KFD_TOPOLOGY={}", topology.display()),
            format!("KFD_DISPATCH_LOG={}", dispatch_log.display()),
        ];
        let program = built_for_hip(name)?.display().to_string();
        let rest = settings.iter().copied().chain([program.as_str()]).chain(steps.iter().copied());
        Ok(Self {
            command: fixed.into_iter().chain(rest.map(str::to_owned)).collect(),
            topology,
            dispatch_log,
        })
    }

    pub fn trace(&self) -> Traced {
        trace_with(&self.command, |gputrace| gputrace.env("GPUTRACE_KFD_TOPOLOGY", &self.topology))
    }

    /// Attaches at the program's step `ready`.
    pub fn attach(&self) -> Traced {
        let mut target = Running::start(Command::new(&self.command[0]).args(&self.command[1..]));
        target.await_line("ready");
        Attached::with(&target, |gputrace| gputrace.env("GPUTRACE_KFD_TOPOLOGY", &self.topology))
            .sleep_through(target)
    }

    /// What reached the stand-in's queues.
    pub fn dispatches(&self) -> Vec<String> {
        std::fs::read_to_string(&self.dispatch_log).unwrap().lines().map(str::to_owned).collect()
    }
}

fn setting<'a>(line: &'a str, name: &str) -> Option<&'a str> {
    line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
}

/// The cells of `hip_cases.txt`.
pub fn cases() -> Vec<(String, impl FnOnce() -> Outcome + Send)> {
    let mut cells = Vec::new();
    for [name, line, old, new, newest] in cases::rows("hip_cases.txt") {
        for (release, cell) in releases().into_iter().zip([&old, &new, &newest]) {
            let Some((codes, _)) = cell.split_once(" => ") else { continue };
            let mut stated = [cell, &new, &old].into_iter().filter_map(|it| it.split_once(" => "));
            let (_, findings) = stated.find(|(_, findings)| *findings != "same").unwrap();
            let (line, codes, findings) = (line.clone(), codes.to_owned(), findings.to_owned());
            let test = move || {
                Rocm::new(release, &line).map(|rocm| cases::check(&rocm.trace(), &codes, &findings))
            };
            cells.push((format!("rocm::{release}::{name}"), test));
        }
    }
    cells
}
