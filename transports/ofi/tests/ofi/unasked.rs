//! With no setting of its own: when it stays out of the way, and when it says why.

use std::{env, fs};

use ferrolane::{Context, Reason};
use ferrolane_harness::{Launch, Node, Outcome, Pair, Suite, cases, scratch, warnings};
use ferrolane_topology::live::ROOT_VARIABLE;
use ferrolane_uct::{Identity, Uuid};

use crate::workers::refusal;

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [tcp_beside_an_adapter_warns_once].between_hosts());
}

/// Writes a file of an RDMA device. From then on, the case and its peers see only such devices.
fn write(device: &str, file: &str, text: &str) -> Outcome {
    let root = scratch().join("machine");
    // SAFETY: no other thread of a case reads the environment.
    unsafe { env::set_var(ROOT_VARIABLE, &root) };
    let path = root.join("sys/class/infiniband").join(device).join(file);
    fs::create_dir_all(path.parent().unwrap_or(&root))?;
    Ok(fs::write(path, text)?)
}

pub(crate) fn make_adapter() -> Outcome {
    write("mlx5_0", "ports/1/state", "4: ACTIVE\n")
}

/// A context that shares its host with no other.
pub(crate) fn elsewhere() -> Outcome<Context> {
    let identity = Identity { host: Uuid::random()?, ..Identity::current()? };
    Ok(Context::builder().identity(identity).build()?)
}

/// It cannot be listed beside the conformance cases, whose listing loads the library.
pub(crate) fn libfabric_is_not_loaded_without_a_use() -> Outcome {
    let reason = |name: &str, value: &str| -> Outcome<_> {
        let context = Context::builder().set(name, value).build()?;
        let _worker = context.worker()?;
        assert!(!fs::read_to_string("/proc/self/maps")?.contains("libfabric"));
        Ok(refusal(&context).map(|it| it.reason))
    };
    write("mlx5_1", "ports/1/state", "1: DOWN\n")?;
    write("rxe0", "ports/1/state", "4: ACTIVE\n")?;
    write("rxe0", "parent", "eth0\n")?;
    assert_eq!(reason("tls", "all")?, Some(Reason::NoDevice));
    make_adapter()?;
    for (name, value) in
        [("net_devices", ""), ("net_devices", "lo"), ("tls", "^ofi"), ("tls", "tcp")]
    {
        assert_eq!(reason(name, value)?, Some(Reason::Disabled), "{name}={value}");
    }
    Ok(())
}

fn tcp_beside_an_adapter_warns_once() -> Outcome {
    let connect = |context: &Context| {
        let puppet =
            Launch::new().env(ROOT_VARIABLE, "bare").spawn((), |()| Node::of(elsewhere()?))?;
        Pair::of(context.clone(), puppet.into())
    };
    write("mlx5_1", "ports/1/state", "1: DOWN\n")?;
    connect(&Context::new()?)?;
    make_adapter()?;
    connect(&Context::builder().set("tls", "^ofi").build()?)?;
    // This peer is on our own host.
    Pair::new(&Launch::new())?;
    assert!(warnings::take()?.is_empty());

    for (net_devices, remedy) in [("", "set FERROLANE_NET_DEVICES"), ("all", "libfabric")] {
        let context = Context::builder().set("net_devices", net_devices).build()?;
        let _pairs = [connect(&context)?, connect(&context)?];
        let warning = warnings::expect("over tcp although this host has RDMA (mlx5_0)")?;
        assert!(warning.text.contains(remedy), "{}", warning.text);
    }
    Ok(())
}
