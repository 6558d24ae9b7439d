//! A machine with no CUDA driver.

use ferrolane::{
    Context, ErrorKind,
    MemoryType::{Cuda, CudaManaged, Host},
    Protocol, Reason,
};
use ferrolane_harness::{Kind, Launch, Outcome, Pair, Suite, assert_error, cases};

use crate::support::{MIB, assert_rejected, assert_used, put_path};

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [the_cuda_transports_are_listed_with_the_reason, host_memory_is_not_held_back]);
}

fn the_cuda_transports_are_listed_with_the_reason() -> Outcome {
    let context = Context::new()?;
    let transports = context.transports();
    let find = |name| transports.iter().find(|it| it.name == name).expect("it is listed");
    for name in ["cuda_copy", "cuda_ipc"] {
        let refusal = find(name).refusal.as_ref().expect("it is unavailable");
        assert_eq!(refusal.reason, Reason::NoDevice);
        assert!(refusal.message.contains("libcuda.so.1"), "{refusal}");
        assert!(find(name).devices.is_empty());
    }
    for name in ["self", "shm", "cma", "tcp"] {
        assert_eq!(find(name).refusal, None);
    }
    for memory in [Cuda, CudaManaged] {
        let choice = context.explain_mem_type(memory);
        assert_eq!(choice.chosen, None);
        assert_rejected(&choice.rejected, "cuda_copy", Reason::NoDevice);
        assert_error(context.alloc(memory, 8), ErrorKind::NoPath, &["libcuda.so.1"]);
    }
    Ok(())
}

fn host_memory_is_not_held_back() -> Outcome {
    let mut pair = Pair::new(&Launch::new())?;
    let on_gpus = pair.endpoint.explain(Cuda, Cuda)?;
    assert!(on_gpus.paths.is_empty(), "{on_gpus:#?}");
    assert_rejected(&on_gpus.rejected, "cuda_ipc", Reason::NoDevice);

    assert_eq!(put_path(&pair.endpoint.explain(Host, Host)?), ("shm", Protocol::Direct));
    let (mut local, mut window) = (pair.local(Kind::Host, MIB)?, pair.window(Kind::Host, MIB)?);
    pair.put_and_get(&mut local, &mut window)?;
    assert_used(&pair.endpoint, &[("shm", Protocol::Direct)]);
    Ok(())
}
