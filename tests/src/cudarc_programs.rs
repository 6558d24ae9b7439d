//! cudarc's slices and streams, and buffers as arrays of numbers.

use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaStream, DeviceSlice, DriverError, PushKernelArg, sys::CUresult,
};
use ferrolane::{Access, Context, ErrorKind, MemoryType, Protocol};
use ferrolane_cudarc::{CudaBuffer, OnCudaStream};
use ferrolane_harness::{Kind, Launch, Outcome, Pair, Suite, assert_error, cases, eventually};
use ferrolane_sim_cuda::Simulator;

use crate::support::{Finish, assert_used};

const LEN: usize = 3000;

pub(crate) fn add(suite: &mut Suite) {
    cases!(suite, [elements_are_counted_and_checked]);
    cases!(
        suite,
        [
            a_peer_maps_what_cudarc_has_written,
            an_adopted_slice_is_put_directly,
            empty_and_huge_arrays
        ]
        .gpu()
        .own_copies()
        .set("strict", "y")
    );
    cases!(suite, [a_transfer_waits_for_its_stream].gpu());
    cases!(
        suite,
        [
            the_memory_is_freed_once_by_its_last_user,
            the_streams_gpu_is_used,
            an_earlier_error_skips_no_wait
        ]
        .simulated(2)
    );
}

fn numbers() -> Vec<f32> {
    Vec::from_iter((0..LEN).map(|it| it as f32 + 0.5))
}

fn new_stream() -> Outcome<Arc<CudaStream>> {
    Ok(CudaContext::new(0)?.new_stream()?)
}

fn elements_are_counted_and_checked() -> Outcome {
    let buffer = Context::new()?.alloc_from(MemoryType::Host, &[1.0f32, 2.0, 3.0])?;
    buffer.write_elements(2, &[7.0f32])?;
    let mut last = [0f32; 2];
    buffer.read_elements(1, &mut last)?;
    assert_eq!((last, buffer.to_elements::<f32>()?), ([2.0, 7.0], vec![1.0, 2.0, 7.0]));
    for index in [2, usize::MAX / 4 + 1] {
        assert_error(buffer.write_elements(index, &last), ErrorKind::OutOfRange, &["buffer"]);
    }
    assert_error(buffer.to_elements::<f64>(), ErrorKind::InvalidArgument, &["12 bytes", "8-byte"]);
    assert_error(buffer.to_elements::<()>(), ErrorKind::InvalidArgument, &["0-byte"]);
    Ok(())
}

fn a_peer_maps_what_cudarc_has_written() -> Outcome {
    let (mut pair, stream) = (Pair::new(&Launch::new())?, new_stream()?);
    let ours = CudaBuffer::copy_of(&pair.context, &stream.clone_htod(&numbers())?)?;
    let region = pair.worker.expose(&ours, Access::ReadWrite)?;
    let seen =
        pair.puppet.call((pair.worker.address(), region.key()), |node, (address, key)| {
            let endpoint = node.worker.connect(&address)?;
            let (region, copy) =
                (endpoint.import(&key)?, node.context.alloc(MemoryType::Cuda, 4 * LEN)?);
            endpoint.get(&copy, &region).finish()?;
            endpoint
                .put(&node.context.alloc_from(MemoryType::Cuda, &[-1f32])?, &region)
                .finish()?;
            assert_used(&endpoint, &[("cuda_ipc", Protocol::Direct)]);
            Ok(copy.to_elements::<f32>()?)
        })?;
    assert_eq!(seen, numbers());
    assert_eq!(stream.clone_dtoh(&ours.as_view().slice(..2))?, [-1.0, 1.5]);
    Ok(())
}

fn an_adopted_slice_is_put_directly() -> Outcome {
    let (mut pair, stream) = (Pair::new(&Launch::new())?, new_stream()?);
    let ours = CudaBuffer::adopt(&pair.context, stream.clone_htod(&numbers())?)?;
    let window = pair.window(Kind::Cuda, 4 * LEN)?;
    let put = pair.endpoint.put(&ours, &window.region);
    drop(ours);
    put.finish()?;
    let back = CudaBuffer::<f32>::zeros(&pair.context, &stream, LEN)?;
    pair.endpoint.on_cuda(&stream)?.get(&back, &window.region).finish()?;
    assert_eq!(back.to_vec()?, numbers());
    assert_used(&pair.endpoint, &[("cuda_ipc", Protocol::Direct)]);
    Ok(())
}

fn empty_and_huge_arrays() -> Outcome {
    let (context, stream) = (Context::new()?, new_stream()?);
    let empty = CudaBuffer::<f32>::zeros(&context, &stream, 0)?;
    assert!(empty.is_empty() && empty.to_vec()?.is_empty());
    assert!(CudaBuffer::<f32>::zeros(&context, &stream, usize::MAX / 4 + 2).is_err());
    Ok(())
}

fn a_transfer_waits_for_its_stream() -> Outcome {
    let (mut pair, stream) = (Pair::new(&Launch::new())?, new_stream()?);
    let window = pair.window(Kind::Cuda, 4 * LEN)?;
    let filled = stream.clone_htod(&numbers())?;
    let [mut ours, back] =
        [(); 2].map(|()| CudaBuffer::<f32>::zeros(&pair.context, &stream, LEN).unwrap());
    pair.endpoint.on_cuda(&stream)?.put(&ours, &window.region).finish()?;

    let hold = pair.worker.hold_cuda(&stream)?;
    stream.memcpy_dtod(&filled, &mut ours)?;
    let put = pair.endpoint.on_cuda(&stream)?.put(&ours, &window.region)?;
    let mark = pair.endpoint.mark_cuda(&stream)?;
    let get = pair.endpoint.after(&mark).get(&back, &window.region)?;
    assert!(!put.is_done() && !get.is_done());
    drop(hold);
    put.finish().and(get.finish())?;
    assert_eq!(back.to_vec()?, numbers());
    Ok(())
}

fn an_earlier_error_skips_no_wait() -> Outcome {
    let (context, stream) = (Context::new()?, new_stream()?);
    let ours = CudaBuffer::<f32>::zeros(&context, &stream, LEN)?;
    let (buffer, error) = (ours.buffer().clone(), DriverError(CUresult::CUDA_ERROR_INVALID_VALUE));
    stream.context().record_err::<()>(Err(error));
    drop(ours);
    let simulator = Simulator::get().expect("this case runs on the simulator");
    let calls = || ["cuEventSynchronize", "cuMemFree_v2"].map(|it| simulator.call_count(it));
    let before = calls();
    drop(buffer);
    eventually("the memory is freed", || Ok(calls()[1] > before[1]))?;
    assert_eq!(calls()[0], before[0] + 1);
    assert_eq!(stream.context().check_err(), Err(error), "the error stays the program's");
    Ok(())
}

fn the_memory_is_freed_once_by_its_last_user() -> Outcome {
    let simulator = Simulator::get().expect("this case runs on the simulator");
    let (context, stream) = (Context::new()?, new_stream()?);
    for (free, adopts) in [("cuMemFreeAsync", true), ("cuMemFree_v2", false)] {
        let slice = stream.clone_htod(&numbers())?;
        let ours = if adopts {
            CudaBuffer::adopt(&context, slice)
        } else {
            CudaBuffer::copy_of(&context, &slice)
        }?;
        let (buffer, before) = (ours.buffer().clone(), simulator.call_count(free));
        drop(ours);
        assert_eq!((buffer.to_elements::<f32>()?, simulator.call_count(free)), (numbers(), before));
        drop(buffer);
        eventually("the memory is freed", || Ok(simulator.call_count(free) == before + 1))?;
        stream.context().check_err()?;
    }
    Ok(())
}

fn the_streams_gpu_is_used() -> Outcome {
    let (context, stream) = (Context::new()?, CudaContext::new(1)?.default_stream());
    let mut ours = CudaBuffer::zeros(&context, &stream, LEN)?;
    stream.memcpy_htod(&numbers(), &mut ours)?;
    assert_eq!(ours.to_vec()?, numbers());
    assert!(!ferrolane_cuda::Driver::init()?.device(0)?.is_active()?);
    Ok(())
}

/// The simulated driver cannot run a kernel with a bare pointer for its parameter.
const _: fn(
    &mut cudarc::driver::LaunchArgs<'static>,
    &'static CudaBuffer<f32>,
    &'static mut CudaBuffer<f32>,
) = |launch, input, output| _ = launch.arg(input).arg(output);
