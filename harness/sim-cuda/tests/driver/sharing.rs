use std::{mem, process::Command, ptr};

use crate::support::*;

const FD: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

fn location(ordinal: i32) -> CUmemLocation {
    // SAFETY: a location is its type, where 1 is a device, and an ordinal.
    unsafe { mem::transmute([1, ordinal]) }
}

/// A peer exports a pattern. `check` gets the handle, and the peer, which dies when dropped.
fn with_exporting_peer(wrapper: &[&str], check: impl FnOnce(CUipcMemHandle, Peer)) {
    enter(0);
    if role() == "peer" {
        let memory = allocate(MIB);
        upload(memory, &pattern(MIB));
        send_handle(&parent(), memory);
        return wait(&parent());
    }
    let peer = Peer::start(wrapper);
    check(receive_handle(&peer.socket), peer);
}

#[test]
fn a_mapping_outlives_its_owner() {
    simulated(&[], || {
        with_exporting_peer(&[], |handle, peer| {
            let mut damaged = handle;
            damaged.reserved[9] ^= 1;
            let refusal = status!(cuIpcOpenMemHandle_v2(&mut 0, damaged, 1));
            assert_eq!(refusal, CUDA_ERROR_INVALID_VALUE);
            let mapped = get!(out => cuIpcOpenMemHandle_v2(out, handle, 1));
            drop(peer);
            let local = allocate(MIB);
            assert_eq!(probe("probe_copy", 2, local, mapped, MIB / 16), CUDA_SUCCESS);
            assert!(download(local, MIB) == pattern(MIB));
            ok!(cuIpcCloseMemHandle(mapped));
            assert_eq!(status!(cuIpcOpenMemHandle_v2(&mut 0, handle, 1)), CUDA_ERROR_INVALID_VALUE);
        });
    });
}

#[test]
fn handles_cross_namespaces() {
    let unshare = ["unshare", "-Urpmi", "--kill-child", "--mount-proc"];
    let allowed = Command::new("env").args(unshare).arg("true").status().unwrap().success();
    if role().is_empty() && !allowed {
        return eprintln!("skipped: this machine allows no user namespaces");
    }
    simulated(&[], || {
        with_exporting_peer(&unshare, |handle, _peer| {
            let mapped = get!(out => cuIpcOpenMemHandle_v2(out, handle, 1));
            assert!(download(mapped, MIB) == pattern(MIB));
        });
    });
}

#[test]
fn another_gpu_needs_peer_access() {
    simulated(&[("SIM_CUDA_PEER_ACCESS", "0")], || {
        with_exporting_peer(&[], |handle, _peer| {
            enter(1);
            let refusal = status!(cuIpcOpenMemHandle_v2(&mut 0, handle, 1));
            assert_eq!(refusal, CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
        });
    });
}

#[test]
fn freed_memory_stays_in_use_until_its_importer_is_gone() {
    simulated(&[], || {
        enter(0);
        if role() == "peer" {
            let mapped = get!(out => cuIpcOpenMemHandle_v2(out, receive_handle(&parent()), 1));
            upload(mapped, b"from the peer");
            signal(&parent());
            return wait(&parent());
        }
        let (free, memory, peer) = (free_memory(), allocate(MIB), Peer::start(&[]));
        send_handle(&peer.socket, memory);
        wait(&peer.socket);
        assert_eq!(download(memory, 13), b"from the peer");
        ok!(cuMemFree_v2(memory));
        assert_eq!(free_memory(), free - MIB);
        drop(peer);
        assert_eq!(free_memory(), free);
    });
}

#[test]
fn legacy_handles_are_for_plain_memory_and_other_processes() {
    simulated(&[], || {
        enter(0);
        let mut handle = get!(out => cuIpcGetMemHandle(out, allocate(8)));
        assert_eq!(status!(cuIpcOpenMemHandle_v2(&mut 0, handle, 1)), CUDA_ERROR_INVALID_CONTEXT);
        let managed = get!(out => cuMemAllocManaged(out, 8, 1));
        let pooled = get!(out => cuMemAllocAsync(out, 8, ptr::null_mut()));
        for memory in [managed, pooled] {
            assert_eq!(status!(cuIpcGetMemHandle(&mut handle, memory)), CUDA_ERROR_INVALID_VALUE);
        }
    });
}

#[test]
fn vmm_chunks_lie_side_by_side_and_travel_as_descriptors() {
    simulated(&[], || {
        enter(0);
        let (chunk, free) = (2 * MIB, free_memory());
        let properties = written::<CUmemAllocationProp>(|out| {
            // SAFETY: `out` points to a zeroed struct.
            unsafe {
                (*out).type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
                (*out).requestedHandleTypes = FD;
                (*out).location = location(0);
            }
        });
        let created = get!(out => cuMemCreate(out, chunk, &properties, 0));
        let mut fd = -1;
        ok!(cuMemExportToShareableHandle((&raw mut fd).cast(), created, FD, 0));
        let imported = get!(out => cuMemImportFromShareableHandle(out, fd as _, FD));
        let base = get!(out => cuMemAddressReserve(out, 2 * chunk, 0, 0, 0));
        let middle = base + chunk as u64;
        for (address, handle) in [(base, created), (middle, imported)] {
            ok!(cuMemMap(address, chunk, 0, handle, 0));
            ok!(cuMemRelease(handle));
        }
        assert_eq!(status!(cuMemsetD8_v2(base, 0, 1)), CUDA_ERROR_INVALID_VALUE);
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        ok!(cuMemSetAccess(base, 2 * chunk, &CUmemAccessDesc { location: location(0), flags }, 1));

        upload(middle - 4, b"leftover");
        assert_eq!(download(base, 4), b"over");
        assert_eq!(get!(out => cuMemGetAddressRange_v2(&mut 0, out, base)), chunk);
        ok!(cuMemUnmap(base, 2 * chunk));
        assert_eq!(free_memory(), free - chunk);
        // SAFETY: the export gave us this descriptor.
        unsafe { libc::close(fd) };
        assert_eq!(free_memory(), free);
    });
}

#[test]
fn pool_pointers_import_into_their_own_pool() {
    simulated(&[], || {
        enter(0);
        let properties = written::<CUmemPoolProps>(|out| {
            // SAFETY: `out` points to a zeroed struct.
            unsafe {
                (*out).allocType = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
                (*out).handleTypes = FD;
                (*out).location = location(0);
            }
        });
        let [(pool, imported), (_, unrelated)] = [0; 2].map(|_| {
            let (pool, mut fd) = (get!(out => cuMemPoolCreate(out, &properties)), -1);
            ok!(cuMemPoolExportToShareableHandle((&raw mut fd).cast(), pool, FD, 0));
            (pool, get!(out => cuMemPoolImportFromShareableHandle(out, fd as _, FD, 0)))
        });
        let memory = get!(out => cuMemAllocFromPoolAsync(out, 64, pool, ptr::null_mut()));
        upload(memory, b"pooled");
        let mut data = get!(out => cuMemPoolExportPointer(out, memory));
        let refusal = status!(cuMemPoolImportPointer(&mut 0, unrelated, &mut data));
        assert_eq!(refusal, CUDA_ERROR_INVALID_VALUE);
        let mapped = get!(out => cuMemPoolImportPointer(out, imported, &mut data));
        assert_eq!(download(mapped, 6), b"pooled");
    });
}
