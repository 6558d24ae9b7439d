//! Memory is exposed only with the rights that it has, so that no peer can make its owner fault.

use std::{fs, num::NonZeroUsize, ptr::NonNull};

use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemLocation, CUmemLocationType, cuMemSetAccess,
};
use ferrolane::{
    Access::{ReadOnly, ReadWrite},
    AtomicOp, Buffer, Context,
    ErrorKind::{InvalidArgument, PermissionDenied},
};
use ferrolane_cuda::{Driver, VirtualMemory};
use ferrolane_harness::{
    Kind, Outcome, Suite, TransportSet, assert_error, cases, check_bytes, pattern_of, scratch,
    warnings,
};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mprotect, munmap};

use crate::support::{Finish, MIB};

/// Whole pages on any machine. Short ranges and long ones are checked in different ways.
const LENGTHS: [usize; 2] = [2 * PAGES, 2 * MIB];
const PAGES: usize = 64 << 10;

pub(super) fn add(suite: &mut Suite) {
    for set in TransportSet::EACH {
        suite.case_on(set, "a_read_only_file_is_only_read", move || a_read_only_file(set));
    }
    cases!(suite, [one_bad_page_is_found, a_mapping_past_its_files_end_is_refused]);
    cases!(suite, [gpu_memory_has_rights_too].gpu());
}

/// Maps `len` bytes of a file that has `in_file`, for the rest of the process.
fn mapped(context: &Context, (len, in_file): (usize, usize), rights: ProtFlags) -> Outcome<Buffer> {
    let path = scratch().join(format!("{len}-{in_file}"));
    fs::write(&path, pattern_of(1, in_file))?;
    let file = fs::File::options().read(true).write(true).open(path)?;
    let size = NonZeroUsize::new(len).expect("it is not empty");
    // SAFETY: the kernel chooses the address, and the case touches only what it may.
    unsafe {
        let start = mmap(None, size, rights, MapFlags::MAP_SHARED, file, 0)?;
        Ok(context.register(start.as_ptr().cast(), len, ())?)
    }
}

fn a_read_only_file(set: TransportSet) -> Outcome {
    warnings::allow("not_exportable");
    let mut pair = set.pair()?;
    for len in LENGTHS {
        let key = pair.puppet.call(len, |node, len| {
            let buffer = mapped(&node.context, (len, len), ProtFlags::PROT_READ)?;
            assert_error(node.worker.expose(&buffer, ReadWrite), PermissionDenied, &["read-only"]);
            let region = node.worker.expose(&buffer, ReadOnly)?;
            Ok(node.regions.entry(len).or_insert(region).key())
        })?;
        let (remote, local) =
            (pair.endpoint.import(&key)?, Kind::Host.allocate(&pair.context, len)?);
        assert_error(pair.endpoint.put(&local, &remote), PermissionDenied, &[]);
        assert_error(pair.endpoint.atomic(&remote, AtomicOp::Add(1u64)), PermissionDenied, &[]);
        pair.endpoint.get(&local, &remote).finish()?;
        check_bytes("the file", &local.to_vec()?, &pattern_of(1, len))?;
    }
    Ok(())
}

fn one_bad_page_is_found() -> Outcome {
    let context = Context::new()?;
    let worker = context.worker()?;
    for len in LENGTHS {
        let buffer = mapped(&context, (len, len), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
        let good = len - PAGES;
        let bad = NonNull::new(buffer.as_ptr().wrapping_add(good).cast()).expect("it is mapped");
        let expose = |len, access| worker.expose(buffer.slice(3, len), access);
        // SAFETY: nothing uses these pages, here and below.
        unsafe { mprotect(bad, PAGES, ProtFlags::PROT_READ) }?;
        assert_error(expose(good - 2, ReadWrite), PermissionDenied, &[&format!("{bad:p}")]);
        expose(len - 3, ReadOnly)?;
        // SAFETY: as above.
        unsafe { mprotect(bad, PAGES, ProtFlags::PROT_NONE) }?;
        assert_error(expose(good - 2, ReadOnly), InvalidArgument, &["unreadable"]);
        // SAFETY: as above. So small a hole is not reused meanwhile.
        unsafe { munmap(bad, 1) }?;
        assert_error(expose(good - 2, ReadOnly), InvalidArgument, &["not mapped"]);
        expose(good - 3, ReadWrite)?;
    }
    Ok(())
}

fn a_mapping_past_its_files_end_is_refused() -> Outcome {
    let context = Context::new()?;
    let worker = context.worker()?;
    for len in LENGTHS {
        let in_file = len - PAGES;
        let buffer =
            mapped(&context, (len, in_file), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE)?;
        for access in [ReadOnly, ReadWrite] {
            let exposed = worker.expose(buffer.slice(0, in_file + 1), access);
            assert_error(exposed, InvalidArgument, &["end of its file"]);
            worker.expose(buffer.slice(0, in_file), access)?;
        }
    }
    Ok(())
}

fn gpu_memory_has_rights_too() -> Outcome {
    const CHUNK: usize = 2 * MIB;
    let (context, gpu) = (Context::new()?, Driver::init()?.device(0)?.primary_context()?);
    let (worker, memory) = (context.worker()?, VirtualMemory::new(&gpu, 2 * CHUNK, CHUNK, true)?);
    let (address, _entered) = (memory.address(), gpu.enter()?);
    // SAFETY: the owner keeps the memory, which no call here touches.
    let buffer = unsafe { context.register(address as *mut u8, 2 * CHUNK, memory) }?;
    let location = CUmemLocation { type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: 0 };
    let rights =
        CUmemAccessDesc { location, flags: CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ };
    // SAFETY: this is the second chunk.
    assert_eq!(unsafe { cuMemSetAccess((address + CHUNK) as u64, CHUNK, &rights, 1) } as u32, 0);
    assert_error(worker.expose(&buffer, ReadWrite), PermissionDenied, &["read-only"]);
    worker.expose(buffer.slice(0, CHUNK), ReadWrite)?;
    worker.expose(&buffer, ReadOnly)?;
    Ok(())
}
