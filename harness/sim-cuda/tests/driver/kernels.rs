use crate::support::*;

#[test]
fn a_barrier_orders_shared_memory() {
    simulated(&[], || {
        enter(0);
        let (blocks, size) = (600, 600 * 4096);
        let (to, from, bytes) = (allocate(size + 16), allocate(size), pattern(size));
        upload(from, &bytes);
        upload(to + size as u64, &[0; 4]);
        assert_eq!(probe("probe_reverse", blocks, to, from, size / 16), CUDA_SUCCESS);
        let reversed = bytes.chunks(4096).flat_map(|block| block.rchunks(16)).flatten();
        assert!(download(to, size).iter().eq(reversed));
        assert_eq!(download(to + size as u64, 4), blocks.to_ne_bytes());
    });
}

#[test]
fn kernels_reach_managed_and_pinned_memory() {
    simulated(&[], || {
        enter(0);
        let (size, bytes) = (5 * MIB, pattern(5 * MIB));
        let managed = get!(out => cuMemAllocManaged(out, size, 1));
        let pinned = get!(out => cuMemHostAlloc(out, size, 0));
        // SAFETY: the CPU may write all of a managed allocation.
        unsafe { (managed as *mut u8).copy_from(bytes.as_ptr(), size) };
        assert_eq!(probe("probe_copy", 4, pinned as u64, managed, size / 16), CUDA_SUCCESS);
        // SAFETY: the allocation has this size, and the kernel has ended.
        assert!(unsafe { std::slice::from_raw_parts(pinned.cast::<u8>(), size) } == bytes);
    });
}

#[test]
fn a_bad_access_faults_the_context_until_its_reset() {
    simulated(&[], || {
        let pageable = [0_u128; 4];
        let other_context = enter(1);
        let other_gpu = allocate(64);
        for (source, count, fault) in [
            (None, 5, CUDA_ERROR_ILLEGAL_ADDRESS),
            (Some(pageable.as_ptr() as u64), 1, CUDA_ERROR_ILLEGAL_ADDRESS),
            (Some(other_gpu), 1, CUDA_ERROR_ILLEGAL_ADDRESS),
            (Some(other_gpu + 8), 1, CUDA_ERROR_MISALIGNED_ADDRESS),
        ] {
            enter(0);
            let memory = allocate(64);
            assert_eq!(probe("probe_copy", 1, memory, source.unwrap_or(memory), count), fault);
            assert_eq!(status!(cuMemAlloc_v2(&mut 0, 8)), fault);
            ok!(cuDevicePrimaryCtxReset_v2(0));
        }
        enter(0);
        ok!(cuCtxEnablePeerAccess(other_context, 0));
        assert_eq!(probe("probe_copy", 1, allocate(64), other_gpu, 4), CUDA_SUCCESS);
    });
}
