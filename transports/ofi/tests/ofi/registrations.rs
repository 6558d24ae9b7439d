//! How often memory is registered with a provider that asks for it, as `strict.c` counts.

use std::{
    ffi::CStr,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use ferrolane::Access;
use ferrolane_harness::{Kind, Launch, Outcome, Pair, Suite, TIMEOUT, cases, eventually};

const LEN: usize = 4096;

pub(crate) fn add(suite: &mut Suite) {
    suite.all_with(crate::faults::over_ofi, |suite| {
        cases!(
            suite,
            [a_buffer_is_registered_once, a_revocation_closes_its_key].set("proto", "direct")
        );
    });
}

pub(crate) fn counter(name: &CStr) -> &'static AtomicU32 {
    // SAFETY: the transport has loaded the double, in which this is an `atomic_uint`.
    unsafe {
        let library = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let counter = libc::dlsym(library, name.as_ptr()).cast::<AtomicU32>();
        counter.as_ref().expect("the double is loaded")
    }
}

fn counts() -> [u32; 2] {
    [c"strict_registered", c"strict_closed"].map(|name| counter(name).load(SeqCst))
}

fn a_buffer_is_registered_once() -> Outcome {
    let mut pair = Pair::new(&Launch::new())?;
    let window = pair.window(Kind::Host, LEN)?;
    let (first, second) = (pair.context.adopt(vec![1; LEN]), pair.context.adopt(vec![2; LEN]));
    pair.endpoint.put(&first, &window.region)?.wait_timeout(TIMEOUT)?;
    let [registered, closed] = counts();
    for at in 0..20 {
        pair.endpoint.put(second.slice(at, 100), &window.region)?.wait_timeout(TIMEOUT)?;
        pair.endpoint.get(second.slice(at, 100), &window.region)?.wait_timeout(TIMEOUT)?;
    }
    assert_eq!(counts(), [registered + 1, closed]);
    drop(second);
    eventually("the buffer's registration is closed", || Ok(counts()[1] == closed + 1))
}

fn a_revocation_closes_its_key() -> Outcome {
    let pair = Pair::new(&Launch::new())?;
    let buffer = pair.context.adopt(vec![0; LEN]);
    let [registered, closed] = counts();
    let region = pair.worker.expose(&buffer, Access::ReadWrite)?;
    assert_eq!(counts(), [registered + 1, closed]);
    region.revoke().wait_timeout(TIMEOUT)?;
    assert_eq!(counts(), [registered + 1, closed + 1]);
    Ok(())
}
