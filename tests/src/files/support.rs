//! Files with known bytes, and a worker on each backend.

use std::{
    env, fs,
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use ferrolane::{Context, ContextBuilder, File, FileOptions, Reason, Worker};
use ferrolane_harness::{
    Kind, Outcome, Suite, check_bytes, driver_is_simulated, pattern, scratch, skip,
};
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    signal::{SigHandler, Signal, signal},
};

/// A worker, and how a behaviour is to use it.
pub(super) struct Rig {
    pub context: Context,
    pub worker: Worker,
    pub kind: Kind,
    pub options: FileOptions,
}

/// A file, and what it should hold.
pub(super) struct Sample {
    pub file: File,
    pub bytes: Vec<u8>,
}

/// A name that no file of this case has.
pub(super) fn new_path() -> PathBuf {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    scratch().join(format!("file {}.bin", NEXT.fetch_add(1, Relaxed)))
}

impl Rig {
    pub(super) fn new(builder: ContextBuilder, kind: Kind) -> Outcome<Self> {
        let context = builder.build()?;
        Ok(Self { worker: context.worker()?, context, kind, options: FileOptions::new() })
    }

    /// With these settings, and with cuFile if they name it.
    pub(super) fn on(settings: &[(&str, &str)], kind: Kind) -> Outcome<Self> {
        let builder = settings.iter().fold(Context::builder(), |it, (name, to)| it.set(*name, to));
        let rig = Self::new(builder, kind)?;
        if settings.contains(&CUFILE) {
            provide_cufile()?;
            require_cufile(&rig)?;
        }
        Ok(rig)
    }

    /// A writable file of `len` random bytes.
    pub(super) fn sample(&self, len: usize) -> Outcome<Sample> {
        let (path, bytes) = (new_path(), pattern(len));
        fs::write(&path, &bytes)?;
        Ok(Sample { file: self.worker.open_with(path, self.options.write(true))?, bytes })
    }
}

impl Sample {
    pub(super) fn name(&self) -> &str {
        self.file.path().to_str().expect("the path is text")
    }

    /// Notes that these bytes should have landed at `offset`.
    pub(super) fn expect(&mut self, offset: usize, bytes: &[u8]) {
        let end = offset + bytes.len();
        if !bytes.is_empty() {
            self.bytes.resize(end.max(self.bytes.len()), 0);
            self.bytes[offset..end].copy_from_slice(bytes);
        }
    }

    #[track_caller]
    pub(super) fn check(&self) -> Outcome {
        check_bytes("the file", &fs::read(self.file.path())?, &self.bytes)
    }
}

/// While it lives, a limit on the size of files stands in for a full disk.
pub(super) struct FullDisk((u64, u64));

impl FullDisk {
    /// The limit also holds for the memory files that buffers are made of.
    pub(super) const END: usize = 64 << 20;

    pub(super) fn new() -> Outcome<Self> {
        // SAFETY: ignoring a signal runs no code.
        unsafe { signal(Signal::SIGXFSZ, SigHandler::SigIgn) }?;
        let before = getrlimit(Resource::RLIMIT_FSIZE)?;
        setrlimit(Resource::RLIMIT_FSIZE, Self::END as u64, before.1)?;
        Ok(Self(before))
    }
}

impl Drop for FullDisk {
    fn drop(&mut self) {
        setrlimit(Resource::RLIMIT_FSIZE, self.0.0, self.0.1).expect("the hard limit is as it was");
    }
}

/// On the simulated driver, makes the simulated cuFile the one that is found. The case then works
/// in its scratch folder, where a stray log would show.
pub(super) fn provide_cufile() -> Outcome {
    env::set_current_dir(scratch())?;
    if driver_is_simulated() && !scratch().join("libcufile.so.0").exists() {
        // SAFETY: the library's initialisers ask nothing of their caller. It is never unloaded.
        unsafe { libloading::Library::new(ferrolane_sim_cufile::install(&scratch())?) }?;
    }
    Ok(())
}

/// The names of the simulated cuFile's calls, in a case that has it write the file `trace`.
pub(super) fn traced_calls() -> Vec<String> {
    let trace = fs::read_to_string(scratch().join("trace")).unwrap_or_default();
    trace.lines().filter_map(|line| line.split(' ').next()).map(String::from).collect()
}

/// A real cuFile may be missing, or refuse the scratch folder's disk.
fn require_cufile(rig: &Rig) -> Outcome {
    match rig.worker.open_with(new_path(), FileOptions::new().create_new(true)) {
        Err(error) if !driver_is_simulated() => match error.refusal().map(|it| it.reason) {
            Some(Reason::NoLibrary | Reason::FileRefused) => skip(error),
            _ => Err(error.into()),
        },
        opened => Ok(opened.map(drop)?),
    }
}

pub(super) type Behaviour = (&'static str, fn(&Rig) -> Outcome);

/// A case's name, its settings, and its kinds of memory.
type Variant = (&'static str, &'static [(&'static str, &'static str)], &'static [Kind]);

pub(super) const CUFILE: (&str, &str) = ("file_backend", "cufile");
const VARIANTS: &[Variant] = &[
    ("posix_on_the_host", &[], &[Kind::Heap]),
    ("posix_on_the_gpu", &[("file_staging", "16M")], &[Kind::UserCuda, Kind::Managed]),
    ("cufile", &[CUFILE], &[Kind::Cuda, Kind::Host]),
    ("cufile_registered", &[CUFILE, ("register_bufs", "y")], &[Kind::UserCuda]),
    ("cufile_async", &[CUFILE, ("file_async", "y")], &[Kind::Cuda]),
    (
        "cufile_registered_async",
        &[CUFILE, ("register_bufs", "y"), ("file_async", "y")],
        &[Kind::UserCuda],
    ),
];

/// Adds one case for each variant, which runs all the behaviours. Its first kind of memory is also
/// tried with `O_DIRECT`.
pub(super) fn add_on_each_backend(
    suite: &mut Suite,
    group: &str,
    behaviours: &'static [Behaviour],
) {
    let on_streams = group == "streams";
    for &(name, settings, kinds) in VARIANTS {
        let body = move || {
            let mut rig = Rig::on(settings, kinds[0])?;
            ferrolane_harness::warnings::allow("refuses O_DIRECT");
            for (kind, direct) in kinds.iter().map(|&it| (it, false)).chain([(kinds[0], true)]) {
                (rig.kind, rig.options) = (kind, FileOptions::new().direct(direct));
                for (name, behaviour) in behaviours {
                    println!("{name}: {kind} memory, direct: {direct}");
                    behaviour(&rig)?;
                }
            }
            assert!(!scratch().join("cufile.log").exists());
            Ok(())
        };
        suite
            .case(format_args!("{group}::{name}"), body)
            .gpu_if(on_streams || kinds[0].needs_gpu());
    }
}
