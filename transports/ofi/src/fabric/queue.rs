//! A port's completion queue, and the descriptors on which its owner sleeps.

use std::{
    ffi::c_int,
    mem::{MaybeUninit, zeroed},
    ptr::null_mut,
    sync::Arc,
};

use ferrolane_uct::Result;
use libc::{POLLIN, pollfd};

use super::{
    Code, Domain,
    library::{Object, if_offered},
    sys::*,
};

/// Room for every operation that the pools allow to be in flight, for very many peers.
const COMPLETIONS: usize = 8192;
/// The completions that one poll takes.
const BATCH: usize = 64;
/// The most descriptors that a sleep may need.
const MAX_FDS: usize = 8;
/// libfabric counts whole milliseconds, and may find a wait of one over before it has begun.
const FIRST_WAIT_MS: c_int = 2;

pub(crate) struct Queue {
    pub(super) object: Object<fid_cq>,
    /// Its `FI_WAIT_*` kind.
    wait: c_int,
    domain: Arc<Domain>,
}

impl Queue {
    pub(super) fn open(domain: &Arc<Domain>) -> Result<Self> {
        let open = |wait| {
            // SAFETY: the call opens a queue of a live domain. Zeros are valid attributes.
            let object = unsafe {
                let mut attributes = fi_cq_attr {
                    size: COMPLETIONS,
                    format: FI_CQ_FORMAT_MSG,
                    wait_obj: wait,
                    ..zeroed()
                };
                let raw = domain.domain.raw();
                Object::open("open a completion queue", |out| {
                    ((*(*raw).ops).cq_open)(raw, &mut attributes, out, null_mut())
                })
            };
            object.map(|object| Self { object, wait, domain: domain.clone() })
        };
        // `efa` has a descriptor, but only its own blocking read asks the adapter to signal that.
        if domain.info.has_layer("efa") {
            return open(FI_WAIT_NONE);
        }
        // For one descriptor, `tcp` would nest its epoll set in another, which slows each packet.
        if domain.info.provider() == "tcp"
            && let Some(set) = if_offered(open(FI_WAIT_POLLFD))?.filter(Self::fills_its_set)
        {
            return Ok(set);
        }
        let single = if_offered(open(FI_WAIT_FD))?.filter(|queue| queue.descriptors().is_some());
        single.map_or_else(|| open(FI_WAIT_NONE), Ok)
    }

    /// A new set has only its own wake-up descriptor, until libfabric has waited on it once.
    fn fills_its_set(&self) -> bool {
        let (raw, mut entry) = (self.object.raw(), MaybeUninit::uninit());
        // SAFETY: there is room for one entry, and no endpoint yet that could add one.
        unsafe { ((*(*raw).ops).sread)(raw, entry.as_mut_ptr(), 1, null_mut(), FIRST_WAIT_MS) };
        self.descriptors().is_some_and(|entries| entries.count() > 1)
    }

    /// Lets the provider progress, and appends each context that has ended, with the length of a
    /// receive. A failure may name a context that is not ours. After an error, completions are lost.
    #[inline]
    pub(crate) fn poll(&self, ended: &mut Vec<(usize, Result<usize, Code>)>) -> Result<(), Code> {
        let mut entries = [MaybeUninit::<fi_cq_msg_entry>::uninit(); BATCH];
        // SAFETY: the queue has this format, and says how many entries it has written. A zeroed
        // error entry asks for no data.
        unsafe {
            let (raw, calls) = (self.object.raw(), &*(*self.object.raw()).ops);
            match Code::check((calls.read)(raw, entries.as_mut_ptr().cast(), BATCH)) {
                Ok(count) => {
                    let entries = entries[..count].assume_init_ref().iter();
                    ended.extend(entries.map(|entry| (entry.op_context as usize, Ok(entry.len))));
                }
                Err(Code(FI_EAVAIL)) => {
                    let mut entry: fi_cq_err_entry = zeroed();
                    if (calls.readerr)(raw, &mut entry, 0) > 0 {
                        if entry.err.abs() == FI_EOVERRUN {
                            return Err(Code(FI_EOVERRUN));
                        }
                        ended.push((entry.op_context as usize, Err(Code(entry.err.abs()))));
                    }
                }
                Err(Code::AGAIN | Code(libc::EINTR)) => {}
                Err(code) => return Err(code),
            }
        }
        Ok(())
    }

    /// What reports work after [`Self::may_sleep`], if the provider has anything that does.
    pub(crate) fn descriptors(&self) -> Option<impl Iterator<Item = pollfd> + use<>> {
        let mut fds = [pollfd { fd: -1, events: POLLIN, revents: 0 }; MAX_FDS];
        let mut set = fi_wait_pollfd { _change_index: [0], nfds: MAX_FDS, fd: fds.as_mut_ptr() };
        let argument = match self.wait {
            FI_WAIT_POLLFD => (&raw mut set).cast(),
            // The descriptor is an entry's first field.
            FI_WAIT_FD => set.fd.cast(),
            _ => return None,
        };
        // SAFETY: that is what the command takes for each kind.
        unsafe { self.object.control("give its descriptors", FI_GETWAIT, argument) }.ok()?;
        Some(fds.into_iter().filter(|entry| entry.fd >= 0))
    }

    pub(crate) fn may_sleep(&self) -> bool {
        let fabric = self.domain.fabric.raw();
        // SAFETY: one open queue of this fabric is named, and it has something to wait on.
        self.wait == FI_WAIT_NONE
            || unsafe { ((*(*fabric).ops).trywait)(fabric, &mut self.object.fid(), 1) } == 0
    }
}
