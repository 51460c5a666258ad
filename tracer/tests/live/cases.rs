//! The rows of `cases.txt`, on the stand-in.

use crate::common::{assert_has, gputrace, in_tests, report, run, verdicts};
use crate::rig::{Outcome, steps, trace};

pub struct Case {
    pub name: String,
    steps: String,
    codes: String,
    findings: String,
}

pub fn all() -> Vec<Case> {
    let table = std::fs::read_to_string(in_tests("cases.txt")).unwrap();
    let rows = table.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let case = |row: &str| {
        let mut cells = row.split('|').map(|cell| cell.trim().to_owned());
        let [name, steps, codes, findings] = [(); 4].map(|()| cells.next().unwrap());
        Case { name, steps, codes, findings }
    };
    rows.map(case).collect()
}

impl Case {
    pub fn run(self) -> Outcome {
        let traced = trace(&steps(&self.steps));
        let crash = (traced.finished.status == 128 + libc::SIGSEGV).then_some("SEGV");
        let codes = traced.finished.stdout.lines().chain(crash).collect::<Vec<_>>().join(" ");
        assert!(self.codes.split(" or ").any(|it| it == codes), "{codes}, not {}", self.codes);
        let (rules, words) = self.findings.split_once(": ").unwrap_or((&self.findings, ""));
        assert_eq!(verdicts(&traced.report), rules, "{}", traced.finished.stderr);
        assert_has(&traced.report["findings"].to_string(), words);

        let redacted = traced.recording.with_extension("redacted");
        run(gputrace().arg("redact").arg(&traced.recording).arg("-o").arg(&redacted)).ok();
        assert_eq!(verdicts(&report(&redacted)), rules, "after redaction");
        let text = std::fs::read_to_string(redacted).unwrap();
        assert!(
            !["fixtures", "gputrace-test", "\"data\":\"L", "helper.ptx"]
                .iter()
                .any(|private| text.contains(private)),
            "{text}"
        );
        Ok(())
    }
}
