//! Arguments, results and kernel names.

use crate::common::{assert_has, column, in_tests, json_lines, run};
use crate::rig::*;
use serde_json::json;
use std::process::Command;

tests![
    the_stand_in_is_traced_as_it_expects,
    the_real_libcuda_is_traced_as_it_expects,
    the_real_libamdhip64_is_traced_as_it_expects,
    an_export_newer_than_the_table_has_name_result_and_duration,
    kernels_loaded_before_the_attach_are_named,
    a_handle_that_is_used_again_gets_its_new_name,
    a_very_long_name_is_whole,
    choosing_only_launches_keeps_their_names,
    the_demo_is_rebuilt_from_link_to_launch,
    text_from_the_target_stays_text,
];

fn assert_as_expected(traced: &Traced) {
    assert_eq!(traced.finished.status, 0, "{}", traced.finished.stderr);
    let expected = json_lines(&traced.finished.stdout);
    assert_eq!(json!(traced.call_names()), column(&json!(expected), "name"));
    for (call, expected) in traced.of_type("call").iter().zip(expected) {
        assert_eq!(
            json!({"name": call["name"], "code": call["code"], "args": call["args"]}),
            expected
        );
        assert!(call["result"].is_string() && call["dur_ns"].is_u64(), "{call}");
    }
}

fn the_stand_in_is_traced_as_it_expects() -> Outcome {
    let traced = trace_with(&[built("expect_cuda")], |it| it.args(["--calls", "all"]));
    assert_as_expected(&traced);
    for name in std::fs::read_to_string(in_tests("fixtures/commonly-wrapped.txt")).unwrap().lines()
    {
        assert!(traced.call_names().contains(&name), "{name} was not called");
    }
    let launch = |name| traced.calls(name)[0]["launch"].clone();
    let stream = &traced.calls("cuStreamCreate")[0]["args"]["phStream"];
    let idle = |grid, block, bytes, stream| json!({"kernel": "idle", "grid": grid, "block": block, "shared_bytes": bytes, "stream": stream});
    assert_eq!(launch("cuLaunchKernel"), idle([2, 3, 4], [5, 6, 7], 8, stream.clone()));
    let mut clustered = idle([8, 3, 2], [16, 4, 2], 512, stream.clone());
    clustered["cluster"] = json!([2, 1, 1]);
    assert_eq!(launch("cuLaunchKernelEx"), clustered);
    assert_eq!(launch("cuLaunchGrid"), idle([5, 6, 1], [8, 4, 2], 96, json!("0x0")));

    let on_real_gpu = crate::common::events(&in_tests("fixtures/recordings/expect.jsonl.zst"));
    let real_codes: Vec<_> = on_real_gpu
        .iter()
        .filter(|event| event["type"] == "call")
        .map(|call| &call["code"])
        .collect();
    assert_eq!(
        traced.of_type("call").iter().map(|call| &call["code"]).collect::<Vec<_>>(),
        real_codes
    );
    Ok(())
}

fn the_real_libcuda_is_traced_as_it_expects() -> Outcome {
    let driver = need_installed("GPUTRACE_TEST_DRIVER")?;
    let traced = trace_with(&[built("expect_cuda")], |it| {
        it.args(["--calls", "all"]).env("LD_LIBRARY_PATH", driver)
    });
    assert_as_expected(&traced);
    assert_eq!(traced.of_type("library")[0]["version"], "595.45.04");
    assert_eq!(traced.calls("cuDriverGetVersion")[0]["args"]["driverVersion"], 13020);
    Ok(())
}

fn the_real_libamdhip64_is_traced_as_it_expects() -> Outcome {
    if !run(Command::new("/sbin/ldconfig").arg("-p")).stdout.contains("libamdhip64.so.5 ") {
        return Err(Missing("needs Debian's libamdhip64-5".into()));
    }
    let traced = trace(&[built("expect_hip"), "libamdhip64.so.5".into()]);
    assert_as_expected(&traced);
    assert_eq!(traced.calls("hipGetDeviceCount")[0]["result"], "hipErrorNoDevice");
    assert_eq!(traced.calls("hipLaunchKernel")[0]["launch"]["block"], json!([5, 6, 7]));
    Ok(())
}

fn an_export_newer_than_the_table_has_name_result_and_duration() -> Outcome {
    let source = "int cuTeleport_v9(void) { return 801; } int cuInvent(void) { return 123456; } int helper(void) { return 0; }";
    let library = compile("libcuda.so.9", source, &["-shared", "-fPIC"]);
    let traced = trace(&[
        built("open_late"),
        library,
        "cuTeleport_v9".into(),
        "cuInvent".into(),
        "helper".into(),
    ]);
    let calls = json!(traced.of_type("call"));
    assert_eq!(column(&calls, "name"), json!(["cuTeleport_v9", "cuInvent"]));
    assert_eq!(column(&calls, "code"), json!([801, 123456]));
    assert_eq!(column(&calls, "result"), json!(["CUDA_ERROR_NOT_SUPPORTED", null]));
    assert!(calls[0]["dur_ns"].is_u64());
    Ok(())
}

fn launches_after_attach(before: &str, after: &str) -> Traced {
    let mut target = Running::steps(&format!("init {before} ready {after} ready"));
    let attached = Attached::to(&target, &[]);
    target.go_on();
    attached.await_event("cuLaunchKernel");
    target.go_on();
    attached.finish()
}

fn kernels_loaded_before_the_attach_are_named() -> Outcome {
    let traced = launches_after_attach("load good.ptx get _Z4axpyPfi", "repeat 3 launch end");
    let process = traced.process();
    assert_eq!((&process["attached_late"], &process["modules"]), (&json!(true), &json!([])));
    assert_eq!(column(&process["kernels"], "name"), json!(["axpy(float*, int)"]));
    assert_eq!(process["kernels"][0]["launches"], 3);
    Ok(())
}

fn a_handle_that_is_used_again_gets_its_new_name() -> Outcome {
    let traced = launches_after_attach(
        "load good.ptx get idle",
        "launch unload load other.ptx get other launch unload launch",
    );
    let launches = json!(traced.calls("cuLaunchKernel"));
    assert_eq!(launches[0]["args"]["f"], launches[1]["args"]["f"]);
    assert_eq!(column(&column(&launches, "launch"), "kernel"), json!(["idle", "other", null]));
    Ok(())
}

fn a_very_long_name_is_whole() -> Outcome {
    let (name, ptx) = ("k".repeat(20_000) + "end", scratch().join("long.ptx"));
    std::fs::write(
        &ptx,
        std::fs::read_to_string(in_tests("fixtures/images/other.ptx"))
            .unwrap()
            .replace("other", &name),
    )
    .unwrap();
    let load = format!("load {} get {name}", ptx.display());
    for traced in
        [trace(&steps(&format!("init {load} launch"))), launches_after_attach(&load, "launch")]
    {
        assert_eq!(column(&traced.process()["kernels"], "symbol"), json!([name]));
    }
    Ok(())
}

fn choosing_only_launches_keeps_their_names() -> Outcome {
    let traced = trace_with(&steps("init load good.ptx get idle alloc 64 launch"), |it| {
        it.args(["--calls", "launch"])
    });
    assert_eq!(traced.call_names(), ["cuLaunchKernel"]);
    assert_eq!(traced.process()["kernels"][0]["symbol"], "idle");
    assert_eq!(
        traced.process()["memory"],
        json!(null),
        "allocations were not traced, so they are not zero"
    );
    Ok(())
}

fn the_demo_is_rebuilt_from_link_to_launch() -> Outcome {
    let traced = trace(&[built("demo")]);
    let process = traced.process();
    let (link, modules) = (&process["links"][0], &process["modules"]);
    assert_eq!(column(&link["inputs"], "name"), json!(["fill.ptx", "mark.ptx"]));
    assert_eq!(column(modules, "state"), json!(["loaded", "failed"]));
    assert_eq!(column(modules, "link"), json!([link["id"], null]));
    assert_eq!(modules[0]["image"]["sha256"], link["output"]["sha256"]);
    assert_eq!(modules[1]["image"]["sha256"], link["inputs"][0]["image"]["sha256"]);
    assert_eq!(
        (&process["kernels"][0]["module"], &process["kernels"][0]["launches"]),
        (&modules[0]["id"], &json!(3))
    );
    assert_eq!(process["memory"]["device"], json!({"live_bytes": 1 << 20, "peak_bytes": 17 << 20}));
    assert_eq!(process["devices"][0]["index"], 0);
    Ok(())
}

fn text_from_the_target_stays_text() -> Outcome {
    let hostile = "a\x1b[2J\u{9b}\u{202e}\"b";
    let traced = trace_with(
        &steps(&format!("init load good.ptx get {hostile} load-file {hostile}")),
        |it| it.arg("--text"),
    );
    assert_eq!(traced.calls("cuModuleGetFunction")[0]["args"]["name"], hostile);
    assert_has(&traced.finished.stderr, r#"name="a\u{1b}[2J\u{9b}\u{202e}\"b""#);
    for output in [&traced.finished.stderr, &std::fs::read_to_string(&traced.recording).unwrap()] {
        assert!(!output.contains(['\x1b', '\u{9b}', '\u{202e}']), "{output}");
    }
    Ok(())
}
