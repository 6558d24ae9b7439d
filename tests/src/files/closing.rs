//! A write's error reaches a request, a sync or a close, or else becomes a warning.

use std::{fs, sync::Arc, thread, time::Duration};

use ferrolane::{
    Context, ErrorKind, FileOptions, Piece, Refusal,
    uct::{
        Environment, FileBackend, FileDomain, FileIo, FileMode, FileTransfer, MemoryTypes, OpenFile,
    },
};
use ferrolane_harness::{
    Guarded, Kind, Outcome, Suite, assert_error, cases, check_bytes, eventually, pattern, warnings,
};
use ferrolane_tl_storage::Posix;

use super::support::{Behaviour, FullDisk, Rig, Sample, new_path};
use crate::support::{Finish, MIB, behaviours};

pub(super) const BEHAVIOURS: &[Behaviour] =
    behaviours![a_close_waits_for_the_writes, a_close_reports_what_nobody_has_read];

pub(super) fn add(suite: &mut Suite) {
    cases!(
        suite,
        [
            an_error_that_was_read_is_not_reported_again,
            a_cancelled_write_fails_a_sync_but_no_close,
            an_error_that_nobody_reads_is_one_warning,
            a_dropped_worker_waits_for_a_slow_disk,
        ]
    );
}

fn a_close_waits_for_the_writes(rig: &Rig) -> Outcome {
    let (mut sample, local) = (rig.sample(0)?, Guarded::new(&rig.context, rig.kind, MIB)?);
    for offset in (0..4).map(|it| it * MIB) {
        drop(sample.file.write(local.range(), offset)?);
        sample.expect(offset, local.shadow.bytes());
    }
    sample.file.clone().close().finish()?;
    sample.check()?;
    let words = [sample.name(), "is closed"];
    assert_error(sample.file.write(local.range(), 0), ErrorKind::InvalidArgument, &words);
    assert_error(sample.file.sync().finish(), ErrorKind::InvalidArgument, &words);
    Ok(())
}

fn a_close_reports_what_nobody_has_read(rig: &Rig) -> Outcome {
    let (buffer, _full) = (rig.kind.allocate(&rig.context, MIB)?, FullDisk::new()?);
    for is_synced in [false, true] {
        let (sample, offset) = (rig.sample(0)?, FullDisk::END - MIB / 2);
        assert!(sample.file.write(&buffer, FullDisk::END).finish().is_err());
        let _kept = sample.file.write(&buffer, offset)?;
        drop(is_synced.then(|| sample.file.sync()));
        let cause = if is_synced { "before the sync".into() } else { format!("offset {offset}") };
        assert_error(sample.file.clone().close().finish(), ErrorKind::Io, &[sample.name(), &cause]);
        sample.file.close().finish()?;
    }
    Ok(())
}

fn an_error_that_was_read_is_not_reported_again() -> Outcome {
    let (rig, _full) = (Rig::new(Context::builder(), Kind::Heap)?, FullDisk::new()?);
    let (file, buffer) = (rig.sample(0)?.file, rig.context.adopt(vec![1]));
    for _ in 0..100 {
        drop(file.write(&buffer, FullDisk::END)?);
    }
    assert!(file.sync().finish().is_err());
    let error = file.write(&buffer, FullDisk::END)?.wait().unwrap_err();
    assert_eq!(error.raw_os_error(), Some(nix::libc::EFBIG));
    file.close().finish()?;

    // A request may outlive its file.
    let request = rig.sample(0)?.file.write(&buffer, FullDisk::END)?;
    eventually("the write has failed", || Ok(request.is_done()))?;
    assert!(request.finish().is_err());
    Ok(())
}

fn a_cancelled_write_fails_a_sync_but_no_close() -> Outcome {
    let rig = Rig::new(Context::builder(), Kind::Heap)?;
    let (Sample { file, .. }, buffer) = (rig.sample(0)?, rig.context.adopt(vec![1; MIB]));
    let endless = vec![Piece::new(0, MIB); 1 << 17];
    file.write_list(&buffer, &endless, &endless)?.cancel();
    assert_error(file.sync().finish(), ErrorKind::Cancelled, &["before the sync"]);
    file.write_list(&buffer, &endless, &endless)?.cancel();
    Ok(file.close().finish()?)
}

fn an_error_that_nobody_reads_is_one_warning() -> Outcome {
    let (rig, _full) = (Rig::new(Context::builder(), Kind::Heap)?, FullDisk::new()?);
    for ending in ["drop", "sync", "close"] {
        let sample = rig.sample(0)?;
        let name = sample.name().to_owned();
        drop(sample.file.write(&rig.context.adopt(vec![1]), FullDisk::END)?);
        drop((ending == "sync").then(|| sample.file.sync()));
        drop((ending == "close").then(|| sample.file.clone().close()));
        drop(sample);
        assert!(warnings::expect(&name)?.text.contains("nobody read the error"));
    }
    Ok(())
}

/// `posix`, with a pause before each transfer.
struct Slow(Option<Arc<dyn FileIo>>);

const PAUSE: Duration = Duration::from_millis(400);

// SAFETY: it moves the bytes as `posix` does.
unsafe impl FileBackend for Slow {
    fn name(&self) -> &str {
        "slow"
    }

    fn open(&self, _: &Environment, _: bool) -> ferrolane::Result<Box<dyn FileDomain>> {
        Ok(Box::new(Self(None)))
    }
}

impl FileDomain for Slow {
    fn access(&self) -> MemoryTypes {
        MemoryTypes::HOST
    }

    fn attach(&self, file: &Arc<OpenFile>) -> Result<Arc<dyn FileIo>, Refusal> {
        Ok(Arc::new(Self(Some(Posix.attach(file)?))))
    }
}

impl FileIo for Slow {
    fn mode(&self) -> &FileMode {
        self.0.as_ref().expect("it is attached").mode()
    }

    unsafe fn transfer(&self, transfer: &FileTransfer<'_>) -> ferrolane::Result<()> {
        thread::sleep(PAUSE);
        // SAFETY: our caller makes the same promises.
        unsafe { self.0.as_ref().expect("it is attached").transfer(transfer) }
    }
}

fn a_dropped_worker_waits_for_a_slow_disk() -> Outcome {
    let builder = Context::builder().file_backend(Slow(None)).set("file_backend", "slow");
    let context = builder.set("file_threads", "1").set("timeout", "200ms").build()?;
    let (path, bytes) = (new_path(), pattern(4 * MIB));
    let file = context.worker()?.open_with(&path, FileOptions::new().create_new(true))?;
    drop(file.write(&context.adopt(bytes.clone()), 0)?);
    drop(file);
    check_bytes("the file", &fs::read(path)?, &bytes)
}
