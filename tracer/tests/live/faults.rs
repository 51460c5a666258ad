//! What is read around a failure: the kernel that a fault left running, its arguments, and the
//! mappings behind a refused address.

use crate::common::{assert_has, column, verdicts};
use crate::rig::*;
use serde_json::{Value, json};

tests![
    the_kernel_at_fault_is_told_from_those_around_it,
    without_gpu_time_every_kernel_since_the_last_sync_is_suspected,
    a_launch_into_freed_memory_is_traced_to_its_argument,
    only_arguments_that_go_into_a_graph_are_recorded_in_a_healthy_run,
    a_list_of_arguments_is_followed_onto_the_next_page,
    a_refused_address_is_sought_in_the_model_and_the_mappings,
];

/// The pause lets a sample be taken after the fault, however busy the machine is.
const AMONG_OTHERS: &str = "quiet init load good.ptx get idle launch sync sleep 500 launch get fault \
                            launch get _Z4axpyPfi launch launch sync sleep 1500";

fn message(traced: &Traced) -> &str {
    traced.report["findings"][0]["message"].as_str().unwrap()
}

fn the_kernel_at_fault_is_told_from_those_around_it() -> Outcome {
    let traced = trace(&steps(AMONG_OTHERS));
    assert_eq!(verdicts(&traced.report), "sticky-error");
    assert_has(message(&traced), "the kernel fault failed with CUDA_ERROR_ILLEGAL_ADDRESS");
    let running = &traced.of_type("fault")[0]["running"];
    assert_eq!(column(running, "call_ns"), json!([traced.calls("cuLaunchKernel")[2]["ts_ns"]]));
    Ok(())
}

fn without_gpu_time_every_kernel_since_the_last_sync_is_suspected() -> Outcome {
    let traced = trace_with(&steps(AMONG_OTHERS), |gputrace| gputrace.arg("--no-gpu-time"));
    assert_has(message(&traced), "work on the GPU failed");
    assert_has(&traced.report["findings"][0]["evidence"].to_string(), "fault, idle (latest first)");
    Ok(())
}

fn a_launch_into_freed_memory_is_traced_to_its_argument() -> Outcome {
    let ptx = scratch().join("scale.ptx");
    let kernel = ".visible .entry scale(.param .u64 p) {\n st.global.u32 [%null], 1;\n}\n";
    std::fs::write(&ptx, format!(".version 7.0\n.target sm_52\n.address_size 64\n{kernel}"))
        .unwrap();
    let script = format!("quiet init load {} get scale alloc 4096 free launch sync", ptx.display());
    let traced = trace(&steps(&script));
    assert_has(message(&traced), "scale failed with CUDA_ERROR_ILLEGAL_ADDRESS; it points into");
    let address = traced.calls("cuMemAlloc_v2")[0]["args"]["dptr"].as_str().unwrap();
    let evidence = traced.report["findings"][0]["evidence"].to_string();
    assert_has(&evidence, &format!("argument 1: {address}"));
    // The program passes the address twice, but the kernel takes one argument.
    assert!(!evidence.contains("argument 2"), "{evidence}");
    Ok(())
}

fn only_arguments_that_go_into_a_graph_are_recorded_in_a_healthy_run() -> Outcome {
    let script = "quiet init load good.ptx get _Z4axpyPfi alloc 4096 stream launch begin-capture \
                  launch end-capture launch sync";
    let traced = trace(&steps(script));
    let recorded = Value::from_iter(traced.of_type("kernel_arguments").into_iter().cloned());
    assert_eq!(column(&recorded, "ts_ns"), json!([traced.calls("cuLaunchKernel")[1]["ts_ns"]]));
    assert_eq!(recorded[0]["words"][0], traced.calls("cuMemAlloc_v2")[0]["args"]["dptr"]);
    Ok(())
}

fn a_list_of_arguments_is_followed_onto_the_next_page() -> Outcome {
    let script = "quiet init load good.ptx get _Z4axpyPfi alloc 4096 stream begin-capture \
                  launch-across-pages end-capture";
    let traced = trace(&steps(script));
    let first = traced.calls("cuMemAlloc_v2")[0]["args"]["dptr"].as_str().unwrap();
    let second = format!("{:#x}", u64::from_str_radix(&first[2..], 16).unwrap() + 256);
    assert_eq!(traced.of_type("kernel_arguments")[0]["words"], json!([first, second]));
    Ok(())
}

fn a_refused_address_is_sought_in_the_model_and_the_mappings() -> Outcome {
    let traced = trace(&steps("quiet init alloc 40960 free clear 64"));
    assert_eq!(verdicts(&traced.report), "stale-handle");
    assert_has(message(&traced), "freed");
    let detail = traced.of_type("detail")[0];
    assert_eq!(detail["ts_ns"], traced.calls("cuMemsetD8_v2")[0]["ts_ns"]);
    assert!(detail["mappings"].is_array(), "{detail}");
    Ok(())
}
