//! The hook is off by default, and all else works where it cannot start.

use std::{ffi::c_void, ptr::null_mut};

use ferrolane::{Access, Context, MemoryType};
use ferrolane_harness::{Outcome, Suite, cases, driver_is_loaded, driver_is_simulated, warnings};
use libloading::Library;

use super::{hooked, program::*};
use crate::support::Finish;

pub(super) fn add(suite: &mut Suite) {
    cases!(suite, [it_is_off_by_default, cupti_is_left_alone_without_a_driver]);
    cases!(suite, [it_gives_way_and_all_else_works].gpu());
}

fn it_is_off_by_default() -> Outcome {
    let scope = Context::new()?.work_scope("a task");
    assert!(!scope.is_watched() && scope.finish().is_empty());
    assert!(!driver_is_loaded()? && !std::fs::read_to_string("/proc/self/maps")?.contains("cupti"));
    Ok(())
}

fn cupti_is_left_alone_without_a_driver() -> Outcome {
    let context = hooked().set("cuda_hook_library", "/nowhere/libcupti.so").build()?;
    assert!(!context.work_scope("a task").is_watched());
    warnings::expect("the CUDA call hook stays off: there is no CUDA driver").map(drop)
}

/// Two contexts, of which only the first warns, and which move GPU memory all the same.
fn assert_stays_off(build: impl Fn() -> ferrolane::Result<Context>, why: &str) -> Outcome {
    let (owner, writer) = (build()?, build()?);
    let text = warnings::expect("the CUDA call hook stays off")?.text;
    assert!(text.contains(why), "{text}");
    assert!(warnings::take()?.is_empty() && !writer.work_scope("a task").is_watched());

    let (source, target) = (writer.alloc(MemoryType::Cuda, 5)?, owner.alloc(MemoryType::Cuda, 5)?);
    source.write(0, b"hello")?;
    let worker = owner.worker()?;
    let region = worker.expose(&target, Access::ReadWrite)?;
    let endpoint = writer.worker()?.connect(&worker.address())?;
    endpoint.put(&source, &endpoint.import(&region.key())?).finish()?;
    assert_eq!(target.to_vec()?, b"hello");
    Ok(())
}

fn it_gives_way_and_all_else_works() -> Outcome {
    let program = Program::start();
    let from = |library: &'static str| move || hooked().set("cuda_hook_library", library).build();
    assert_stays_off(from("/nowhere/libcupti.so"), "/nowhere/libcupti.so")?;
    assert_stays_off(from("libc.so.6"), "cuptiSubscribe")?;

    type Subscribe = unsafe extern "C" fn(*mut *mut c_void, extern "C" fn(), *mut c_void) -> u32;
    type Unsubscribe = unsafe extern "C" fn(*mut c_void) -> u32;
    extern "C" fn never_called() {}
    let name = if driver_is_simulated() { "libcuda.so.1" } else { "libcupti.so.13" };
    // SAFETY: loading CUPTI has no precondition.
    let cupti = unsafe { Library::new(name).or_else(|_| Library::new("libcupti.so.12")) }?;
    // SAFETY: these are the signatures, and no callback is enabled.
    let (subscribe, unsubscribe) = unsafe {
        (cupti.get::<Subscribe>("cuptiSubscribe")?, cupti.get::<Unsubscribe>("cuptiUnsubscribe")?)
    };
    let profiler = cu!(out => subscribe(out, never_called, null_mut()));
    assert_stays_off(|| hooked().build(), "holds CUPTI's one subscriber slot")?;
    cu!(unsubscribe(profiler));

    let (first, second) = (hooked().build()?, hooked().build()?);
    drop(first);
    assert_leaves(&second, &[("cuLaunchKernel", program.main)], || program.launch(program.main))?;
    drop(second);
    let profiler = cu!(out => subscribe(out, never_called, null_mut()));
    cu!(unsubscribe(profiler));
    Ok(())
}
