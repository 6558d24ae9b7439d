use std::{os::unix::process::ExitStatusExt, ptr};

use crate::support::{CUpointer_attribute_enum::*, *};

#[test]
fn the_cpu_faults_on_device_memory_even_after_a_kernel() {
    if role().is_empty() {
        let output = rerun("main", &[]).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stderr).contains("touching"));
        return assert_eq!(output.status.signal(), Some(libc::SIGSEGV));
    }
    enter(0);
    let memory = allocate(4096);
    assert_eq!(probe("probe_copy", 1, memory, memory + 16, 1), CUDA_SUCCESS);
    eprintln!("touching");
    // SAFETY: the read faults, and this process exists to die of it, with no core file.
    unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        (memory as *const u8).read_volatile();
    }
}

#[test]
fn memory_is_finite_dirty_and_reused_under_a_new_id() {
    simulated(&[("SIM_CUDA_MEMORY", "8 MiB")], || {
        let id = |address| {
            written::<u64>(|out| {
                ok!(cuPointerGetAttribute(out.cast(), CU_POINTER_ATTRIBUTE_BUFFER_ID, address))
            })
        };
        enter(0);
        let first = allocate(6 * MIB);
        let first_id = id(first);
        assert!(!download(first, 6 * MIB).contains(&0));
        assert_eq!(free_memory(), 2 * MIB);
        assert_eq!(status!(cuMemAlloc_v2(&mut 0, 3 * MIB)), CUDA_ERROR_OUT_OF_MEMORY);
        assert_eq!(status!(cuMemsetD8_v2(first + 1, 0, 6 * MIB)), CUDA_ERROR_INVALID_VALUE);
        ok!(cuMemFree_v2(first));
        assert_eq!(status!(cuMemsetD8_v2(first, 0, 1)), CUDA_ERROR_INVALID_VALUE);
        assert_eq!(allocate(8 * MIB), first);
        assert_ne!(id(first), first_id);
    });
}

#[test]
fn host_memory_registers_once() {
    simulated(&[], || {
        enter(0);
        let mut bytes = vec![0_u8; 8192];
        let start = bytes.as_mut_ptr();
        ok!(cuMemHostRegister_v2(start.cast(), 4096, 0));
        let again = status!(cuMemHostRegister_v2(start.add(4095).cast(), 16, 0));
        assert_eq!(again, CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        ok!(cuMemHostUnregister(start.cast()));
        let again = status!(cuMemHostUnregister(start.cast()));
        assert_eq!(again, CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);

        ok!(cuMemHostRegister_v2(start.cast(), 4096, CU_MEMHOSTREGISTER_READ_ONLY));
        let write = status!(cuMemcpyAsync(start as u64, allocate(8), 8, ptr::null_mut()));
        assert_eq!(write, CUDA_ERROR_INVALID_VALUE);
    });
}
