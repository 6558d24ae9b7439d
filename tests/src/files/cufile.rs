//! The order of cuFile's calls, and its failures. The simulated library aborts on any misuse.

use ferrolane::{Context, ErrorKind, FileOptions, MemoryType, Piece, Request};
use ferrolane_cuda::{CaptureMode, Driver, Stream};
use ferrolane_harness::{
    Kind, Outcome, Suite, assert_error, cases, check_bytes, eventually, scratch, skip,
};
use ferrolane_sim_cuda::Simulator;

use super::support::{CUFILE, Rig, Sample, provide_cufile, traced_calls};
use crate::support::{Finish, MIB};

const REGISTERED: (&str, &str) = ("register_bufs", "y");
const ASYNC: (&str, &str) = ("file_async", "y");

pub(super) fn add(suite: &mut Suite) {
    let trace = "SIM_CUFILE_TRACE";
    cases!(
        suite,
        [
            everything_is_undone_in_reverse,
            buffers_are_not_registered_by_default,
            buffers_in_one_allocation_share_its_registration,
            async_makes_only_stream_calls,
            no_call_spoils_a_capture,
        ]
        .simulated(1)
        .env(trace, "trace")
    );
    cases!(suite, [short_counts_are_continued].simulated(1).env("SIM_CUFILE_SHORT", "1000"));
    cases!(
        suite,
        [a_start_that_would_hang_is_refused].simulated(1).env("SIM_CUFILE_VERSION", "1200")
    );
    cases!(suite, [partial_blocks_are_written_one_at_a_time].simulated(1));
    let mut failing = |failure: &str, body: Box<dyn FnOnce() -> Outcome>| {
        let name = format!("failing::{}", failure.replace(':', "_"));
        suite.case(name, body).simulated(1).env(trace, "trace").env("SIM_CUFILE_FAIL", failure);
    };
    failing("cuFileDriverOpen:5033", Box::new(a_failed_start_is_named));
    failing("cuFileBufRegister:5036:2", Box::new(a_failed_registration_frees_the_buffer));
    failing("cuFileBatchIOSetUp:5039", Box::new(a_list_needs_no_batch));
    for (failure, settings, pieces, kind, words) in [
        ("cuFileRead:5:1", &[CUFILE, REGISTERED][..], 1, ErrorKind::Io, "Input/output error"),
        ("cuFileRead:5014:1", &[CUFILE], 1, ErrorKind::Device, "leaves its allocation"),
        ("cuFileRead:7777:1", &[CUFILE], 1, ErrorKind::Io, "cuFile error 7777"),
        ("entry:5:3", &[CUFILE, REGISTERED], 9, ErrorKind::Io, "100 bytes at offset 1200"),
        ("entry:5030:12", &[CUFILE], 16, ErrorKind::Io, "cuFile error 5030"),
        ("cuFileBatchIOSubmit:5037:1", &[CUFILE], 9, ErrorKind::Io, "cuFileBatchIOSubmit"),
        ("cuFileBatchIOGetStatus:5041:2", &[CUFILE], 9, ErrorKind::Io, "cuFileBatchIOGetStatus"),
        ("cuFileStreamRegister:5038:1", &[CUFILE, ASYNC], 1, ErrorKind::Io, "not supported"),
        ("cuFileReadAsync:5022:4", &[CUFILE, ASYNC], 9, ErrorKind::Io, "100 bytes at offset 600"),
        ("result:5044:2", &[CUFILE, ASYNC], 9, ErrorKind::Io, "100 bytes at offset 200"),
    ] {
        failing(failure, Box::new(move || a_read_fails_once(settings, pieces, (kind, words))));
    }
}

/// Reads every other 100 bytes.
fn read_pieces(
    sample: &Sample,
    buffer: &ferrolane::Buffer,
    count: usize,
) -> ferrolane::Result<Request> {
    let pieces = |step: usize| Vec::from_iter((0..count).map(|at| Piece::new(at * step, 100)));
    sample.file.read_list(buffer, &pieces(100), &pieces(200))
}

fn check_pieces(sample: &Sample, buffer: &ferrolane::Buffer, count: usize) -> Outcome {
    let expected = sample.bytes.chunks(100).step_by(2).take(count).flatten().copied();
    check_bytes("the buffer", &buffer.to_vec()?[..count * 100], &Vec::from_iter(expected))
}

/// The calls so far, once the driver has been closed. Repeats and batches' entries are left out.
fn calls_until_closed() -> Outcome<Vec<String>> {
    let is_closed = || Ok(traced_calls().last().is_some_and(|call| call == "cuFileDriverClose"));
    eventually("the driver is closed", is_closed)?;
    assert!(!scratch().join("cufile.log").exists());
    let mut calls = traced_calls();
    calls.retain(|call| call.starts_with("cuFile"));
    calls.dedup();
    Ok(calls.iter().map(|call| call.trim_start_matches("cuFile").to_owned()).collect())
}

/// Makes a buffer, opens a file, reads a range and a list, writes, and drops it all.
fn calls_of_a_round(settings: &[(&str, &str)]) -> Outcome<String> {
    let rig = Rig::on(settings, Kind::Cuda)?;
    let (buffer, sample) = (rig.context.alloc(MemoryType::Cuda, 4096)?, rig.sample(4096)?);
    sample.file.read(&buffer, 0).finish()?;
    read_pieces(&sample, &buffer, 9).finish()?;
    check_pieces(&sample, &buffer, 9)?;
    sample.file.write(buffer.slice(1, 9), 0).finish()?;
    drop(sample);
    drop(buffer);
    drop(rig);
    let calls = calls_until_closed()?.join(" ");
    // `Rig::on` tries a file of its own first.
    let start = "DriverOpen DriverGetProperties HandleRegister HandleDeregister ";
    Ok(calls.strip_prefix(start).unwrap_or_else(|| panic!("the calls are {calls}")).into())
}

fn everything_is_undone_in_reverse() -> Outcome {
    assert_eq!(
        calls_of_a_round(&[CUFILE, REGISTERED])?,
        "BufRegister HandleRegister Read BatchIOSetUp BatchIOSubmit BatchIOGetStatus Write \
         HandleDeregister BufDeregister BatchIODestroy DriverClose"
    );
    Ok(())
}

fn buffers_are_not_registered_by_default() -> Outcome {
    let calls = calls_of_a_round(&[CUFILE])?;
    assert!(calls.contains("Read") && !calls.contains("Buf"), "{calls}");
    Ok(())
}

fn async_makes_only_stream_calls() -> Outcome {
    assert_eq!(
        calls_of_a_round(&[CUFILE, ASYNC])?,
        "HandleRegister StreamRegister ReadAsync WriteAsync HandleDeregister StreamDeregister \
         DriverClose"
    );
    Ok(())
}

fn no_call_spoils_a_capture() -> Outcome {
    let stream = Stream::new(&Driver::init()?.device(0)?.primary_context()?)?;
    stream.begin_capture(CaptureMode::Global)?;
    calls_of_a_round(&[CUFILE, REGISTERED])?;
    Ok(stream.end_capture().map(drop)?)
}

fn count_of(call: &str) -> usize {
    traced_calls().iter().filter(|traced| *traced == call).count()
}

fn buffers_in_one_allocation_share_its_registration() -> Outcome {
    let rig = Rig::on(&[CUFILE, REGISTERED], Kind::Cuda)?;
    let (sample, whole) = (rig.sample(100)?, Kind::UserCuda.allocate(&rig.context, 1000)?);
    // SAFETY: the range lies inside `whole`, which is the owner.
    let part = unsafe { rig.context.register(whole.as_ptr().wrapping_add(7), 100, whole.clone()) }?;
    for kind in [Kind::Host, Kind::Managed] {
        kind.allocate(&rig.context, 8)?;
    }
    let gpu = Driver::init()?.device(0)?.primary_context()?;
    let chunks = ferrolane_cuda::VirtualMemory::new(&gpu, 4 << 20, 2 << 20, true)?;
    // SAFETY: the range lies inside `chunks`, which is the owner.
    let across =
        unsafe { rig.context.register((chunks.address() + 7) as *mut u8, 3 << 20, chunks) }?;
    sample.file.read(across.slice(0, 100), 0).finish()?;
    sample.file.read(&part, 0).finish()?;
    drop(part);
    check_bytes("the buffer", &whole.to_vec()?[7..107], &sample.bytes)?;
    assert_eq!((count_of("cuFileBufRegister"), count_of("cuFileBufDeregister")), (1, 0));
    drop(whole);
    eventually("it is deregistered", || Ok(count_of("cuFileBufDeregister") == 1))
}

fn short_counts_are_continued() -> Outcome {
    for settings in [&[CUFILE][..], &[CUFILE, ASYNC]] {
        let rig = Rig::on(settings, Kind::Cuda)?;
        let (mut sample, buffer) = (rig.sample(9000)?, rig.context.alloc(MemoryType::Cuda, 9000)?);
        let halves = [Piece::new(4500, 4500), Piece::new(0, 4500)];
        sample.file.read_list(&buffer, &halves, &halves).finish()?;
        sample.file.write(&buffer, 1).finish()?;
        sample.expect(1, &sample.bytes.clone());
        sample.check()?;
    }
    Ok(())
}

fn partial_blocks_are_written_one_at_a_time() -> Outcome {
    ferrolane_harness::warnings::allow("refuses O_DIRECT");
    let rig = Rig { options: FileOptions::new().direct(true), ..Rig::on(&[CUFILE], Kind::Cuda)? };
    let (mut sample, buffer) = (rig.sample(200)?, rig.context.alloc(MemoryType::Cuda, 1)?);
    let writes = Vec::from_iter((0..200).map(|offset| sample.file.write(&buffer, offset)));
    writes.into_iter().try_for_each(Finish::finish)?;
    sample.expect(0, &[0; 200]);
    sample.check()
}

fn a_failed_start_is_named() -> Outcome {
    provide_cufile()?;
    let context = Context::builder().set(CUFILE.0, CUFILE.1).set(REGISTERED.0, "y").build()?;
    let words = ["cuFileDriverOpen", "5033", "CUFILE_LOGFILE_PATH"];
    assert_error(context.worker()?.open("libcufile.so.0"), ErrorKind::NoPath, &words);
    assert_error(context.alloc(MemoryType::Cuda, 8), ErrorKind::NoPath, &words);
    drop(context);
    assert_eq!(traced_calls(), ["cuFileDriverOpen"]);
    assert!(!scratch().join("cufile.log").exists());
    Ok(())
}

fn a_start_that_would_hang_is_refused() -> Outcome {
    if std::fs::File::open("/proc/modules").is_ok() {
        return skip("this kernel has /proc/modules");
    }
    provide_cufile()?;
    let worker = Context::builder().set(CUFILE.0, CUFILE.1).build()?.worker()?;
    assert_error(worker.open("libcufile.so.0"), ErrorKind::NoPath, &["/proc/modules", "posix"]);
    Ok(())
}

fn a_failed_registration_frees_the_buffer() -> Outcome {
    let rig = Rig::on(&[CUFILE, REGISTERED], Kind::Cuda)?;
    let (simulator, first) =
        (Simulator::get().expect("it is simulated"), rig.context.alloc(MemoryType::Cuda, MIB)?);
    let frees = simulator.call_count("cuMemFree_v2");
    let second = rig.context.alloc(MemoryType::Cuda, MIB);
    assert_error(second, ErrorKind::OutOfResources, &["cuFileBufRegister", "1048576 bytes"]);
    eventually("it is freed", || Ok(simulator.call_count("cuMemFree_v2") == frees + 1))?;
    drop((first, rig));
    calls_until_closed()?;
    assert_eq!(count_of("cuFileBufDeregister"), 1);
    Ok(())
}

fn a_list_needs_no_batch() -> Outcome {
    let rig = Rig::on(&[CUFILE], Kind::Cuda)?;
    let (sample, buffer) = (rig.sample(9000)?, rig.context.alloc(MemoryType::Cuda, 9000)?);
    read_pieces(&sample, &buffer, 40).finish()?;
    assert_eq!(count_of("cuFileRead"), 40);
    check_pieces(&sample, &buffer, 40)
}

/// The next read works, and everything is still undone at the end.
fn a_read_fails_once(
    settings: &[(&str, &str)],
    pieces: usize,
    (kind, words): (ErrorKind, &str),
) -> Outcome {
    let rig = Rig::on(settings, Kind::Cuda)?;
    let (sample, buffer) = (rig.sample(9000)?, rig.context.alloc(MemoryType::Cuda, 9000)?);
    let failed = read_pieces(&sample, &buffer, pieces).finish();
    assert_error(failed, kind, &[sample.name(), "bytes at offset", words]);
    read_pieces(&sample, &buffer, pieces).finish()?;
    check_pieces(&sample, &buffer, pieces)?;
    drop((sample, buffer, rig));
    calls_until_closed().map(drop)
}
