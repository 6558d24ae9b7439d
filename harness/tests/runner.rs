//! The harness's own promises. Most are about cases that go wrong, so this binary has a second set
//! of cases, the samples, and checks what a run of each one reports.

use std::{
    env, fs,
    io::{Read, Write, pipe},
    os::fd::OwnedFd,
    process::{self, Command, ExitCode},
    thread,
    time::Duration,
};

use ferrolane_harness::{
    AREA, Fd, GUARD, Launch, Outcome, Peer, Shadow, Suite, cases, eventually, fail, pattern,
    rounds, skip, warnings,
};

const SAMPLES: &str = "HARNESS_SAMPLES";

/// A name, a body, and what its report must say.
type Sample = (&'static str, fn() -> Outcome, &'static [&'static str]);

const FAILED: &str = "0 passed; 1 failed";
const PASSED: &str = "1 passed; 0 failed";

const ALL_SAMPLES: &[Sample] = &[
    ("a_skip", || skip("no moon"), &["ignored (no moon)", "0 passed; 0 failed; 1 ignored"]),
    ("an_error", || Ok(fs::remove_dir("")?), &[FAILED, "runner.rs:", "FERROLANE_TEST_SEED=7"]),
    ("a_crash", || process::abort(), &[FAILED, "SIGABRT"]),
    ("an_early_exit", || process::exit(0), &[FAILED, "left before"]),
    ("a_caught_panic", panic_on_a_thread, &[FAILED, "hidden"]),
    ("a_warning", || warn(&mut (), ()), &[FAILED, "unexpected warning in the case: slow"]),
    ("a_warning_of_a_killed_peer", warn_and_die, &[FAILED, "unexpected warning in peer 1"]),
    ("an_expected_warning", || expect_one_of(1), &[PASSED]),
    ("a_repeated_warning", || expect_one_of(2), &[FAILED, "unexpected warning"]),
    ("an_allowed_warning", || expect_one_of(3).map(|()| warnings::allow("slow")), &[PASSED]),
    ("an_error_in_a_peer", || peer()?.call((), |(), ()| fail("odd")), &[FAILED, "in peer 1"]),
    ("a_crash_in_a_peers_destructor", crash_on_drop, &[FAILED, "peer 1 ended with"]),
    ("a_damaged_guard", damage_a_guard, &[FAILED, "the guard after it has 1 wrong"]),
];

fn peer() -> Outcome<Peer<()>> {
    Launch::new().spawn((), Ok)
}

fn panic_on_a_thread() -> Outcome {
    assert!(thread::spawn(|| panic!("hidden")).join().is_err());
    Ok(())
}

fn warn((): &mut (), (): ()) -> Outcome {
    tracing::warn!("slow");
    Ok(())
}

fn warn_and_die() -> Outcome {
    let mut peer = peer()?;
    peer.call((), warn)?;
    peer.kill()
}

fn expect_one_of(count: usize) -> Outcome {
    let mut peer = peer()?;
    (0..count).try_for_each(|_| peer.call((), warn))?;
    assert_eq!(warnings::expect("slow")?.process, peer.name());
    Ok(())
}

fn crash_on_drop() -> Outcome {
    struct Crash;
    impl Drop for Crash {
        fn drop(&mut self) {
            process::abort();
        }
    }
    Launch::new().spawn((), |()| Ok(Crash)).map(drop)
}

fn damage_a_guard() -> Outcome {
    let shadow = Shadow::new(100);
    let mut memory = shadow.with_guards().to_vec();
    memory[GUARD + 100] ^= 1;
    shadow.check("it", &memory)
}

fn hang_with_a_stopped_peer() -> Outcome {
    let mut peer = peer()?;
    peer.stop()?;
    println!("pid {} ", peer.pid());
    peer.call((), |(), ()| Ok(()))
}

fn print_patterns() -> Outcome {
    let (first, second) = (pattern(8), pattern(8));
    assert_ne!(first, second);
    fail(format!("<{first:?}>"))
}

fn samples(suite: &mut Suite) {
    for (name, body, _) in ALL_SAMPLES {
        suite.case(name, body);
    }
    cases!(suite, [hang_with_a_stopped_peer].timeout(Duration::from_secs(3)));
    cases!(suite, [print_patterns]);
    suite.case("several_gpus", || Ok(())).simulated(2);
}

fn report(sample: &str, environment: &[(&str, &str)]) -> Outcome<String> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["--exact", sample]).env_clear().env(SAMPLES, "y").env("FERROLANE_TEST_SEED", "7");
    let output = command.envs(environment.iter().copied()).output()?;
    let report = String::from_utf8([output.stdout, output.stderr].concat())?;
    println!("{report}");
    assert_eq!(output.status.success(), report.contains("; 0 failed"));
    Ok(report)
}

fn between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    text.split_once(start).and_then(|(_, rest)| rest.split_once(end)).expect("it is there").0
}

fn the_watchdog_leaves_no_process_behind() -> Outcome {
    let report = report("hang_with_a_stopped_peer", &[])?;
    assert!(report.contains("the watchdog ended the case"));
    let status = format!("/proc/{}/status", between(&report, "| pid ", " "));
    eventually("the peer is dead", || {
        Ok(fs::read_to_string(&status).map_or(true, |status| status.contains("State:\tZ")))
    })
}

fn the_seed_decides_the_patterns() -> Outcome {
    let drawn = |seed| -> Outcome<String> {
        let report = report("print_patterns", &[("FERROLANE_TEST_SEED", seed)])?;
        Ok(between(&report, "<", ">").to_owned())
    };
    assert_eq!(drawn("1")?, drawn(" 1\n")?);
    assert_ne!(drawn("1")?, drawn("2")?);
    Ok(())
}

fn a_real_run_skips_what_needs_the_simulator() -> Outcome {
    let run = |gpu| report("several_gpus", &[("FERROLANE_TEST_GPU", gpu)]);
    assert!(run("Real ")?.contains("ignored (it needs the simulated driver)"));
    assert!(run("yes")?.contains("must be `real` or `sim`"));
    Ok(())
}

fn a_peer_has_its_own_environment_and_takes_descriptors() -> Outcome {
    let launch = Launch::new().set("tls", "tcp");
    let mut peer = launch.spawn((), |()| Ok(env::var("FERROLANE_TLS")?))?;
    assert_ne!(peer.pid(), process::id());
    peer.stop()?;
    let (mut reader, writer) = pipe()?;
    let reply = peer.start(Fd(OwnedFd::from(writer).into()), |tls, Fd(writer)| {
        Ok(fs::File::from(writer.try_clone()?).write_all(tls.as_bytes())?)
    })?;
    peer.resume()?;
    reply.wait()?;
    let mut text = String::new();
    reader.read_to_string(&mut text)?;
    assert_eq!(text, "tcp");
    Ok(())
}

fn no_round_touches_a_byte_twice() -> Outcome {
    for round in rounds() {
        let mut touched = [vec![false; AREA], vec![false; AREA]];
        for span in round.shapes.iter().flat_map(|shape| shape.layout().spans()) {
            for (side, offset) in touched.iter_mut().zip([span.local, span.remote]) {
                let bytes = &mut side[offset..][..span.len];
                assert!(!bytes.contains(&true), "{}", round.name);
                bytes.fill(true);
            }
        }
    }
    Ok(())
}

fn checks(suite: &mut Suite) {
    for (name, _, words) in ALL_SAMPLES {
        suite.case(format!("reports_{name}"), move || {
            let report = report(name, &[])?;
            words.iter().for_each(|word| assert!(report.contains(word), "no `{word}`"));
            Ok(())
        });
    }
    cases!(
        suite,
        [
            the_watchdog_leaves_no_process_behind,
            the_seed_decides_the_patterns,
            a_real_run_skips_what_needs_the_simulator,
            a_peer_has_its_own_environment_and_takes_descriptors,
            no_round_touches_a_byte_twice,
        ]
    );
}

fn main() -> ExitCode {
    ferrolane_harness::main(if env::var_os(SAMPLES).is_some() { samples } else { checks })
}
