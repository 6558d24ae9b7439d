//! The mem_type endpoint: its memory domain must access both its type and host memory.

use ferrolane::{
    Context, ContextBuilder, ErrorKind,
    MemoryType::{Cuda, CudaManaged, Host},
    Reason, Refusal,
    uct::{Cost, MemoryTypes},
};
use ferrolane_harness::{Kind, Launch, Mock, Outcome, Pair, Puppet, Suite, assert_error, cases};

use crate::support::{MIB, assert_rejected, builtin};

const NEXT_TO_NOTHING: Cost = Cost::new(1.0, 0.0, 1e6);

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [ucx_10933_cuda_ipc_is_refused].gpu());
    cases!(
        suite,
        [
            ucx_10933_the_cheapest_plugin_is_refused_too,
            a_gdr_copy_stays_eligible,
            a_copier_must_reach_itself_and_copy_both_ways,
            no_candidate_is_an_error_that_names_what_is_missing,
        ]
        .simulated(1)
    );
}

fn chosen(context: &Context, memory: ferrolane::MemoryType) -> Option<String> {
    context.explain_mem_type(memory).chosen
}

/// Moves GPU memory by a path that needs the mem_type endpoint.
fn stage_through(builder: ContextBuilder) -> Outcome {
    let context = builder.set("proto", "staged").build()?;
    let mut pair = Pair::of(context, Puppet::spawn(&Launch::new())?)?;
    let (mut local, mut window) = (pair.local(Kind::Cuda, MIB)?, pair.window(Kind::Host, MIB)?);
    pair.put_and_get(&mut local, &mut window)
}

/// Like gdr_copy: between the host and plain GPU memory only, and quicker than `cuda_copy`.
fn gdr_copy() -> Mock {
    Mock::over("gdr_copy", builtin("cuda_copy")).caps(|caps| {
        caps.access = MemoryTypes::HOST | MemoryTypes::CUDA;
        (caps.allocate, caps.export, caps.map) = Default::default();
        caps.links.clear();
        caps.add_put_and_get(Host, Cuda, NEXT_TO_NOTHING);
    })
}

fn ucx_10933_cuda_ipc_is_refused() -> Outcome {
    let context = Context::new()?;
    for memory in [Cuda, CudaManaged] {
        let choice = context.explain_mem_type(memory);
        assert_eq!(choice.chosen.as_deref(), Some("cuda_copy"));
        assert_rejected(&choice.rejected, "cuda_ipc", Reason::NoHostMemory);
    }
    Ok(())
}

/// These two say yes to every query and price host copies at next to nothing, so only the
/// library's own look at what they access can keep them out.
fn ucx_10933_the_cheapest_plugin_is_refused_too() -> Outcome {
    for mock in [Mock::over("boaster", builtin("cuda_ipc")), Mock::new("boaster")] {
        let mock = mock.reach(|_| Ok(())).caps(|caps| {
            caps.access = MemoryTypes::CUDA;
            (caps.export, caps.map) = Default::default();
            caps.links.clear();
            caps.add_put_and_get(Host, Cuda, NEXT_TO_NOTHING);
        });
        let choice = Context::builder().transport(mock.clone()).build()?.explain_mem_type(Cuda);
        assert_eq!(choice.chosen.as_deref(), Some("cuda_copy"));
        assert_rejected(&choice.rejected, "boaster", Reason::NoHostMemory);
        stage_through(Context::builder().transport(mock.clone()))?;
        assert_eq!(mock.transfers(), 0);

        // Nor does it win for want of a rival.
        let alone = Context::builder().transport(mock.clone()).set("tls", "shm,boaster").build()?;
        assert_eq!(chosen(&alone, Cuda), None);

        // That one fact is all that stands in its way.
        let honest = mock.caps(|caps| caps.access |= MemoryTypes::HOST);
        let context = Context::builder().transport(honest).build()?;
        assert_eq!(chosen(&context, Cuda).as_deref(), Some("boaster"));
    }
    Ok(())
}

fn a_gdr_copy_stays_eligible() -> Outcome {
    let mock = gdr_copy();
    let context = Context::builder().transport(mock.clone()).build()?;
    let choice = context.explain_mem_type(Cuda);
    assert_eq!(choice.chosen.as_deref(), Some("gdr_copy"));
    assert_rejected(&choice.rejected, "cuda_copy", Reason::Slower);

    let managed = context.explain_mem_type(CudaManaged);
    assert_eq!(managed.chosen.as_deref(), Some("cuda_copy"));
    assert_rejected(&managed.rejected, "gdr_copy", Reason::Unsupported);

    stage_through(Context::builder().transport(mock.clone()))?;
    assert!(mock.transfers() >= 2, "it is chosen, but makes no copy");
    Ok(())
}

fn a_copier_must_reach_itself_and_copy_both_ways() -> Outcome {
    let no = || Refusal::new(Reason::NoDevice, "its kernel module is not loaded");
    for (mock, reason) in [
        (gdr_copy().unavailable(no()), Reason::NoDevice),
        (gdr_copy().reach(move |_| Err(no())), Reason::NoDevice),
        (gdr_copy().caps(|caps| caps.links.truncate(1)), Reason::Unsupported),
    ] {
        let choice = Context::builder().transport(mock).build()?.explain_mem_type(Cuda);
        assert_eq!(choice.chosen.as_deref(), Some("cuda_copy"));
        assert_rejected(&choice.rejected, "gdr_copy", reason);
    }
    Ok(())
}

/// The simulator's device pointers fault, so taking one for host memory would crash this case.
fn no_candidate_is_an_error_that_names_what_is_missing() -> Outcome {
    let context = Context::builder().set("tls", "shm,cuda_ipc").build()?;
    let choice = context.explain_mem_type(Cuda);
    assert_eq!(choice.chosen, None);
    assert_rejected(&choice.rejected, "cuda_copy", Reason::Disabled);
    assert_rejected(&choice.rejected, "cuda_ipc", Reason::NoHostMemory);

    let words = ["between cuda and host memory", "cuda_copy", "FERROLANE_TLS"];
    assert_error(context.alloc(Cuda, 64), ErrorKind::NoPath, &words);
    let memory = Context::new()?.alloc(Cuda, 64)?;
    // SAFETY: the range is the buffer's, which is passed as its owner.
    let registered = unsafe { context.register(memory.as_ptr(), 64, memory.clone()) };
    assert_error(registered, ErrorKind::NoPath, &words);
    Ok(())
}
