//! The Calls view: totals by function, and the latest calls as strace would print them.

use super::activity::open_line;
use crate::api::Class;
use crate::event::{Call, Ending};
use crate::output::line::CallText;
use crate::output::names::RunningLabels;
use crate::text::{counted, duration, readable};
use crate::tui::state::key_of;
use crate::tui::state::rates::Rates;
use crate::tui::state::snapshot::{Known, Scope, Snapshot};
use crate::tui::widgets::area::{panel, take_bottom};
use crate::tui::widgets::list::{Row, contains};
use crate::tui::widgets::sheet::Sheet;
use crate::tui::widgets::table::{Cell, Column, Order};
use crate::tui::widgets::text::*;
use crate::tui::widgets::theme;
use ratatui::buffer::Buffer;
use ratatui::layout::Rect;
use smol_str::SmolStr;
use std::cmp::Reverse;
use std::collections::BTreeMap;

const CALLS_IN_DETAIL: usize = 5;

/// Summed over the picked processes.
#[derive(Default)]
pub struct Function {
    pub name: SmolStr,
    count: u64,
    returned: u64,
    pub total_ns: u64,
    max_ns: u64,
    failures: BTreeMap<SmolStr, u64>,
    rate: Option<f64>,
    /// Its share of the time lately: summed over threads up to the whole, and averaged over
    /// processes.
    pub time_share: Option<f64>,
}

impl Function {
    pub fn collect(scope: &Scope) -> Vec<Self> {
        let mut by_name: BTreeMap<&SmolStr, Self> = BTreeMap::new();
        for (name, totals) in scope.processes.iter().flat_map(|process| &process.calls) {
            let row = by_name
                .entry(name)
                .or_insert_with(|| Self { name: name.clone(), ..Self::default() });
            row.count += totals.count;
            row.returned += totals.count - totals.unreturned;
            row.total_ns = row.total_ns.saturating_add(totals.total_ns);
            row.max_ns = row.max_ns.max(totals.max_ns);
            for (result, count) in &totals.failures {
                *row.failures.entry(result.clone()).or_default() += count;
            }
        }
        by_name.into_values().collect()
    }

    fn errors(&self) -> u64 {
        self.failures.values().sum()
    }

    fn mean_ns(&self) -> u64 {
        self.total_ns / self.returned.max(1)
    }

    fn time(&self, ns: u64) -> Piece {
        if_known((self.returned > 0).then(|| duration(ns)))
    }

    fn errors_cell(&self, cell: &Cell) -> Pieces {
        if cell.snapshot.known.returns {
            unless_zero(self.errors(), theme::BAD).into()
        } else {
            muted("?").into()
        }
    }
}

pub fn add_rates(snapshot: &mut Snapshot, rates: &mut Rates) {
    let functions = &mut snapshot.functions;
    let processes = snapshot.running_users.max(1) as f64;
    let counts = |it: &Function| [(it.key(), it.count), (!it.key(), it.total_ns)];
    let all: Vec<_> = functions.iter().flat_map(counts).collect();
    let rate = rates.update(snapshot.now_ns, all.into_iter());
    for function in functions {
        let [calls, ns] = counts(function).map(|(key, count)| rate(key, count));
        function.rate = calls;
        function.time_share = ns.map(|ns| (ns / 1e9 / processes).min(1.0));
    }
}

/// The calls that have not returned, the oldest first.
pub fn open(scope: &Scope, known: Known) -> Vec<Call> {
    let all = scope.processes.iter().flat_map(|it| it.open.values().chain(&it.unreturned));
    let stuck = all.filter(|call| known.returns && call.ended != Some(Ending::Unobserved));
    let mut calls: Vec<Call> = stuck.cloned().collect();
    calls.sort_by_key(|call| (call.ended.is_some(), call.ts_ns));
    calls
}

impl Row for Function {
    const TITLE: &str = "Calls by function";
    const SORTED_BY: &[&str] = &["time"];

    fn all(snapshot: &Snapshot) -> &[Self] {
        &snapshot.functions
    }

    fn columns(snapshot: &Snapshot) -> Vec<Column<Self>> {
        vec![
            Column::<Self>::right("time", 8, |it, _| it.time(it.total_ns).into())
                .by(|it| if it.returned == 0 { it.count } else { it.total_ns }),
            Column::<Self>::right("count", 9, |it, _| plain(count(it.count)).into())
                .by(|it| it.count),
            Column::<Self>::right("per s", 6, |it, _| if_known(it.rate.map(rate)).into())
                .by(|it| it.rate.map_or(0, f64::to_bits))
                .when(snapshot.is_live()),
            Column::<Self>::right("mean", 7, |it, _| it.time(it.mean_ns()).into())
                .by(Self::mean_ns),
            Column::<Self>::right("max", 7, |it, _| it.time(it.max_ns).into())
                .by(|it| it.max_ns)
                .minor(),
            Column::right("errors", 7, Self::errors_cell).by(Self::errors),
            Column::<Self>::left("class", 7, |it, _| muted(Class::of(&it.name).name()).into())
                .minor(),
            Column::<Self>::rest("function", |it, _| plain(&it.name).into())
                .ordered(Order::Alphabetical(|it| &it.name)),
        ]
    }

    fn key(&self) -> u64 {
        key_of(&self.name)
    }

    fn has(&self, word: &str) -> bool {
        is_named(&self.name, word)
    }

    fn absence(_: &Snapshot) -> &'static str {
        "no call has been seen"
    }

    fn details(&self, snapshot: &Snapshot, scope: &Scope) -> Option<Sheet> {
        let mut sheet = Sheet::new(strong(&self.name));
        sheet.add("calls", count(self.count));
        if self.returned > 0 {
            let [all, mean, max] = [self.total_ns, self.mean_ns(), self.max_ns].map(duration);
            sheet.add("host time", format!("{all}; {mean} a call, and {max} at most"));
        }
        sheet.add_all(
            "no return seen",
            Some(self.count - self.returned).filter(|it| *it > 0).map(count),
        );
        let failures =
            self.failures.iter().map(|(result, times)| format!("{} × {result}", count(*times)));
        sheet.pieces("errors", failures.map(|text| tinted(text, theme::BAD)));

        let is_own = |call: &&Call| call.name == self.name;
        let failed = scope.processes.iter().flat_map(|it| it.failures.iter()).map(|it| &it.call);
        let groups: [(_, Vec<&Call>); 3] = [
            ("open", snapshot.open.iter().filter(is_own).collect()),
            ("failed", failed.filter(is_own).collect()),
            ("latest", snapshot.recent.iter().rev().filter(is_own).collect()),
        ];
        for (label, calls) in groups {
            sheet.gap();
            let mut labels = RunningLabels::default();
            let calls = calls.into_iter().take(CALLS_IN_DETAIL);
            sheet.add_all(label, calls.map(|call| CallText::new(call, &mut labels)));
        }

        let mut sites = BTreeMap::new();
        for ((line, name, _), called) in scope.processes.iter().flat_map(|it| &it.call_sites.by_key)
        {
            if let Some(line) = line.filter(|_| *name == self.name) {
                *sites.entry(line).or_insert(0) += called.count;
            }
        }
        let mut sites = Vec::from_iter(sites);
        sites.sort_by_key(|(_, calls)| Reverse(*calls));
        let site = |(line, calls)| {
            format!("{} ({})", scope.model.stacks.line(line), counted(calls, "call"))
        };
        sheet.gap();
        sheet.add_all("called from", sites.into_iter().take(16).map(site));
        Some(sheet)
    }
}

fn is_named(function: &str, word: &str) -> bool {
    contains(function, word) || Class::of(function).name() == word
}

/// The result comes before the arguments, which are the first to be cut off.
fn latest_line(call: &Call) -> Pieces {
    let is_failure = call.interpret().is_failure();
    let result = call.failed().then(|| {
        tinted(format!(" = {}", call.outcome()), if is_failure { theme::BAD } else { theme::MUTED })
    });
    let kernel = call.launch.as_ref().and_then(|launch| launch.kernel.as_deref());
    let start = [
        muted(format!("{:9.3}  ", call.ts_ns as f64 / 1e9)),
        muted(format!("{:>7}  ", call.dur_ns.map_or("?".into(), duration))),
        tinted(&call.name, if is_failure { theme::BAD } else { theme::TEXT }),
    ];
    let subject = kernel.map_or_else(|| call.args.to_string(), readable);
    line(start.into_iter().chain(result).chain([muted(format!("  {subject}"))]))
}

/// Draws the latest calls, and takes their rows off the bottom of `area`.
pub fn draw_latest(buffer: &mut Buffer, area: &mut Rect, snapshot: &Snapshot, filter: &str) {
    let rows = usize::from(area.height) * 2 / 5;
    let inside = panel(buffer, take_bottom(area, rows), strong("Latest calls"));
    let filter = filter.to_lowercase();
    let is_shown = |call: &&Call| filter.split_whitespace().all(|word| is_named(&call.name, word));
    let open = snapshot.open.iter().filter(|call| call.ended.is_none()).filter(is_shown);
    let recent = snapshot.recent.iter().rev().filter(is_shown).map(latest_line);
    let lines = open.map(|call| open_line(call, snapshot)).chain(recent);
    let lines: Vec<_> = lines.take(inside.height.into()).collect();
    put_all(buffer, inside, lines.into_iter().rev());
}
