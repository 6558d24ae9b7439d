//! `info` and `explain`.

use crate::support::{Run, assert_keys, find, on_gpu, on_host};

#[test]
fn info_says_why_a_transport_is_unavailable() {
    let info = on_host("info --json").exits(0).object();
    assert_eq!(find(&info["transports"], "name", "shm")["available"], true);
    let cuda_ipc = find(&info["transports"], "name", "cuda_ipc");
    assert_eq!((&cuda_ipc["available"], &cuda_ipc["reason"]), (&false.into(), &"no_device".into()));

    let text = on_host("info").exits(0).stdout;
    assert!(
        text.lines().any(|line| line.contains("cuda_ipc") && line.contains("no_device")),
        "{text}"
    );
}

#[test]
fn info_lists_the_file_backends() {
    let info = on_host("info --json").env("FERROLANE_FILE_BACKEND", "posix").exits(0).object();
    let [posix, cufile] = ["posix", "cufile"].map(|it| find(&info["file_backends"], "name", it));
    assert_eq!((&posix["available"], &posix["memory"][0]), (&true.into(), &"host".into()));
    assert_eq!(cufile["reason"], "disabled");

    let text = on_host("info").exits(0).stdout;
    let state = |name| text.lines().find(|line| line.trim_start().starts_with(name)).unwrap();
    assert!(
        state("posix").contains("available") && !state("cufile").contains("available"),
        "{text}"
    );
}

#[test]
fn info_lists_each_gpu_once() {
    let info = on_gpu("info --json").env("SIM_CUDA_GPUS", "2").exits(0).object();
    assert_eq!(info["devices"].as_array().unwrap().len(), 2);
    assert_eq!(find(&info["mem_type"], "memory", "cuda")["chosen"], "cuda_copy");
}

#[test]
fn info_shows_settings_but_no_secret() {
    for args in ["info --config", "info --config --json"] {
        let settings = [("FERROLANE_TOKEN", "hunter2"), ("FERROLANE_TLS", "shm,self")];
        let text = on_host(args).envs(settings).exits(0).stdout;
        assert!(text.contains("shm,self") && !text.contains("hunter2"), "{text}");
    }
}

#[test]
fn explain_has_the_documented_keys() {
    for (peer, transport) in [("process", "shm"), ("self", "self")] {
        let explanation = on_host(&format!("explain --json --peer {peer}")).exits(0).object();
        assert_keys(&explanation, "mem_type paths rejected links");
        let put = find(&explanation["paths"], "op", "put");
        assert_keys(put, "op from to transport protocol cost encrypted");
        assert_keys(&put["cost"], "latency_ns piece_ns gb_s");
        assert_eq!(put["transport"], transport);
        assert_keys(&explanation["rejected"][0], "transport reason message");
    }
}

#[test]
fn explain_says_why_gpu_memory_has_no_path_without_a_gpu() {
    let explanation = on_host("explain -m cuda --json").exits(0).object();
    assert_eq!(find(&explanation["rejected"], "transport", "cuda_ipc")["reason"], "no_device");
    assert!(find(&explanation["mem_type"], "memory", "cuda")["chosen"].is_null());
    assert!(on_host("explain -m cuda").exits(0).stdout.contains("no_device"));
}

#[test]
fn explain_takes_the_gpu_if_there_is_one() {
    let explanation = on_gpu("explain --json").exits(0).object();
    assert_eq!(find(&explanation["paths"], "op", "put")["transport"], "cuda_ipc");
    let copier = find(&explanation["mem_type"], "memory", "cuda");
    assert_eq!(copier["chosen"], "cuda_copy");
    assert_eq!(find(&copier["rejected"], "transport", "cuda_ipc")["reason"], "no_host_memory");
}

#[test]
fn explain_prints_the_time_that_it_predicts() {
    let explanation = on_host("explain --json").exits(0).object();
    let send = find(&explanation["paths"], "op", "send");
    let [latency, rate] =
        ["latency_ns", "gb_s"].map(|it| send["predicted"][0][it].as_f64().unwrap());
    let expected = [0.0, send["to"].as_f64().unwrap()].map(|size| (latency + size / rate) / 1e3);

    let text = on_host("explain").exits(0).stdout;
    let row = text.lines().find(|line| line.trim_start().starts_with("send")).unwrap();
    let words = Vec::from_iter(row.split_whitespace().skip_while(|it| *it != "inline"));
    for (word, expected) in [words[1], words[3]].into_iter().zip(expected) {
        assert!((word.parse::<f64>().unwrap() / expected - 1.0).abs() < 0.01, "{row}: {expected}");
    }
}

#[test]
fn explain_asks_about_the_memory_of_an_allocator() {
    for (alloc, protocol) in [("library", "mapped"), ("malloc", "staged")] {
        let explanation =
            on_gpu(&format!("explain -m cuda,host --alloc {alloc} --json")).exits(0).object();
        assert_eq!(find(&explanation["paths"], "op", "put")["protocol"], protocol);
    }
}
