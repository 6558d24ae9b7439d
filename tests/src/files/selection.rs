//! Which backend takes a file, and why not the other.

use std::{fs, path::PathBuf, sync::Arc};

use ferrolane::{
    Context, ErrorKind, FileExplanation, FileOptions,
    MemoryType::{Cuda, CudaManaged, Host},
    Protocol, Reason, Refusal,
    uct::{Environment, FileBackend, FileDomain, FileIo, MemoryTypes, OpenFile},
};
use ferrolane_harness::{
    Kind, Outcome, Suite, assert_error, cases, check_bytes, scratch, skip, warnings,
};
use ferrolane_tl_storage::Cufile;

use super::support::{CUFILE, Rig, new_path, provide_cufile, traced_calls};
use crate::support::{Finish, assert_rejected};

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [the_options_of_cufile_are_refused_without_it, wrong_settings_are_refused]);
    cases!(suite, [a_failed_create_spares_the_file_that_took_its_name]);
    cases!(suite, [posix_serves_where_cufile_is_missing].simulated(1));
    cases!(
        suite,
        [compatibility_mode_is_taken_only_by_name].simulated(1).env("SIM_CUFILE_TRACE", "trace")
    );
    cases!(suite, [a_direct_path_is_taken].simulated(1).env("SIM_CUFILE_DIRECT", "1"));
    cases!(
        suite,
        [a_refused_file_is_a_fallback]
            .simulated(1)
            .env("SIM_CUFILE_DIRECT", "1")
            .env("SIM_CUFILE_FAIL", "cuFileHandleRegister:5027")
    );
}

#[track_caller]
fn assert_path(explanation: &FileExplanation, expected: (&str, &str, Protocol)) {
    let FileExplanation { backend, mode, protocol, .. } = explanation;
    assert_eq!((&**backend, *mode, *protocol), expected, "{explanation:#?}");
}

fn the_options_of_cufile_are_refused_without_it() -> Outcome {
    for option in ["register_bufs", "file_async"] {
        let with =
            |backend| Context::builder().set("file_backend", backend).set(option, "y").build();
        for backend in ["auto", "posix"] {
            assert_error(
                with(backend),
                ErrorKind::Config,
                &[option, "only with the cufile backend"],
            );
        }
        with(" CuFile ")?;
    }
    Ok(())
}

fn wrong_settings_are_refused() -> Outcome {
    for (name, value, words) in [
        ("file_backend", "cufil", "did you mean `cufile`"),
        ("file_threads", "0", "from 1 to 64"),
        ("file_threads", "many", "from 1 to 64"),
        ("file_staging", "1G", "from 8M to 128M"),
    ] {
        assert_error(Context::builder().set(name, value).build(), ErrorKind::Config, &[words]);
    }
    Ok(())
}

fn posix_serves_where_cufile_is_missing() -> Outcome {
    // SAFETY: cuFile's initialisers ask nothing of their caller.
    if unsafe { libloading::Library::new("libcufile.so.0") }.is_ok() {
        return skip("this machine has cuFile");
    }
    let file = Rig::on(&[], Kind::Cuda)?.sample(8)?.file;
    assert_path(&file.explain(Host)?, ("posix", "page_cache", Protocol::Direct));
    let on_gpu = file.explain(Cuda)?;
    assert_path(&on_gpu, ("posix", "page_cache", Protocol::Staged));
    assert!(assert_rejected(&on_gpu.rejected, "cufile", Reason::NoLibrary).remedy.is_some());

    let worker = Context::builder().set("file_backend", "cufile").build()?.worker()?;
    let path = new_path();
    let created = worker.open_with(&path, FileOptions::new().create_new(true));
    assert_error(created, ErrorKind::NoPath, &["libcufile.so.0", "no_library"]);
    assert!(!path.exists());
    Ok(())
}

/// A backend that puts another file at this path, and then refuses.
#[derive(Clone)]
struct Usurper(PathBuf);

// SAFETY: it takes no file, and so touches no memory.
unsafe impl FileBackend for Usurper {
    fn name(&self) -> &str {
        "usurper"
    }

    fn open(&self, _: &Environment, _: bool) -> ferrolane::Result<Box<dyn FileDomain>> {
        Ok(Box::new(self.clone()))
    }
}

impl FileDomain for Usurper {
    fn access(&self) -> MemoryTypes {
        MemoryTypes::HOST
    }

    fn attach(&self, _: &Arc<OpenFile>) -> Result<Arc<dyn FileIo>, Refusal> {
        fs::remove_file(&self.0).and_then(|()| fs::write(&self.0, "another's")).unwrap();
        Err(Refusal::new(Reason::FileRefused, "it takes no file"))
    }
}

fn a_failed_create_spares_the_file_that_took_its_name() -> Outcome {
    let path = new_path();
    let builder = Context::builder().file_backend(Usurper(path.clone()));
    let worker = builder.set("file_backend", "usurper").build()?.worker()?;
    let created = worker.open_with(&path, FileOptions::new().create_new(true));
    assert_error(created, ErrorKind::NoPath, &["it takes no file"]);
    assert_eq!(fs::read_to_string(path)?, "another's");
    Ok(())
}

fn compatibility_mode_is_taken_only_by_name() -> Outcome {
    provide_cufile()?;
    let builder = Context::builder().file_backend(Cufile::with_module_at(new_path()));
    let by_default = Rig::new(builder, Kind::Cuda)?.sample(8)?.file.explain(Cuda)?;
    assert_path(&by_default, ("posix", "page_cache", Protocol::Staged));
    let refusal = assert_rejected(&by_default.rejected, "cufile", Reason::CompatMode);
    assert!(refusal.message.contains("nvidia-fs"), "{refusal}");
    assert_eq!(traced_calls(), [""; 0]);

    let file = Rig::on(&[("file_backend", "cufile")], Kind::Cuda)?.sample(8)?.file;
    for memory in [Host, Cuda, CudaManaged] {
        let by_name = file.explain(memory)?;
        assert_path(&by_name, ("cufile", "compat", Protocol::Direct));
        assert_rejected(&by_name.rejected, "posix", Reason::Disabled);
    }
    let options = FileOptions::new().direct(true);
    let direct = Rig { options, ..Rig::on(&[CUFILE], Kind::Cuda)? }.sample(8)?.file;
    assert_path(&direct.explain(Cuda)?, ("cufile", "compat", Protocol::Direct));
    Ok(())
}

/// A machine with `nvidia-fs`, and files that are opened with `O_DIRECT`.
fn with_module(strict: bool) -> Outcome<Rig> {
    if nix::sys::statfs::statfs(&scratch())?.filesystem_type() != nix::sys::statfs::EXT4_SUPER_MAGIC
    {
        return skip("the scratch folder is not on ext4");
    }
    let module = new_path();
    fs::write(&module, "2.26")?;
    let builder = Context::builder().file_backend(Cufile::with_module_at(module));
    let rig = Rig::new(builder.set("strict", strict), Kind::Cuda)?;
    Ok(Rig { options: FileOptions::new().direct(true), ..rig })
}

fn a_direct_path_is_taken() -> Outcome {
    provide_cufile()?;
    let rig = with_module(true)?;
    let (sample, buffer) = (rig.sample(9000)?, rig.context.alloc(Cuda, 9000)?);
    assert_path(&sample.file.explain(Cuda)?, ("cufile", "gpudirect", Protocol::Direct));
    assert_path(&sample.file.explain(Host)?, ("posix", "o_direct", Protocol::Direct));
    assert_path(&sample.file.explain(CudaManaged)?, ("posix", "o_direct", Protocol::Staged));
    sample.file.read(&buffer, 0).finish()?;
    check_bytes("the buffer", &buffer.to_vec()?, &sample.bytes)?;

    let cached = rig.worker.open(sample.file.path())?.explain(Cuda)?;
    assert_path(&cached, ("posix", "page_cache", Protocol::Staged));
    let refusal = assert_rejected(&cached.rejected, "cufile", Reason::CompatMode);
    assert!(refusal.message.contains("O_DIRECT"), "{refusal}");

    let by_name = Rig { options: rig.options, ..Rig::on(&[CUFILE], Kind::Cuda)? }.sample(8)?.file;
    for (memory, mode) in [(Cuda, "gpudirect"), (Host, "compat"), (CudaManaged, "compat")] {
        assert_path(&by_name.explain(memory)?, ("cufile", mode, Protocol::Direct));
    }
    Ok(())
}

fn a_refused_file_is_a_fallback() -> Outcome {
    provide_cufile()?;
    let rig = with_module(false)?;
    let buffer = rig.context.alloc(Cuda, 9000)?;
    for _ in 0..2 {
        let sample = rig.sample(9000)?;
        sample.file.read(&buffer, 0).finish()?;
        check_bytes("the buffer", &buffer.to_vec()?, &sample.bytes)?;
        assert_rejected(&sample.file.explain(Cuda)?.rejected, "cufile", Reason::FileRefused);
    }
    warnings::expect("falls back to staging over posix")?;

    let strict = with_module(true)?;
    let read = strict.sample(8)?.file.read(&strict.context.alloc(Cuda, 8)?, 0);
    assert_error(read, ErrorKind::NoPath, &["FERROLANE_STRICT", "5027"]);
    Ok(())
}
