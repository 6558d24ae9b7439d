//! Each kind of operation alone and mixed, long lists, refusals, and streams that the program owns.

use std::{
    fs::File,
    io::{Seek, SeekFrom},
    thread,
};

use ferrolane_cuda::{
    BarrierScope, Condition, DeviceMemory, Driver, Error, MemOpFeature, MemOps, Status, Stream,
};
use ferrolane_harness::{Outcome, Suite, cases, driver_is_simulated, skip};
use ferrolane_sim_cuda::Simulator;

use super::Bench;

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [each_kind_works_alone_and_mixed, the_programs_streams_can_be_borrowed].gpu());
    cases!(suite, [an_adapter_gets_a_flush_and_a_dma_buf].gpu());
    cases!(suite, [a_long_list_takes_the_fewest_batches].simulated(1));
    let with_flush =
        suite.case("so_does_the_flush_where_there_is_one", each_kind_works_alone_and_mixed);
    with_flush.simulated(1).env("SIM_CUDA_MEM_OPS", "64,nor,flush");
    cases!(suite, [a_lacking_kind_is_named].simulated(1).env("SIM_CUDA_MEM_OPS", "none"));
}

fn submit(stream: &Stream, ops: &MemOps) -> ferrolane_cuda::Result<()> {
    // SAFETY: every case keeps its words until its stream has finished.
    unsafe { stream.submit(ops) }
}

/// These share a case, since starting one on a real GPU costs more than running them.
fn each_kind_works_alone_and_mixed() -> Outcome {
    let bench = Bench::new()?;
    writes_have_their_width(&bench)?;
    each_wait_holds_until_its_condition(&bench)?;
    barriers_and_flushes_work_alone_and_mixed(&bench)?;
    a_long_list_keeps_its_order(&bench)?;
    a_bad_word_refuses_the_whole_list(&bench)
}

fn writes_have_their_width(bench: &Bench) -> Outcome {
    bench.set(0, u64::MAX);
    submit(&bench.stream, &MemOps::new())?;
    submit(&bench.stream, MemOps::new().write_u32(bench.at(0), 7))?;
    submit(&bench.stream, MemOps::new().write_u64(bench.at(1), 5 << 40 | 9))?;
    bench.finish()?;
    assert_eq!([bench.get(0), bench.get(1)], [0xffff_ffff_0000_0007, 5 << 40 | 9]);
    Ok(())
}

fn each_wait_holds_until_its_condition(bench: &Bench) -> Outcome {
    // The value, what the word holds while the stream must wait, and what then ends the wait.
    let waits = [
        (Condition::AtLeast, 5, 4, 6),
        (Condition::AtLeast, u64::MAX, u64::MAX - 1, 1),
        (Condition::Equal, 5, 6, 5),
        (Condition::And, 0b0110, 0b1001, 0b0100),
        (Condition::Nor, !0b0110, 0b0110, 0b0100),
    ];
    for (condition, value, holding, releasing) in waits {
        for wide in [false, true] {
            println!("{condition:?} {value:#x}, wide: {wide}");
            // A wide wait is tried on the upper half, where a narrow one would not see it.
            let shift = if wide && value < 16 { 32 } else { 0 };
            let mut ops = MemOps::new();
            match wide {
                true => ops.wait_u64(bench.at(0), condition, value << shift),
                false => ops.wait_u32(bench.at(0), condition, value as u32),
            };
            bench.set(0, holding << shift);
            submit(&bench.stream, &ops)?;
            bench.assert_held()?;
            bench.set(0, releasing << shift);
            bench.finish()?;
        }
    }
    Ok(())
}

fn an_adapter_gets_a_flush_and_a_dma_buf() -> Outcome {
    const LEN: usize = 2 << 20;
    let context = Driver::init()?.device(0)?.primary_context()?;
    let device = context.device();
    println!("it orders an adapter's writes: {}", device.orders_rdma_writes()?);
    if device.can_flush_rdma_writes()? {
        context.flush_rdma_writes()?;
    }
    let memory = DeviceMemory::new(&context, LEN)?;
    match context.dma_buf(memory.address()..memory.address() + LEN) {
        // Only the open kernel module makes them.
        Err(error) if !driver_is_simulated() => return skip(error),
        fd => assert_eq!(File::from(fd?).seek(SeekFrom::End(0))?, LEN as u64),
    }
    Ok(())
}

fn barriers_and_flushes_work_alone_and_mixed(bench: &Bench) -> Outcome {
    let flushes = bench.context.device().supports(MemOpFeature::FlushRemoteWrites)?;
    for scope in [BarrierScope::Device, BarrierScope::System] {
        submit(&bench.stream, MemOps::new().barrier(scope))?;
    }
    match submit(&bench.stream, MemOps::new().flush_remote_writes()) {
        Ok(()) => assert!(flushes),
        Err(error) => assert!(!flushes && error.to_string().contains("flush"), "{error}"),
    }

    let on_gpu = DeviceMemory::new(&bench.context, 16)?;
    let (narrow, wide) = (on_gpu.address() + 4, on_gpu.address() + 8);
    (0..3).for_each(|index| bench.set(index, 0));
    let mut ops = MemOps::new();
    ops.write_u32(narrow, 1).barrier(BarrierScope::Device).write_u64(wide, 1 << 33);
    ops.wait_u32(narrow, Condition::Equal, 1).wait_u64(wide, Condition::Equal, 1 << 33);
    ops.write_u64(bench.at(1), 1).wait_u64(bench.at(0), Condition::AtLeast, 1);
    if flushes {
        ops.flush_remote_writes();
    }
    ops.barrier(BarrierScope::System).write_u32(bench.at(2), 2);
    submit(&bench.stream, &ops)?;
    ferrolane_harness::eventually("the stream reaches its last wait", || Ok(bench.get(1) == 1))?;
    bench.assert_held()?;
    assert_eq!(bench.get(2), 0);
    bench.set(0, 1);
    bench.finish()?;
    assert_eq!(bench.get(2), 2);
    Ok(())
}

/// Each wait passes only after the write before it, and before the write after it.
fn chain(bench: &Bench, links: u64) -> MemOps {
    let mut ops = MemOps::new();
    for link in 1..=links {
        ops.write_u64(bench.at(0), link).wait_u64(bench.at(0), Condition::Equal, link);
    }
    ops
}

fn a_long_list_keeps_its_order(bench: &Bench) -> Outcome {
    for links in [127, 128, 255, 256, 400] {
        submit(&bench.stream, &chain(bench, links))?;
        bench.finish()?;
        assert_eq!(bench.get(0), links);
    }
    Ok(())
}

fn a_long_list_takes_the_fewest_batches() -> Outcome {
    let (bench, simulator) = (Bench::new()?, Simulator::get().expect("this case is simulated"));
    for (links, batches) in [(0, 0), (127, 1), (128, 2), (255, 2), (256, 3)] {
        let before = simulator.call_count("cuStreamBatchMemOp_v2");
        submit(&bench.stream, &chain(&bench, links))?;
        assert_eq!(simulator.call_count("cuStreamBatchMemOp_v2") - before, batches);
    }
    bench.finish()
}

fn a_bad_word_refuses_the_whole_list(bench: &Bench) -> Outcome {
    let (managed, pageable) = (DeviceMemory::managed(&bench.context, 8)?, Box::new(0u64));
    let (managed, pageable) = (managed.address(), (&raw const *pageable).addr());
    let misaligned = bench.at(1) + 4;
    bench.set(0, 0);
    for (address, refusal) in [
        (misaligned, Error::MisalignedWord { address: misaligned, size: 8 }),
        (managed, Error::ManagedWord(managed)),
        (pageable, Error::UnknownWord(pageable)),
        (0, Error::UnknownWord(0)),
    ] {
        let wait = submit(&bench.stream, chain(bench, 200).wait_u64(address, Condition::And, 1));
        let write = submit(&bench.stream, chain(bench, 200).write_u64(address, 1));
        assert_eq!([wait, write], [Err(refusal.clone()), Err(refusal)]);
    }
    let address = bench.at(1) + 2;
    let narrow = submit(&bench.stream, MemOps::new().write_u32(address, 1));
    assert_eq!(narrow, Err(Error::MisalignedWord { address, size: 4 }));
    bench.finish()?;
    assert_eq!(bench.get(0), 0, "part of a refused list ran");
    Ok(())
}

fn a_lacking_kind_is_named() -> Outcome {
    let bench = Bench::new()?;
    let (mut first, word) = (MemOps::new(), bench.at(1));
    first.write_u32(bench.at(0), 1);
    for (ops, name) in [
        (first.clone().write_u64(word, 1), "64-bit"),
        (first.clone().wait_u64(word, Condition::Equal, 0), "64-bit"),
        (first.clone().wait_u32(word, Condition::Nor, 0), "NOR"),
        (first.clone().flush_remote_writes(), "flush of remote writes"),
    ] {
        let error = submit(&bench.stream, ops).expect_err("the GPU lacks it");
        assert!(matches!(error, Error::Unsupported { ordinal: 0, .. }), "{error}");
        assert!(error.to_string().contains(name), "{error}");
    }
    bench.finish()?;
    assert_eq!(bench.get(0), 0, "part of a refused list ran");
    Ok(())
}

fn the_programs_streams_can_be_borrowed() -> Outcome {
    let (bench, driver) = (Bench::new()?, Driver::init()?);
    // SAFETY: each handle is a default stream, or that of `bench`.
    let borrow = |handle| unsafe { Stream::borrow(driver, handle) };
    let no_context = borrow(Stream::LEGACY).expect_err("no context is current");
    assert_eq!(no_context.status(), Some(Status::INVALID_CONTEXT));
    assert_eq!(borrow(bench.stream.handle())?.context(), &bench.context);

    let _entered = bench.context.enter()?;
    for handle in [0, Stream::LEGACY, Stream::PER_THREAD, bench.stream.handle()] {
        let stream = borrow(handle)?;
        submit(&stream, MemOps::new().write_u64(bench.at(0), handle as u64 + 1))?;
        stream.synchronize()?;
        assert_eq!(bench.get(0), handle as u64 + 1);
    }
    assert!(bench.stream.is_idle()?, "dropping the borrowed handle leaves the stream alone");

    let per_thread = borrow(Stream::PER_THREAD)?;
    submit(&per_thread, MemOps::new().wait_u32(bench.at(1), Condition::Equal, 1))?;
    let elsewhere = thread::scope(|scope| scope.spawn(|| per_thread.is_idle()).join());
    assert_eq!([per_thread.is_idle()?, elsewhere.expect("it does not panic")?], [false, true]);
    bench.set(1, 1);
    per_thread.synchronize()?;

    assert_eq!(bench.stream.priority()?, 0);
    assert_eq!(Stream::with_priority(&bench.context, -1)?.priority()?, -1);
    assert!(Stream::urgent(&bench.context)?.priority()? < -1);
    Ok(())
}
