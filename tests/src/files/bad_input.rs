//! An error that names the file and the range, and never a success with missing bytes.

use std::fs;

use ferrolane::{Context, ErrorKind, FileOptions, Piece, Stride};
use ferrolane_harness::{
    Guarded, Kind, Launch, Outcome, Suite, assert_error, cases, require_command, scratch,
};
use nix::sys::stat::Mode;

use super::support::{Behaviour, FullDisk, Rig, new_path};
use crate::support::{Finish, MIB, behaviours};

pub(super) const BEHAVIOURS: &[Behaviour] = behaviours![
    a_range_outside_the_file_moves_nothing,
    a_file_that_shrinks_fails_the_read,
    a_write_that_does_not_fit_fails_and_so_does_its_sync,
];

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [what_is_no_file_is_refused, rights_and_lists_are_checked, a_full_disk_is_named]);
}

fn a_range_outside_the_file_moves_nothing(rig: &Rig) -> Outcome {
    let (sample, local) = (rig.sample(1000)?, Guarded::new(&rig.context, rig.kind, 600)?);
    let outside = |result, range: &str| {
        assert_error(result, ErrorKind::OutOfRange, &[sample.name(), range]);
    };
    outside(sample.file.read(local.range(), 401), "600 bytes at offset 401");
    outside(sample.file.read(local.slice(0, 0), 1001), "offset 1001");
    outside(sample.file.read(local.range(), usize::MAX), "overflow");
    outside(sample.file.write(local.range(), i64::MAX as usize), "longest file");
    let (to, from) = ([Piece::new(256, 8); 2], [Piece::new(0, 8), Piece::new(993, 8)]);
    outside(sample.file.read_list(&local.buffer, &to, &from), "8 bytes at offset 993");
    let blocks = local.buffer.blocks(Stride::new(300, 2))?;
    outside(sample.file.read_blocks(&blocks, &[0, 1], Stride::new(300, 4), &[0, 3]), "offset 900");
    local.check()?;
    sample.check()
}

/// The file shrinks under a queue of reads, so some meet it however the threads are scheduled.
fn a_file_that_shrinks_fails_the_read(rig: &Rig) -> Outcome {
    let (sample, buffer) = (rig.sample(MIB)?, rig.kind.allocate(&rig.context, MIB)?);
    let other = fs::File::options().write(true).open(sample.file.path())?;
    let halves = [Piece::new(MIB / 2, MIB / 2), Piece::new(0, MIB / 2)];
    for as_list in [false, true] {
        let mut errors = Vec::new();
        while errors.is_empty() {
            other.set_len(MIB as u64)?;
            let read = |_| match as_list {
                true => sample.file.read_list(&buffer, &halves, &halves),
                false => sample.file.read(&buffer, 0),
            };
            let requests = (0..40).map(read).collect::<Result<Vec<_>, _>>()?;
            other.set_len(1001)?;
            errors.extend(requests.into_iter().filter_map(|request| request.finish().err()));
        }
        for error in errors {
            let words = [sample.name(), "read 1048576 bytes", "has no byte at offset"];
            assert_error::<()>(Err(error), ErrorKind::OutOfRange, &words);
        }
    }
    Ok(())
}

fn a_write_that_does_not_fit_fails_and_so_does_its_sync(rig: &Rig) -> Outcome {
    let (sample, buffer) = (rig.sample(0)?, rig.kind.allocate(&rig.context, 2 * MIB)?);
    let (full, offset) = (FullDisk::new()?, FullDisk::END - MIB / 2);
    let failed = sample.file.write(&buffer, offset).finish();
    // One that nobody reads does not use the error up.
    drop(sample.file.sync());
    let synced = sample.file.sync().finish();
    drop(full);

    let range = format!("write 2097152 bytes at offset {offset}");
    assert_error(failed, ErrorKind::Io, &[sample.name(), &range]);
    assert_error(synced, ErrorKind::Io, &["before the sync", sample.name(), &range]);
    sample.file.write(&buffer, 0).finish()?;
    Ok(sample.file.sync().finish()?)
}

fn what_is_no_file_is_refused() -> Outcome {
    let (worker, path) = (Context::new()?.worker()?, new_path());
    let name = path.to_str().expect("the path is text");
    assert_error(worker.open(&path), ErrorKind::Io, &[name, "No such file"]);
    assert_error(worker.open_with(&path, FileOptions::new().write(true)), ErrorKind::Io, &[name]);
    assert_error(worker.open(scratch()), ErrorKind::InvalidArgument, &["folder"]);
    nix::unistd::mkfifo(&path, Mode::S_IRWXU)?;
    assert_error(worker.open(&path), ErrorKind::InvalidArgument, &[name, "no regular file"]);
    Ok(())
}

fn rights_and_lists_are_checked() -> Outcome {
    let rig = Rig::new(Context::builder(), Kind::Heap)?;
    let (sample, buffer) = (rig.sample(100)?, rig.context.adopt(vec![1; 16]));
    let (path, invalid) = (sample.file.path(), ErrorKind::InvalidArgument);
    let anew = rig.worker.open_with(path, FileOptions::new().create_new(true));
    assert_error(anew, ErrorKind::Io, &[sample.name(), "exists"]);
    rig.worker.open_with(path, FileOptions::new().create(true))?;
    let denied = rig.worker.open(path)?.write(&buffer, 0);
    assert_error(denied, ErrorKind::PermissionDenied, &[sample.name(), "only for reading"]);

    let file = &sample.file;
    assert_error(file.write(buffer.slice(9, 8), 0), ErrorKind::OutOfRange, &["buffer"]);
    assert_error(file.write(&Context::new()?.adopt(vec![1]), 0), invalid, &["another context"]);
    assert_error(file.write_list(&buffer, &[Piece::new(0, 1)], &[]), invalid, &["unequal"]);
    let blocks = buffer.blocks(Stride::new(8, 2))?;
    assert_error(file.write_blocks(&blocks, &[0], Stride::new(4, 2), &[0]), invalid, &["unequal"]);
    let beyond = file.write_blocks(&blocks, &[0], Stride::new(8, 2), &[2]);
    assert_error(beyond, ErrorKind::OutOfRange, &["file index 2"]);
    sample.check()
}

fn a_full_disk_is_named() -> Outcome {
    let disk = scratch().join("disk");
    fs::create_dir(&disk)?;
    let mount = format!("mount -t tmpfs -o size=1M tmpfs {} && exec \"$@\"", disk.display());
    let with_small_disk = ["unshare", "-Urm", "sh", "-c", &mount, "sh"];
    require_command(&[&with_small_disk[..], &["true"]].concat())?;
    let mut peer = Launch::new().through(with_small_disk).spawn((), Ok)?;
    peer.call(disk.join("big"), |(), path| {
        let context = Context::new()?;
        let file = context.worker()?.open_with(&path, FileOptions::new().create_new(true))?;
        let words = ["disk/big", "write 3145728 bytes at offset 5", "No space left"];
        let written = file.write(&context.adopt(vec![7; 3 * MIB]), 5).finish();
        assert_error(written, ErrorKind::OutOfResources, &words);
        assert_error(file.sync().finish(), ErrorKind::OutOfResources, &words);
        Ok(())
    })
}
