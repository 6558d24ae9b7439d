//! A port's event queue, which takes the errors that belong to no operation.
//!
//! `efa` aborts the process if it has such an error and nowhere to put it.

use std::{mem::zeroed, ptr::null_mut};

use ferrolane_uct::{Result, plugin::warn_later};

use super::{Code, Domain, library::Object, sys::*};

/// Several are rarely waiting, since they are read whenever the port is swept.
const EVENTS: usize = 64;

pub(super) struct EventQueue(pub Object<fid_eq>);

impl EventQueue {
    pub(super) fn open(domain: &Domain) -> Result<Self> {
        // SAFETY: the call opens a queue of a live fabric. Zeros ask for nothing to wait on.
        unsafe {
            let (fabric, mut attributes) =
                (domain.fabric.raw(), fi_eq_attr { size: EVENTS, ..zeroed() });
            Object::open("open an event queue", |out| {
                ((*(*fabric).ops).eq_open)(fabric, &mut attributes, out, null_mut())
            })
            .map(Self)
        }
    }

    /// Whom such an error concerns is not known. An operation that it spoils fails by itself.
    pub(super) fn log_next(&self) {
        // SAFETY: the queue is open, and a zeroed entry asks for no data.
        unsafe {
            let (raw, mut entry) = (self.0.raw(), zeroed::<fi_eq_err_entry>());
            if ((*(*raw).ops).readerr)(raw, &mut entry, 0) > 0 {
                let (code, number) = (Code(entry.err.abs()), entry.prov_errno);
                warn_later(format!("libfabric reports: {code} (the provider's error {number})"));
            }
        }
    }
}
