//! Running a program as root.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use xshell::{Cmd, Shell};

pub fn is_root() -> bool {
    std::fs::metadata("/proc/self").is_ok_and(|own| own.uid() == 0)
}

/// Runs `program` with these variables, through sudo unless this is root already.
pub fn as_root<'a>(
    sh: &'a Shell,
    variables: &[(&str, OsString)],
    program: impl AsRef<OsStr>,
) -> Cmd<'a> {
    let env = if is_root() { sh.cmd("env") } else { sh.cmd("sudo").arg("env") };
    let assignments = variables.iter().map(|(name, value)| {
        let mut assignment = OsString::from(format!("{name}="));
        assignment.push(value);
        assignment
    });
    env.args(assignments).arg(program)
}
