//! Each case gives a block the variables that its page speaks of, and checks what it did.

use std::{
    env, fs,
    process::{Command, Stdio},
};

use cudarc::driver::sys::cuMemsetD8Async;
use ferrolane::{
    Access, Buffer, Context, Endpoint, FileOptions, Indices, MemoryType, Stream, Stride, Worker,
};
use ferrolane_cuda::{self as cuda, Driver};
use ferrolane_harness::{Outcome, Suite, cases, pattern, scratch, warnings};

/// Makes this binary the README's program.
pub(crate) const AS_README: &str = "MANUAL_AS_README";

pub(crate) mod readme {
    include!(block!("README-1.rust"));

    pub(crate) fn run() -> Result<()> {
        main()
    }
}

pub(crate) fn add(suite: &mut Suite) {
    cases!(
        suite,
        [every_block_has_a_case, collectives, groups, plugins, settings, topology, views]
    );
    cases!(
        suite,
        [readme, rust, indices, streams, files, cuda, cudarc, memops, stream_words].gpu()
    );
    cases!(
        suite,
        [hook].simulated(1).set("cuda_hook", "y").set("cuda_hook_library", "libcuda.so.1")
    );
}

fn every_block_has_a_case() -> Outcome {
    let run_here = "README-1 collectives-1 cuda-1 cudarc-1 files-1 groups-1 memops-1 memops-2 plugins-1 plugins-2 rust-1 selection-1 streams-1 tensors-1 tensors-2 tensors-3 troubleshooting-1";
    assert_eq!(env!("RUST_BLOCKS"), run_here);
    Ok(())
}

fn readme() -> Outcome {
    let start = |role| {
        let mut command = Command::new(env::current_exe()?);
        command.arg(role).env(AS_README, "y").current_dir(scratch()).stdout(Stdio::piped()).spawn()
    };
    let (mut sender, receiver) = (start("send")?, start("receive")?);
    let received = receiver.wait_with_output()?;
    assert!(sender.wait()?.success() && received.status.success());
    assert_eq!(received.stdout, b"hello\n");
    Ok(())
}

/// A worker, and the two ends of another's connection to it: that one's, and its own.
fn connected(context: &Context) -> Outcome<(Worker, Endpoint, Endpoint)> {
    let owner = context.worker()?;
    let outward = context.worker()?.connect(&owner.address())?;
    let inward = owner.accept().wait()?;
    Ok((owner, outward, inward))
}

fn on_gpu(context: &Context, bytes: &[u8]) -> Outcome<Buffer> {
    let buffer = context.alloc(MemoryType::Cuda, bytes.len())?;
    buffer.write(0, bytes)?;
    Ok(buffer)
}

fn new_stream() -> Outcome<cuda::Stream> {
    Ok(cuda::Stream::new(&Driver::init()?.device(0)?.primary_context()?)?)
}

fn cudarc() -> Outcome {
    let context = Context::builder().set("strict", "y").build()?;
    let (owner, endpoint, _inward) = connected(&context)?;
    let theirs = context.alloc(MemoryType::Cuda, 16)?;
    let exposed = owner.expose(&theirs, Access::ReadWrite)?;
    let key = exposed.key();
    let weights = include!(block!("cudarc-1.rust"));
    assert_eq!(theirs.to_elements::<f32>()?, [0.5, 1.5, 2.5, 3.5]);
    assert_eq!(weights.to_vec()?, [0.5, 1.5, 2.5, 3.5]);
    Ok(())
}

fn rust() -> Outcome {
    const BLOCK: usize = 32 << 10;
    let (context, bytes) = (Context::new()?, pattern(128 * BLOCK));
    let (cache, target) =
        (on_gpu(&context, &bytes)?, context.alloc(MemoryType::Cuda, bytes.len())?);
    let (owner, endpoint, _inward) = connected(&context)?;
    let region = owner.expose(&target, Access::ReadWrite)?;
    let key = region.key();
    include!(block!("tensors-1.rust"));
    assert_eq!(owner.notification().wait()?.header(), b"request 1");
    assert!(target.to_vec()?[90 * BLOCK..][..BLOCK] == bytes[BLOCK..][..BLOCK]);

    let into = context.adopt(vec![0; 4096]);
    let received = owner.recv(1, &into)?;
    include!(block!("rust-1.rust"));
    assert_eq!((received.wait()?.len, into.to_vec()?), (4096, vec![7; 4096]));
    Ok(())
}

fn indices() -> Outcome {
    let (context, bytes, own_stream) = (Context::new()?, pattern(128), new_stream()?);
    let (cache, target) = (on_gpu(&context, &bytes)?, on_gpu(&context, &[0; 128])?);
    let table = on_gpu(&context, &[5i64, 6, 1, -1].map(i64::to_ne_bytes).concat())?;
    let (owner, endpoint, _inward) = connected(&context)?;
    let (region, stride) = (owner.expose(&target, Access::ReadWrite)?, Stride::new(1, 128));
    let (ours, theirs) = (cache.blocks(stride)?, endpoint.import(&region.key())?.blocks(stride)?);
    // SAFETY: the stream outlives the call.
    let stream = unsafe { Stream::from_raw(own_stream.handle()) };
    include!(block!("tensors-2.rust"));
    let arrived = target.to_vec()?;
    assert_eq!([7, 90, 12].map(|n| arrived[n]), [5, 6, 1].map(|n| bytes[n]));
    Ok(())
}

fn views() -> Outcome {
    let (context, tokens, bytes) = (Context::new()?, 3, pattern(3 * 2048));
    let (cache, target) = (context.adopt(bytes.clone()), context.alloc(MemoryType::Host, 3 * 512)?);
    let (owner, endpoint, _inward) = connected(&context)?;
    let region = owner.expose(&target, Access::ReadWrite)?;
    let remote = endpoint.import(&region.key())?;
    include!(block!("tensors-3.rust"));
    assert!(target.to_vec()?.chunks(512).eq(bytes.chunks(2048).map(|token| &token[512..1024])));
    Ok(())
}

fn streams() -> Outcome {
    let (context, own_stream, zeroes) = (Context::new()?, new_stream()?, [0; 4096]);
    let (source, target) = (on_gpu(&context, &zeroes)?, on_gpu(&context, &zeroes)?);
    let (used, cu_stream) = (on_gpu(&context, &zeroes)?, own_stream.handle());
    let (consumer, to_consumer, to_producer) = connected(&context)?;
    let (region, signal) = (consumer.expose(&target, Access::ReadWrite)?, consumer.signal()?);
    let remote = to_consumer.import(&region.key())?;
    let ready = to_consumer.import_signal(&signal.key())?;
    let address = |buffer: &Buffer| buffer.as_ptr() as usize;
    // SAFETY: the buffer outlives the stream's work.
    let launch_fill = |it: &Buffer, _| unsafe { own_stream.fill(address(it), 7, it.len()) };
    // SAFETY: so do these two, which are equally long.
    let launch_use = |it, _| unsafe { own_stream.copy(address(&used), address(it), used.len()) };
    include!(block!("streams-1.rust"));
    own_stream.synchronize()?;
    assert_eq!(used.to_vec()?, [7; 4096]);
    Ok(())
}

fn files() -> Outcome {
    warnings::allow("refuses O_DIRECT");
    let (context, own_stream, block_size) = (Context::new()?, new_stream()?, 4096);
    let (worker, bytes) = (context.worker()?, pattern(8 * block_size));
    let blocks = on_gpu(&context, &bytes)?.blocks(Stride::new(block_size, 8))?;
    // SAFETY: it lives until the case ends.
    let stream = unsafe { Stream::from_raw(own_stream.handle()) };
    env::set_current_dir(scratch())?;
    fs::write("weights.bin", &bytes)?;
    let weights = include!(block!("files-1.rust"));
    assert!(weights.to_vec()? == bytes);
    let block = |index: usize| &bytes[index * block_size..][..block_size];
    assert!(fs::read("kv.bin")? == [block(7), block(3)].concat());
    Ok(())
}

fn hook() -> Outcome {
    let (context, stream) = (Context::new()?, new_stream()?);
    let buffer = on_gpu(&context, &[0; 64])?;
    let _current = stream.context().enter()?;
    // Calls through our own wrappers never count as the program's work.
    // SAFETY: the buffer outlives the stream's work.
    let run_task = || unsafe {
        cuMemsetD8Async(buffer.as_ptr() as u64, 1, buffer.len(), stream.handle() as _).result()
    };
    let pending = include!(block!("troubleshooting-1.rust"));
    stream.synchronize()?;
    assert_eq!(Vec::from_iter(pending.iter().map(|work| work.stream)), [stream.handle()]);
    warnings::expect("scope `decode`").map(drop)
}

fn collectives() -> Outcome {
    let data = include!(block!("collectives-1.rust"));
    assert_eq!(data.to_elements::<f32>()?, [1.5, 2.0]);
    Ok(())
}

fn groups() -> Outcome {
    let (grid, output) = include!(block!("groups-1.rust"));
    assert_eq!((grid.group().size(), output.len()), (1, 96 * 64 * 48 * 8));
    Ok(())
}

fn cuda() -> Outcome {
    let memory = include!(block!("cuda-1.rust"));
    assert_ne!(memory.address(), 0);
    Ok(())
}

fn memops() -> Outcome {
    let (_words, done) = include!(block!("memops-1.rust"));
    // SAFETY: it is a word of pinned memory, whose stream has finished.
    assert_eq!(unsafe { *(done as *const u32) }, 1);
    Ok(())
}

fn stream_words() -> Outcome {
    let (context, stream) = (Context::new()?, new_stream()?);
    let (input, output) = (context.alloc(MemoryType::Cuda, 64)?, on_gpu(&context, &[0; 64])?);
    let [from, to] = [&input, &output].map(|buffer| buffer.as_ptr() as usize);
    // SAFETY: the buffers outlive the stream's work.
    let launch_step = |stream: &cuda::Stream| unsafe { stream.copy(to, from, 64) };
    let prepare_input = || {
        std::thread::sleep(std::time::Duration::from_millis(20));
        input.write(0, &[7; 64])
    };
    include!(block!("memops-2.rust"));
    assert_eq!(output.to_vec()?, [7; 64]);
    Ok(())
}

/// These blocks are excerpts of a crate that `.ci/parts/plugins` builds and runs.
fn plugins() -> Outcome {
    let excerpts = [
        (
            include_str!(block!("plugins-1.rust")),
            include_str!("../../../../examples/plugin/src/lib.rs"),
        ),
        (
            include_str!(block!("plugins-2.rust")),
            include_str!("../../../../examples/plugin/tests/conformance.rs"),
        ),
    ];
    for (excerpt, whole) in excerpts {
        let mut lines = whole.lines();
        for line in excerpt.lines().filter(|line| !matches!(*line, "" | "{" | "}")) {
            assert!(lines.any(|it| it == line), "the example plugin lacks `{line}`");
        }
    }
    Ok(())
}

fn topology() -> Outcome {
    env::set_current_dir(scratch())?;
    fs::write("machine.xml", include_str!("../../../../topology/tests/machines/nvswitch.xml"))?;
    include!(block!("selection-1.rust"));
    Ok(())
}

fn settings() -> Outcome {
    let file = scratch().join("settings.toml");
    fs::write(&file, include_str!(block!("settings-1.toml")))?;
    let launch = ferrolane_harness::Launch::new().set("config", file);
    let mut peer = launch.spawn((), |()| Ok(Context::new()?))?;
    let strict = peer.call((), |context, ()| Ok(context.setting_values().flag("strict")))?;
    assert_eq!(strict, Some(true));
    Ok(())
}
