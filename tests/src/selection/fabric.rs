//! GPUs of two hosts, in one NVLink domain or not.

use std::time::{Duration, Instant};

use ferrolane::{
    Access, Context, Explanation, Protocol, Reason,
    uct::{Identity, Uuid},
};
use ferrolane_cuda::{Driver, Pool, VirtualMemory};
use ferrolane_harness::{
    Kind, Launch, Node, Outcome, Pair, Suite, cases, check_bytes, pattern_of, scratch,
};
use ferrolane_sim_cuda::{Simulator, join_nvlink_domain};

use super::machines::{NVSWITCH, VISIBLE, adopt, present};
use crate::support::{Finish, MIB, assert_rejected, assert_used};

const DIRECT: (&str, Protocol) = ("cuda_ipc", Protocol::Direct);

pub(super) fn add(suite: &mut Suite) {
    // Taking the network to another host is no fallback.
    cases!(
        suite,
        [
            maps_our_memory_on_another_host,
            maps_the_programs_memory,
            a_mapping_on_another_host_outlasts_its_socket,
            takes_the_network_to_another_domain,
            takes_the_network_without_an_imex_channel,
            takes_the_network_to_plain_memory,
            prefers_descriptors_on_one_host,
        ]
        .simulated(1)
        .env(VISIBLE, "0")
        .set("strict", "y")
    );
}

/// Puts us in domain 1, and a peer that allocates like this in `domain`, if that is any.
fn pair(is_elsewhere: bool, domain: Option<u32>, alloc: &str) -> Outcome<Pair> {
    let (ours, theirs) = (scratch().join("ours"), scratch().join("theirs"));
    let mut variables = present(NVSWITCH, &theirs)?.1;
    variables.extend(domain.map(|domain| join_nvlink_domain(&theirs, domain)).transpose()?);
    let launch = Launch::new().env(VISIBLE, "1").env_remove("SIM_CUDA_FABRIC");
    let launch = variables.into_iter().fold(launch, |it, (name, value)| it.env(name, value));
    adopt(present(NVSWITCH, &ours)?.1.into_iter().chain([join_nvlink_domain(&ours, 1)?]));

    let peer = launch.set("cuda_alloc", alloc).spawn(is_elsewhere, |is_elsewhere| {
        let own = Identity::current()?;
        let host = if is_elsewhere { Uuid::random()? } else { own.host };
        Node::of(Context::builder().identity(Identity { host, ..own }).build()?)
    })?;
    Pair::of(Context::new()?, peer.into())
}

fn copy(pair: &mut Pair) -> Outcome<Explanation> {
    let (mut local, mut window) = (pair.local(Kind::Cuda, MIB)?, pair.window(Kind::Cuda, MIB)?);
    pair.put_and_get(&mut local, &mut window)?;
    let explanation = window.region.explain(&local.buffer)?;
    pair.puppet.revoke(&window.exposed)?;
    Ok(explanation)
}

fn maps_our_memory_on_another_host() -> Outcome {
    let mut pair = pair(true, Some(1), "fabric")?;
    copy(&mut pair)?;
    assert_used(&pair.endpoint, &[DIRECT]);
    Ok(())
}

/// A killed process's socket closes before its copies end, and no pidfd reaches another host.
fn a_mapping_on_another_host_outlasts_its_socket() -> Outcome {
    adopt([("FERROLANE_CUDA_ALLOC", "fabric".into())]);
    let mut pair = pair(true, Some(1), "auto")?;
    let region = pair.worker.expose(&pair.local(Kind::Cuda, MIB)?.buffer, Access::ReadWrite)?;
    pair.puppet.call((pair.worker.address(), region.key()), |node, (address, key)| {
        let endpoint = node.worker.connect(&address)?;
        let (region, local) = (endpoint.import(&key)?, Kind::Cuda.allocate(&node.context, MIB)?);
        endpoint.put(&local, &region).finish()?;
        assert_used(&endpoint, &[DIRECT]);
        node.imports.push(region);
        node.endpoints.push(endpoint);
        Ok(())
    })?;
    let killed = Instant::now();
    pair.puppet.kill()?;
    region.revoke().finish()?;
    assert!(killed.elapsed() > Duration::from_millis(500), "{:?}", killed.elapsed());
    Ok(())
}

/// Memory that has only fabric handles: virtual memory of three chunks, and a pool's.
fn maps_the_programs_memory() -> Outcome {
    const LEN: usize = 5 * MIB;
    let mut pair = pair(true, Some(1), "auto")?;
    for is_pool in [false, true] {
        let key = pair.puppet.call(is_pool, |node, is_pool| {
            let gpu = Driver::init()?.device(0)?.primary_context()?;
            let (address, owner): (usize, Box<dyn Send + Sync>) = if is_pool {
                let memory = Pool::with_fabric_handle(&gpu)?.allocate(LEN)?;
                (memory.address(), Box::new(memory))
            } else {
                let memory = VirtualMemory::with_fabric_handles(&gpu, LEN, 2 * MIB, false)?;
                (memory.address(), Box::new(memory))
            };
            // SAFETY: the buffer holds the memory's owner.
            let buffer = unsafe { node.context.register(address as *mut u8, LEN, owner) }?;
            buffer.write(0, &pattern_of(is_pool.into(), LEN))?;
            Ok(Box::leak(Box::new(node.worker.expose(&buffer, Access::ReadOnly)?)).key())
        })?;
        let (local, mut got) =
            (pair.context.alloc(ferrolane::MemoryType::Cuda, LEN)?, vec![0; LEN]);
        pair.endpoint.get(&local, &pair.endpoint.import(&key)?).finish()?;
        local.read(0, &mut got)?;
        check_bytes("the peer's memory", &got, &pattern_of(is_pool.into(), LEN))?;
    }
    assert_used(&pair.endpoint, &[DIRECT]);
    Ok(())
}

fn takes_the_network(mut pair: Pair, words: &str) -> Outcome {
    let explanation = copy(&mut pair)?;
    let message = &assert_rejected(&explanation.rejected, "cuda_ipc", Reason::OtherHost).message;
    assert!(message.contains(words), "{message}");
    assert_used(&pair.endpoint, &[("tcp", Protocol::Staged)]);
    Ok(())
}

fn takes_the_network_to_another_domain() -> Outcome {
    takes_the_network(pair(true, Some(2), "fabric")?, "fabric handle does not open")
}

fn takes_the_network_without_an_imex_channel() -> Outcome {
    takes_the_network(pair(true, None, "auto")?, "no IMEX channel")
}

fn takes_the_network_to_plain_memory() -> Outcome {
    takes_the_network(pair(true, Some(1), "auto")?, "has no fabric handle")
}

/// The two are in different domains, so only a descriptor can have worked.
fn prefers_descriptors_on_one_host() -> Outcome {
    let mut pair = pair(false, Some(2), "fabric")?;
    copy(&mut pair)?;
    assert_used(&pair.endpoint, &[DIRECT]);
    let simulator = Simulator::get().expect("it is simulated");
    assert_eq!(simulator.call_count("cuMemImportFromShareableHandle"), 1);
    Ok(())
}
