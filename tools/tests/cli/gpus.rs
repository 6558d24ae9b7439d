//! `-m cuda:N` and `perf --matrix`, on two GPUs that cannot reach each other.

use std::process::Command;

use crate::support::{Run, find, on_gpu};

fn apart(args: &str) -> Command {
    let mut command = on_gpu(args);
    let (gpus, access) = (("SIM_CUDA_GPUS", "2"), ("SIM_CUDA_PEER_ACCESS", "0"));
    command.envs([gpus, access, ("FERROLANE_SHARED_GPU", "own")]);
    command
}

#[test]
fn explain_and_perf_use_the_gpus_that_are_named() {
    for (memory, protocol) in
        [("cuda:1", "direct"), ("cuda:0,cuda:1", "staged"), ("cuda:1,cuda", "staged")]
    {
        let explanation = apart(&format!("explain -m {memory} --json")).exits(0).object();
        assert_eq!(find(&explanation["paths"], "op", "put")["protocol"], protocol, "{memory}");
        for alloc in ["library", "vmm"] {
            let args = format!("perf -m {memory} --alloc {alloc} -t put_bw -s 4k -n 2 -w 0 --json");
            let row = apart(&args).exits(0).object();
            assert!(row["protocol"] == protocol && row["verified"] == true, "{row}");
        }
    }
}

#[test]
fn a_missing_gpu_is_named() {
    for args in [
        "explain -m cuda:2",
        "explain --peer self -m cuda:0,cuda:2",
        "perf -m cuda:2,host",
        "perf -m cuda:0,cuda:2",
    ] {
        let said = apart(args).exits(1).stderr;
        assert!(said.contains("no GPU 2") && said.contains("sees 2"), "{args}: {said}");
    }
}

#[test]
fn the_matrix_has_every_pair() {
    let args = "perf --matrix -t put_bw,signal_lat -s 8 -n 2 -w 0";
    let rows = apart(&format!("{args} --json")).exits(0).objects();
    assert!(rows.len() == 8 && rows.iter().all(|row| row["verified"] == true), "{rows:?}");
    let puts = rows[..4]
        .iter()
        .map(|it| format!("{} {} {}", it["local_gpu"], it["remote_gpu"], it["protocol"]));
    assert_eq!(
        Vec::from_iter(puts),
        [r#"0 0 "direct""#, r#"0 1 "staged""#, r#"1 0 "staged""#, r#"1 1 "direct""#]
    );

    let text = apart("perf --matrix -s 4k -n 2 -w 0").exits(0).stdout;
    let protocols = text.split_whitespace().filter(|word| ["direct", "staged"].contains(word));
    assert_eq!(Vec::from_iter(protocols), ["direct", "staged", "staged", "direct"], "{text}");
}

#[test]
fn the_matrix_agrees_with_each_pair_alone() {
    let options = "-t get_lat,tag_lat -s 64k -n 2 -w 0 --json";
    for row in apart(&format!("perf --matrix {options}")).exits(0).objects() {
        let memory = format!("cuda:{},cuda:{}", row["local_gpu"], row["remote_gpu"]);
        let alone = apart(&format!("perf -m {memory} {options}")).exits(0).objects();
        let alone = alone.iter().find(|it| it["test"] == row["test"]).unwrap();
        assert_eq!(alone["protocol"], row["protocol"], "{row}");
    }
}

#[test]
fn the_drivers_own_staging_is_priced() {
    let explanation = apart("explain --peer self -m cuda:0,cuda:1 --json").exits(0).object();
    assert_eq!(find(&explanation["paths"], "op", "put")["cost"]["gb_s"], 25.0);
}

#[test]
fn strict_mode_marks_the_paths_that_it_forbids() {
    let explain = |memory: &str| {
        apart(&format!("explain -m {memory} --json")).env("FERROLANE_STRICT", "y").exits(0).stdout
    };
    assert!(explain("cuda:0,cuda:1").contains("fails, as FERROLANE_STRICT"));
    assert!(!explain("cuda:0").contains("FERROLANE_STRICT"));
}
