//! The grammar of `FERROLANE_TLS`.

use std::collections::BTreeSet;

use ferrolane::{Context, ErrorKind, MemoryType::Host, Protocol, Reason};
use ferrolane_harness::{Kind, Launch, Mock, Outcome, Pair, Suite, assert_error, cases};

use crate::support::{Finish, MIB, assert_rejected, assert_used, paths_used};

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [selects_these_transports, refuses_these_lists, knows_a_plugins_names]);
    cases!(suite, [an_auxiliary_carries_no_payload].set("tls", "cma,shm:aux"));
    cases!(suite, [both_sides_must_allow_a_transport]);
    cases!(suite, [peers_with_nothing_in_common_are_told_so].set("tls", r"\shm"));
}

/// The transports that the settings let carry payload.
fn allowed(context: &Context) -> BTreeSet<String> {
    let all = context.transports().into_iter();
    let allowed =
        all.filter(|it| it.refusal.as_ref().is_none_or(|it| it.reason != Reason::Disabled));
    allowed.map(|transport| transport.name).collect()
}

fn set_of(names: &str) -> BTreeSet<String> {
    names.split_whitespace().map(str::to_owned).collect()
}

fn selects_these_transports() -> Outcome {
    let all = allowed(&Context::new()?);
    assert!(all.is_superset(&set_of("self shm cma tcp cuda_copy cuda_ipc")));
    let only = set_of;
    let all_but = |names| &all - &set_of(names);
    for (tls, expected) in [
        ("all", all_but("")),
        (" ALL\r\n", all_but("")),
        ("tcp", only("tcp")),
        ("self", only("self")),
        ("cma", only("cma")),
        ("shm", only("shm cma")),
        ("sm", only("shm cma")),
        ("posix", only("shm")),
        ("sysv", only("shm")),
        ("mm", only("shm")),
        (r"\shm", only("shm")),
        (r"\tcp,\cuda_copy", only("tcp cuda_copy")),
        ("tcp,cuda", only("tcp cuda_copy cuda_ipc")),
        ("cuda,tcp", only("tcp cuda_copy cuda_ipc")),
        ("tcp,tcp,", only("tcp")),
        (" TCP , Cuda_Copy\n", only("tcp cuda_copy")),
        ("cma,shm:aux", only("cma")),
        ("tcp,SM:AUX", only("tcp")),
        (r"cma,\shm:aux", only("cma")),
        ("posix,posix:aux", only("shm")),
        ("posix:aux,posix", only("shm")),
        ("^tcp", all_but("tcp")),
        ("^shm", all_but("shm cma")),
        (r"^\shm", all_but("shm")),
        ("^cuda,self", all_but("cuda_copy cuda_ipc self")),
        (" ^ CUDA_IPC ", all_but("cuda_ipc")),
        ("^tcp:aux", all_but("")),
    ] {
        println!("{tls:?}");
        assert_eq!(allowed(&Context::builder().set("tls", tls).build()?), expected);
    }
    Ok(())
}

fn refuses_these_lists() -> Outcome {
    for (tls, words) in [
        ("", "empty"),
        (" , ", "empty"),
        ("^", "empty"),
        ("all,tcp", "`all` must stand alone"),
        ("tcp,all", "`all` must stand alone"),
        ("^all", "`all` must stand alone"),
        ("tcp,^shm", "`^` must come first"),
        ("tpc", "did you mean `tcp`"),
        ("^cuda_icp", "did you mean `cuda_ipc`"),
        ("shm,rc_x", "`rc_x`"),
        (r"tcp,\cuda", "unknown transport `cuda`"),
        (r"\sm", "did you mean `shm`"),
        ("tcp:main", "`tcp:main`"),
        ("shm tcp", "`shm tcp`"),
        ("cuda_copy", "only auxiliary or accelerator"),
        ("cuda,tcp:aux", "only auxiliary or accelerator"),
        (r"^self,\shm,tcp", "carries messages"),
    ] {
        println!("{tls:?}");
        let built = Context::builder().set("tls", tls).build();
        assert_error(built, ErrorKind::Config, &["FERROLANE_TLS", words]);
    }
    Ok(())
}

fn knows_a_plugins_names() -> Outcome {
    let with = |tls| {
        let plugin = Mock::new("verbs").with_aliases(&["ib", "cuda"]);
        Context::builder().transport(plugin).set("tls", tls).build()
    };
    assert!(allowed(&with("all")?).contains("verbs"));
    assert!(!allowed(&with("^ib")?).contains("verbs"));
    assert_eq!(allowed(&with("tcp,IB")?), set_of("tcp verbs"));
    assert_eq!(allowed(&with("tcp,cuda")?), set_of("tcp verbs cuda_copy cuda_ipc"));
    assert_error(with("tcp,verb"), ErrorKind::Config, &["did you mean `verbs`"]);
    assert_error(
        Context::builder().transport(Mock::new("tcp")).build(),
        ErrorKind::Config,
        &["tcp"],
    );
    Ok(())
}

fn an_auxiliary_carries_no_payload() -> Outcome {
    let mut pair = Pair::new(&Launch::new())?;
    assert_rejected(&pair.endpoint.explain(Host, Host)?.rejected, "shm", Reason::Disabled);
    for len in [1, MIB] {
        let (mut local, mut window) = (pair.local(Kind::Host, len)?, pair.window(Kind::Host, len)?);
        pair.put_and_get(&mut local, &mut window)?;
    }
    assert_used(&pair.endpoint, &[("cma", Protocol::Direct)]);
    Ok(pair.endpoint.notify(b"its messages still travel").finish()?)
}

fn both_sides_must_allow_a_transport() -> Outcome {
    let mut pair = Pair::new(&Launch::new().set("tls", "tcp"))?;
    assert_rejected(&pair.endpoint.explain(Host, Host)?.rejected, "shm", Reason::NotOnPeer);
    let (mut local, mut window) = (pair.local(Kind::Host, MIB)?, pair.window(Kind::Host, MIB)?);
    pair.put_and_get(&mut local, &mut window)?;
    assert!(paths_used(&pair.endpoint).iter().all(|(transport, _)| transport == "tcp"));
    Ok(())
}

fn peers_with_nothing_in_common_are_told_so() -> Outcome {
    let mut puppet = ferrolane_harness::Puppet::spawn(&Launch::new().set("tls", "tcp"))?;
    let connected = Context::new()?.worker()?.connect(&puppet.address()?);
    assert_error(connected, ErrorKind::NoPath, &["shm", "tcp"]);
    Ok(())
}
