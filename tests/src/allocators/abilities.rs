//! Flags that not every GPU has are given only to those that do.

use cudarc::driver::sys::{
    CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
    CUpointer_attribute::CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE, cuDeviceGetAttribute,
    cuPointerGetAttribute,
};
use ferrolane::{Context, MemoryType};
use ferrolane_cuda::{Driver, HostRegistration};
use ferrolane_harness::{Outcome, Suite, cases};

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [flags_follow_the_gpus_attributes].simulated(1));
    let lacking = suite.case("so_they_do_where_it_lacks_them", flags_follow_the_gpus_attributes);
    lacking.simulated(1).env("SIM_CUDA_LACKS", "110,113");
}

fn flags_follow_the_gpus_attributes() -> Outcome {
    let context = Context::builder().set("cuda_alloc", "virtual").build()?;
    let (on_gpu, on_host) =
        (context.alloc(MemoryType::Cuda, 8)?, context.alloc(MemoryType::Host, 4096)?);
    let (mut supported, mut capable) = (0i32, 0i32);
    // SAFETY: both outputs are integers of 32 bits.
    unsafe {
        let ability = CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
        cuDeviceGetAttribute(&mut supported, ability, 0);
        let property = CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE;
        cuPointerGetAttribute((&raw mut capable).cast(), property, on_gpu.as_ptr() as u64);
    }
    assert_eq!(capable, supported, "whether a NIC can reach our virtual memory");

    let gpu = Driver::init()?.device(0)?.primary_context()?;
    // SAFETY: the buffer outlives the registration.
    unsafe { HostRegistration::new(&gpu, on_host.as_ptr() as usize, on_host.len(), true) }?;
    Ok(())
}
