//! A simulated job: one communicator, and a recording for each rank.

use crate::edited::{Folder, invoke};
use serde_json::{Value, json};

pub const MS: u64 = 1_000_000;
pub const UNIQUE_ID: &str = "5ec2e7c0a80001";

#[derive(Clone)]
pub struct Rank {
    pub number: u32,
    pub now_ns: u64,
    /// How far its host's clock is ahead.
    pub clock_ms: u32,
    pub host: String,
    events: Vec<Value>,
}

pub struct Job {
    pub ranks: Vec<Rank>,
}

fn overridden(mut value: Value, changes: Value) -> Value {
    value.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    value
}

impl Rank {
    fn new(number: u32, host: String) -> Self {
        let mut rank = Self { number, now_ns: 0, clock_ms: 0, host, events: Vec::new() };
        rank.event(json!({"type": "process", "change": "attach", "command": ["train"]}));
        rank
    }

    pub fn event(&mut self, event: Value) {
        self.events
            .push(overridden(json!({"ts_ns": self.now_ns, "pid": 100 + self.number}), event));
        self.now_ns += 1000;
    }

    /// `args` and `more` override those of a successful all-reduce.
    pub fn call_with(&mut self, name: &str, args: Value, more: Value) {
        let usual =
            json!({"comm": "0xc0", "count": 1024, "datatype": "ncclFloat32", "op": "ncclSum"});
        let api = if name.starts_with("nccl") { "nccl" } else { "cuda" };
        let call = json!({
            "type": "call", "dur_ns": 1000, "tid": 100 + self.number, "api": api, "name": name,
            "args": overridden(usual, args), "code": 0,
        });
        self.event(overridden(call, more));
    }

    pub fn call(&mut self, name: &str, args: Value) {
        self.call_with(name, args, json!({}));
    }

    pub fn all_reduce(&mut self) {
        self.call("ncclAllReduce", json!({}));
    }

    pub fn wait_until(&mut self, end_ns: u64) {
        self.call_with("cuCtxSynchronize", json!({}), json!({"dur_ns": end_ns - self.now_ns}));
        self.now_ns = end_ns;
    }

    pub fn hang(&mut self) {
        let open = json!({"type": "open", "dur_ns": null, "code": null});
        self.call_with("cuCtxSynchronize", json!({}), open);
    }

    pub fn idle_at(&mut self, function: &str, line: u32) {
        let frame = json!({"function": function, "file": "data.py", "line": line});
        self.event(json!({"type": "stack", "id": 1, "frames": [frame], "cut": false}));
        self.event(json!({
            "type": "idle_sample", "tid": 100 + self.number, "weight_ns": MS, "brief": false, "stack": 1,
        }));
    }

    /// A look at a rank that is in `call`, with the library's counts of all-reduces and reduces.
    pub fn look(&mut self, call: Option<&str>, all_reduce: u64, reduce: u64) {
        let launched = json!({
            "broadcast": 2, "reduce": reduce, "all_gather": 0, "reduce_scatter": 0,
            "all_reduce": all_reduce,
        });
        self.event(json!({
            "type": "communicator", "api": "nccl", "handle": "0xc0", "id": "0xabcd",
            "rank": self.number, "size": 3, "launched": launched,
        }));
        let calls = Vec::from_iter(call.map(|name| json!({"api": "cuda", "name": name})));
        let threads = json!([{"tid": 100 + self.number, "calls": calls}]);
        self.event(
            json!({"type": "snapshot", "dur_ns": 0, "threads": threads, "omitted_threads": 0}),
        );
    }

    pub fn recording(&self) -> String {
        let start = json!({
            "type": "start", "format": 1, "version": "0", "kernel": "", "host": self.host,
            "time": format!("2026-01-01T00:00:00.{:03}Z", self.clock_ms),
            "options": {"mode": "attach", "calls": "default", "images": "failed"},
        });
        let count = |kind: &str| self.events.iter().filter(|event| event["type"] == kind).count();
        let end = json!({"type": "end", "ts_ns": self.now_ns, "calls": count("call"), "lost": count("lost")});
        [&start].into_iter().chain(&self.events).chain([&end]).map(|it| format!("{it}\n")).collect()
    }
}

impl Job {
    /// Each rank is on a host of its own.
    pub fn from_start(size: u32) -> Self {
        let rank = |number| {
            let mut rank = Rank::new(number, format!("node{number}"));
            rank.call(
                "ncclCommInitRank",
                json!({"nranks": size, "commId": UNIQUE_ID, "rank": number}),
            );
            rank
        };
        Self { ranks: (0..size).map(rank).collect() }
    }

    /// All ranks are on one host, and were attached to late.
    pub fn mid_run(size: u32) -> Self {
        let rank = |number| {
            let mut rank = Rank::new(number, "node".into());
            rank.event(json!({
                "type": "communicator", "api": "nccl", "handle": "0xc0", "id": "0xabcd",
                "rank": number, "size": size,
            }));
            rank
        };
        Self { ranks: (0..size).map(rank).collect() }
    }

    fn latest_ns(&self) -> u64 {
        self.ranks.iter().map(|rank| rank.now_ns).max().unwrap()
    }

    /// In each step a rank works, calls an all-reduce, and waits until all have.
    pub fn steps(&mut self, count: u32, extra_work_ns: impl Fn(u32) -> u64) {
        for _ in 0..count {
            for rank in &mut self.ranks {
                rank.now_ns += 10 * MS + extra_work_ns(rank.number);
                rank.all_reduce();
            }
            let end_ns = self.latest_ns() + MS;
            self.ranks.iter_mut().for_each(|rank| rank.wait_until(end_ns));
        }
    }

    pub fn pass(&mut self, ms: u64) {
        let now_ns = self.latest_ns() + ms * MS;
        self.ranks.iter_mut().for_each(|rank| rank.now_ns = now_ns);
    }

    pub fn report(&self) -> Value {
        let folder = Folder::new();
        let write = |(index, rank): (usize, &Rank)| {
            folder.write(&format!("{index}.jsonl"), rank.recording())
        };
        let files: Vec<String> = self.ranks.iter().enumerate().map(write).collect();
        let mut arguments = vec!["report", "--json"];
        arguments.extend(files.iter().map(String::as_str));
        invoke(&arguments).ok().json()
    }
}
