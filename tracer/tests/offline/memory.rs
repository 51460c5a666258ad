//! The memory model, fed calls in the order in which they would complete.

use crate::script::call;
use gputrace::model::Model;
use gputrace::model::memory::Kind;
use proptest::prelude::*;
use serde_json::{Value, json};

/// Live and peak device memory after each of these calls, made one after another.
fn levels(calls: &[(&str, Value)]) -> Vec<(u64, u64)> {
    let mut model = Model::default();
    let level = |(time, (name, args)): (u64, &(&str, Value))| {
        model.apply(&call(name, 2 * time, 2 * time + 1, args.clone()));
        device_memory(&model)
    };
    (0..).zip(calls).map(level).collect()
}

fn device_memory(model: &Model) -> (u64, u64) {
    let gauge = model.processes().next().unwrap().memory.total.of(Kind::Device);
    (gauge.live(), gauge.peak())
}

#[test]
fn physical_memory_lives_until_released_and_unmapped() {
    let map = |at| ("cuMemMap", json!({"ptr": at, "size": 64, "handle": "0xa"}));
    let unmap = |at| ("cuMemUnmap", json!({"ptr": at, "size": 64}));
    let prop = json!({"location": {"type": "CU_MEM_LOCATION_TYPE_DEVICE", "id": 0}});
    let create = ("cuMemCreate", json!({"handle": "0xa", "size": 64, "prop": prop}));
    let live: Vec<_> = levels(&[
        create,
        map("0x100"),
        map("0x200"),
        ("cuMemRelease", json!({"handle": "0xa"})),
        unmap("0x100"),
        unmap("0x200"),
    ]);
    assert_eq!(live, [(64, 64), (64, 64), (64, 64), (64, 64), (64, 64), (0, 64)]);
}

#[test]
fn destroying_a_context_frees_all_but_pool_memory() {
    let live = levels(&[
        ("cuCtxCreate_v2", json!({"pctx": "0xc", "dev": 0})),
        (
            "cuMemAllocPitch_v2",
            json!({"dptr": "0x1", "pPitch": 512, "WidthInBytes": 100, "Height": 2}),
        ),
        ("cuMemAllocAsync", json!({"dptr": "0x2", "bytesize": 6, "hStream": "0x0"})),
        ("cuMemFree_v2", json!({"dptr": "0x999"})),
        ("cuCtxDestroy_v2", json!({"ctx": "0xc"})),
    ]);
    assert_eq!(live, [(0, 0), (1024, 1024), (1030, 1030), (1030, 1030), (6, 1030)]);
}

#[test]
fn an_array_has_the_size_of_its_description() {
    let array = |handle, format| json!({"pHandle": handle, "pAllocateArray": {"Width": 10, "Height": 3, "Format": format, "NumChannels": 2}});
    let live = levels(&[
        ("cuArrayCreate_v2", array("0x1", "CU_AD_FORMAT_FLOAT")),
        ("cuArrayCreate_v2", array("0x2", "CU_AD_FORMAT_BC1_UNORM")),
        ("cuIpcOpenMemHandle_v2", json!({"pdptr": "0x3"})),
        ("cuIpcCloseMemHandle", json!({"dptr": "0x3"})),
        ("cuArrayDestroy", json!({"hArray": "0x1"})),
    ]);
    assert_eq!(live, [(240, 240), (240, 240), (240, 240), (240, 240), (0, 240)]);
}

proptest! {
    #![proptest_config(crate::seeded(300))]

    /// Each step frees an address if it is live, and otherwise allocates it. A free takes effect at
    /// its entry and returns later, perhaps after another thread has been given the address.
    #[test]
    fn the_model_agrees_with_a_naive_one(steps in prop::collection::vec((1u64..6, 1u64..1000, 0u64..80), 1..200)) {
        let (mut live, mut peak) = (std::collections::HashMap::new(), 0);
        let mut calls = Vec::new();
        for (now, (address, bytes, duration)) in (100..).step_by(10).zip(steps) {
            let dptr = format!("{address:#x}");
            if live.remove(&address).is_some() {
                calls.push((now + duration, call("cuMemFree_v2", now, now + duration, json!({"dptr": dptr}))));
            } else {
                live.insert(address, bytes);
                calls.push((now, call("cuMemAlloc_v2", now - duration, now, json!({"dptr": dptr, "bytesize": bytes}))));
            }
            peak = peak.max(live.values().sum());
        }
        calls.sort_by_key(|(returned_ns, _)| *returned_ns);
        let mut model = Model::default();
        calls.iter().for_each(|(_, call)| model.apply(call));
        prop_assert_eq!(device_memory(&model), (live.values().sum(), peak));
    }
}
