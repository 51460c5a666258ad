//! The rows of `cases.txt`, on the stand-in.

use crate::common::in_tests;
use crate::rig::{Outcome, steps, trace};

pub struct Case {
    pub name: String,
    steps: String,
    codes: String,
}

pub fn all() -> Vec<Case> {
    let table = std::fs::read_to_string(in_tests("cases.txt")).unwrap();
    let rows = table.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let case = |row: &str| {
        let mut cells = row.split('|').map(|cell| cell.trim().to_owned());
        let [name, steps, codes] = [(); 3].map(|()| cells.next().unwrap());
        Case { name, steps, codes }
    };
    rows.map(case).collect()
}

impl Case {
    pub fn run(self) -> Outcome {
        let traced = trace(&steps(&self.steps));
        let crash = (traced.finished.status == 128 + libc::SIGSEGV).then_some("SEGV");
        assert_eq!(
            traced.finished.stdout.lines().chain(crash).collect::<Vec<_>>().join(" "),
            self.codes
        );
        Ok(())
    }
}
