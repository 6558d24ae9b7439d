use std::{ptr, thread};

use ferrolane_sim_cuda::Simulator;

use crate::support::*;

fn gpu_numbers() -> Vec<i32> {
    ok!(cuInit(0));
    let uuid = |device| -> CUuuid { get!(out => cuDeviceGetUuid_v2(out, device)) };
    (0..get!(out => cuDeviceGetCount(out))).map(|device| uuid(device).bytes[15].into()).collect()
}

#[test]
fn visible_devices_go_by_index_or_uuid_up_to_the_first_unknown() {
    let settings = [("SIM_CUDA_GPUS", " 4\n"), ("CUDA_VISIBLE_DEVICES", "3,GPU-513cda01,9,0")];
    simulated(&settings, || assert_eq!(gpu_numbers(), [3, 1]));
}

#[test]
fn no_gpu_is_no_device() {
    simulated(&[("SIM_CUDA_GPUS", "0")], || assert_eq!(status!(cuInit(0)), CUDA_ERROR_NO_DEVICE));
}

#[test]
fn a_bad_setting_fails_initialisation() {
    simulated(&[("SIM_CUDA_MEMORY", "lots")], || {
        assert_eq!(status!(cuInit(0)), CUDA_ERROR_INVALID_VALUE);
    });
}

#[test]
fn calls_need_initialisation_a_context_and_the_original_process() {
    simulated(&[], || {
        let try_allocate = || status!(cuMemAlloc_v2(&mut 0, 8));
        assert_eq!(try_allocate(), CUDA_ERROR_NOT_INITIALIZED);
        enter(0);
        assert_eq!(try_allocate(), CUDA_SUCCESS);
        assert_eq!(thread::spawn(try_allocate).join().unwrap(), CUDA_ERROR_INVALID_CONTEXT);

        let mut ended = 0;
        // SAFETY: the child makes one call, which takes no lock, and exits.
        unsafe {
            match libc::fork() {
                0 => libc::_exit(try_allocate() as i32),
                child => libc::waitpid(child, &mut ended, 0),
            }
        };
        assert_eq!(libc::WEXITSTATUS(ended), CUDA_ERROR_NOT_INITIALIZED as i32);
    });
}

#[test]
fn a_reset_ends_what_the_context_owned() {
    simulated(&[], || {
        let id = || -> u64 { get!(out => cuCtxGetId(ptr::null_mut(), out)) };
        enter(0);
        let (first_id, free) = (id(), free_memory());
        let stream = get!(out => cuStreamCreate(out, 1));
        allocate(MIB);
        ok!(cuDevicePrimaryCtxReset_v2(0));
        assert_eq!(get!(out => cuDevicePrimaryCtxGetState(0, &mut 0, out)), 0);
        enter(0);
        assert_ne!(id(), first_id);
        assert_eq!(free_memory(), free);
        assert_eq!(status!(cuStreamQuery(stream)), CUDA_ERROR_CONTEXT_IS_DESTROYED);
    });
}

#[test]
fn calls_are_counted_and_fail_on_request() {
    simulated(&[("SIM_CUDA_FAIL", "cuMemAlloc_v2:2:2")], || {
        enter(0);
        let simulator = Simulator::get().unwrap();
        let three = || [0; 3].map(|_| status!(cuMemAlloc_v2(&mut 0, 8)) as i32);
        assert_eq!(three(), [0, 2, 0]);
        simulator.fail_once("cuMemAlloc_v2", 999, 1);
        assert_eq!(three(), [999, 0, 0]);
        simulator.fail_always("cuMemAlloc_v2", 2);
        assert_eq!(three(), [2, 2, 2]);
        simulator.restore("cuMemAlloc_v2");
        assert_eq!(three(), [0, 0, 0]);
        assert_eq!(simulator.call_count("cuMemAlloc_v2"), 12);
    });
}
