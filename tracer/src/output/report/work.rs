//! The part of the report about launches, graphs, copies and waiting.

use crate::event::Address;
use crate::model::copies::{Copied, Direction};
use crate::model::syncs::{Wait, Waited};
use crate::{model, text};
use schemars::JsonSchema;
use serde::Serialize;
use smol_str::SmolStr;
use std::cmp::Reverse;

#[derive(Serialize, JsonSchema)]
pub struct Kernel {
    /// Null stands for all the kernels whose name is not known.
    pub symbol: Option<SmolStr>,
    /// Demangled.
    pub name: Option<String>,
    /// Without namespaces and parameters.
    pub short_name: Option<String>,
    /// Successful launches outside a stream capture.
    pub launches: u64,
    /// Runs inside replayed graphs whose contents are known.
    pub graph_launches: u64,
    pub failed_launches: u64,
    /// Host-side time in the calls that `launches` counts. The percentiles are within 2%.
    pub total_ns: u64,
    pub p50_ns: Option<u64>,
    pub p99_ns: Option<u64>,
    pub module: Option<u64>,
    /// The first 64 distinct ones, the commonest first.
    pub shapes: Vec<Shape>,
    /// The first 64 distinct ones.
    pub streams: Vec<Stream>,
}

#[derive(Serialize, JsonSchema)]
pub struct Shape {
    pub grid: Option<[u32; 3]>,
    pub block: Option<[u32; 3]>,
    pub cluster: Option<[u32; 3]>,
    pub shared_bytes: Option<u64>,
    pub count: u64,
}

#[derive(Serialize, JsonSchema)]
pub struct Stream {
    pub stream: Option<Address>,
    /// For a thread's own default stream, `0x2`.
    pub tid: Option<u32>,
    pub context: Option<Address>,
    pub device: Option<u32>,
    /// Launches and runs inside graphs.
    pub count: u64,
}

#[derive(Serialize, JsonSchema)]
pub struct Graph {
    pub id: u64,
    pub replays: u64,
    /// Null if it was built before the attach, or what it runs cannot be known from the calls.
    pub kernels: Option<Vec<GraphKernel>>,
}

#[derive(Serialize, JsonSchema)]
pub struct GraphKernel {
    pub symbol: Option<SmolStr>,
    /// Runs in one replay.
    pub count: u64,
}

/// Successful, and outside graphs.
#[derive(Serialize, JsonSchema)]
pub struct Copies {
    pub direction: Direction,
    #[serde(flatten)]
    pub copied: Copied,
}

/// Host-side time blocked in one kind of synchronisation.
#[derive(Serialize, JsonSchema)]
pub struct Syncs {
    pub kind: Wait,
    #[serde(flatten)]
    pub waited: Waited,
}

pub fn kernels(process: &model::Process) -> Vec<Kernel> {
    let kernels = process.kernels.iter().map(|(symbol, kernel)| {
        let shapes = kernel.shapes.iter().map(|(it, count)| Shape {
            grid: it.grid,
            block: it.block,
            cluster: it.cluster,
            shared_bytes: it.shared_bytes,
            count: *count,
        });
        let mut shapes: Vec<Shape> = shapes.collect();
        shapes.sort_by_key(|shape| Reverse(shape.count));
        let stream = |it: &model::kernels::StreamUse| Stream {
            stream: it.stream.map(|stream| Address(stream.0)),
            tid: it.stream.and_then(|stream| stream.1),
            context: it.location.context.map(Address),
            device: it.location.device,
            count: it.runs,
        };
        Kernel {
            symbol: symbol.cloned(),
            name: symbol.map(|symbol| text::demangled(symbol)),
            short_name: symbol.map(|symbol| text::short_name(symbol)),
            launches: kernel.launches,
            graph_launches: kernel.graph_launches,
            failed_launches: kernel.failed_launches,
            total_ns: kernel.total_ns,
            p50_ns: kernel.durations.percentile(50),
            p99_ns: kernel.durations.percentile(99),
            module: kernel.module,
            shapes,
            streams: kernel.streams.iter().map(stream).collect(),
        }
    });
    let mut kernels: Vec<_> = kernels.collect();
    kernels.sort_by_key(|kernel| Reverse(kernel.launches.saturating_add(kernel.graph_launches)));
    kernels
}

pub fn graphs(process: &model::Process) -> Vec<Graph> {
    let graphs = process.graphs.executables.iter().map(|(id, executable)| {
        let kernels = executable.contents.kernels.iter();
        let kernels = kernels.map(|(id, count)| GraphKernel {
            symbol: process.kernels.symbol(*id).cloned(),
            count: *count,
        });
        Graph {
            id,
            replays: executable.replays,
            kernels: (!executable.contents.unsure).then(|| kernels.collect()),
        }
    });
    graphs.collect()
}

pub fn copies(process: &model::Process) -> Vec<Copies> {
    process
        .copies
        .0
        .iter()
        .map(|(direction, copied)| Copies { direction: *direction, copied: copied.clone() })
        .collect()
}

pub fn syncs(process: &model::Process) -> Vec<Syncs> {
    process
        .syncs
        .waited
        .iter()
        .map(|(kind, waited)| Syncs { kind: *kind, waited: waited.clone() })
        .collect()
}
