//! One number of one process, beside what it is compared with.

use super::sites::SiteFigure;
use crate::text;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Count,
    Bytes,
    Nanoseconds,
}

/// What a figure is about, in the order in which figures are shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Total,
    Finding,
    /// The time of a kernel on the GPU.
    KernelTime,
    /// That of the graphs that hold the same kernels.
    GraphTime,
    /// The launches of a kernel.
    Kernel,
    Call,
}

impl Kind {
    /// As in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Total => "total",
            Self::Finding => "finding",
            Self::KernelTime => "kernel_time",
            Self::GraphTime => "graph_time",
            Self::Kernel => "kernel",
            Self::Call => "call",
        }
    }

    pub fn is_of_kernel(self) -> bool {
        matches!(self, Self::Kernel | Self::KernelTime)
    }
}

#[derive(Serialize)]
pub struct Figure {
    /// The rank and role of the process.
    pub process: String,
    pub kind: Kind,
    /// A key of `[max]`, a rule, a kernel's short name, a function, or a budget's glob.
    pub name: String,
    /// What the findings say, or a kernel's whole name.
    pub detail: Option<String>,
    pub unit: Unit,
    /// Null if the limit is a budget's.
    pub old: Option<u64>,
    pub new: u64,
    /// Of a time on the GPU: how far sampling can have moved `new`, or its distance from `old`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<u64>,
    /// Null in a diff.
    pub limit: Option<u64>,
    /// The lines that account for it, or for its change; the largest first.
    pub sites: Vec<SiteFigure>,
    /// The `name` of the breach that has the same cause, and stands for this one.
    pub follows: Option<String>,
}

impl Figure {
    pub fn new(process: &str, kind: Kind, name: &str, new: u64) -> Self {
        Self {
            process: process.to_owned(),
            kind,
            name: name.to_owned(),
            detail: None,
            unit: Unit::Count,
            old: None,
            new,
            error: None,
            limit: None,
            sites: Vec::new(),
            follows: None,
        }
    }

    pub fn is_breach(&self) -> bool {
        self.limit.is_some_and(|limit| self.new > limit)
    }

    /// How large the change is, for sorting. Totals have different units, so they go by the factor.
    pub fn size(&self) -> u64 {
        let from = self.old.or(self.limit).unwrap_or(0);
        let change = from.abs_diff(self.new);
        match self.kind {
            Kind::Total => (change as f64 / from.max(self.new).max(1) as f64 * 1e9) as u64,
            _ => change,
        }
    }

    /// What it is about, such as "kernel add<float>".
    pub fn subject(&self) -> String {
        let name = text::shortened(&self.name, 120);
        let kernel = || text::shortened(&text::simplified(&self.name), 120);
        match (self.kind, &self.detail) {
            (Kind::Total, Some(causes)) => format!("{name}: {causes}"),
            (Kind::Total, None) => name,
            (Kind::Finding, Some(message)) => format!("finding {name}: {message}"),
            (Kind::Finding, None) => format!("finding {name}"),
            (Kind::Kernel, Some(_)) => format!("kernel {}", kernel()),
            (Kind::Kernel, None) => format!("kernel {name}"),
            (Kind::KernelTime, _) => format!("GPU time of kernel {}", kernel()),
            (Kind::GraphTime, _) => format!("GPU time of {name}"),
            (Kind::Call, _) => format!("call {name}"),
        }
    }

    /// The old figure, the new one, the change, the limit, and the excess.
    pub fn cells(&self) -> [String; 5] {
        let [old, new, change] = self.unit.cells(self.old, self.new);
        let excess =
            self.limit.filter(|_| self.old.is_none()).map(|it| self.new.saturating_sub(it));
        let [limit, excess] =
            [self.limit, excess].map(|it| it.map(|it| self.unit.show(it)).unwrap_or_default());
        [old, new, change, limit, excess]
    }
}

impl Unit {
    pub fn show(self, amount: u64) -> String {
        match self {
            Self::Count => amount.to_string(),
            Self::Bytes => text::bytes(amount),
            Self::Nanoseconds => text::duration(amount),
        }
    }

    /// The old figure, the new one, and the change.
    pub fn cells(self, old: Option<u64>, new: u64) -> [String; 3] {
        let change = old.map(|old| {
            let sign = if new < old { '-' } else { '+' };
            let percent = old.abs_diff(new) as f64 * 100.0 / old as f64;
            let share = if old > 0 {
                format!(" ({sign}{percent:.0$}%)", usize::from(percent < 10.0))
            } else {
                String::new()
            };
            format!("{sign}{}{share}", self.show(old.abs_diff(new)))
        });
        [
            old.map(|old| self.show(old)).unwrap_or_default(),
            self.show(new),
            change.unwrap_or_default(),
        ]
    }
}

/// Sorts each process's figures by kind, and then the largest first.
pub fn sort(figures: &mut [Figure]) {
    for of_process in figures.chunk_by_mut(|a, b| a.process == b.process) {
        of_process
            .sort_by_cached_key(|it| (it.kind, std::cmp::Reverse(it.size()), it.name.clone()));
    }
}
