//! Answers a call of the host.

use std::{
    os::fd::{AsRawFd, BorrowedFd},
    ptr, slice,
    sync::Arc,
};

use crate::{
    Caps, DeviceInfo, Error, Link, Memory, Nic, Posted, Result, Setting, SettingKind, Ticket,
    plugin::{abi::*, convert::c_string, panics::contain},
};

/// Calls a function of the host with this reply.
macro_rules! tell {
    ($reply:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: the reply is that of the running call, and the arguments outlive the host's copy.
        unsafe { ($reply.host().$function)($reply, $($argument),*) }
    };
}

impl flp_reply {
    #[inline(always)]
    pub(super) fn host(self) -> &'static flp_host {
        // SAFETY: only a host makes a reply, which starts with this.
        unsafe { (*self.0).host }
    }

    /// Runs the body of a function of the table. After a panic, no promise of its iface holds.
    #[inline(always)]
    pub(super) fn answer(self, body: impl FnOnce() -> Result<flp_status>) -> flp_status {
        contain(|| body().unwrap_or_else(|error| self.fail(&error))).unwrap_or_else(|panic| {
            self.fail(&panic);
            FLP_BROKEN
        })
    }

    #[cold]
    #[inline(never)]
    fn fail(self, error: &Error) -> flp_status {
        let Some(refusal) = error.refusal() else {
            return tell!(self.fail(error.kind().to_c(), c_string(&error.to_string()).as_ptr()));
        };
        let (reason, message) = (c_string(refusal.reason.code()), c_string(&refusal.message));
        let remedy = refusal.remedy.as_deref().map(c_string);
        let remedy = remedy.as_ref().map_or(ptr::null(), |remedy| remedy.as_ptr());
        tell!(self.refuse(reason.as_ptr(), message.as_ptr(), remedy))
    }

    pub(super) fn add_alias(self, alias: &str) {
        tell!(self.add_alias(c_string(alias).as_ptr()));
    }

    pub(super) fn add_setting(self, setting: &Setting) {
        let (kind, choices) = match setting.kind {
            SettingKind::Text => (FLP_SETTING_TEXT, String::new()),
            SettingKind::Flag => (FLP_SETTING_FLAG, String::new()),
            SettingKind::Size => (FLP_SETTING_SIZE, String::new()),
            SettingKind::Duration => (FLP_SETTING_DURATION, String::new()),
            SettingKind::Choice(choices) => (FLP_SETTING_CHOICE, choices.join(",")),
            SettingKind::Secret => (FLP_SETTING_SECRET, String::new()),
        };
        let texts = [setting.name, setting.default, setting.help, &choices].map(c_string);
        let [name, default_value, help, choices] = texts.each_ref().map(|text| text.as_ptr());
        let setting = flp_setting { name, kind, default_value, help, choices };
        tell!(self.add_setting(&setting, size_of_val(&setting)));
    }

    pub(super) fn set_caps(self, caps: &Caps, device_access: bool) {
        let messages = caps.messages;
        let fields = flp_caps {
            access: caps.access.bits(),
            allocate: caps.allocate.bits(),
            registers: caps.register.bits(),
            exports: caps.export.bits(),
            maps: caps.map.bits(),
            device_access,
            needs_socket: messages.is_some_and(|messages| messages.needs_socket),
            max_payload: messages.map_or(0, |messages| messages.max_payload),
            message_cost: messages.map(|messages| messages.cost.to_c()).unwrap_or_default(),
        };
        tell!(self.set_caps(&fields, size_of_val(&fields)));
        for &Link { operation, local, remote, max_len, cost, cross_device_cost } in &caps.links {
            let link = flp_link {
                operation: operation.to_c(),
                local: local.to_c(),
                remote: remote.to_c(),
                max_len,
                cost: cost.to_c(),
                cross_device_cost: cross_device_cost.to_c(),
            };
            tell!(self.add_link(&link, size_of_val(&link)));
        }
        for Nic { name, details, cost } in &caps.nics {
            let (name, details) = (c_string(name), c_string(details));
            let nic = flp_nic { name: name.as_ptr(), details: details.as_ptr(), cost: cost.to_c() };
            tell!(self.add_nic(&nic, size_of_val(&nic)));
        }
    }

    pub(super) fn add_device(self, device: &DeviceInfo) {
        let &DeviceInfo { ordinal, uuid, ref name, memory } = device;
        let name = c_string(name);
        let device = flp_device_info { ordinal, uuid: uuid.0, name: name.as_ptr(), memory };
        tell!(self.add_device(&device, size_of_val(&device)));
    }

    pub(super) fn set_memory(self, memory: &Memory) {
        tell!(self.set_memory(&memory.to_c(), size_of::<flp_memory>()));
    }

    pub(super) fn add_bytes(self, bytes: &[u8]) {
        tell!(self.add_bytes(bytes.as_ptr().cast(), bytes.len()));
    }

    pub(super) fn add_ticket(self, ticket: &Ticket) {
        self.add_bytes(&ticket.bytes);
        for fd in &ticket.fds {
            tell!(self.add_fd(fd.as_raw_fd()));
        }
    }

    #[inline(always)]
    pub(super) fn completed(self, token: u64, status: flp_status, value: u64) {
        tell!(self.completed(token, status, value));
    }

    #[cold]
    #[inline(never)]
    pub(super) fn failed(self, token: u64, error: Error) {
        self.completed(token, self.fail(&error), 0);
    }

    #[inline(always)]
    pub(super) fn readable(self, channel_id: u32) {
        tell!(self.readable(channel_id));
    }
}

#[inline(always)]
pub(super) fn status_of<T>(posted: Posted<T>) -> flp_status {
    match posted {
        Posted::Done(_) => FLP_DONE,
        Posted::Pending => FLP_PENDING,
        Posted::Full => FLP_AGAIN,
    }
}

/// # Safety
/// The ticket's bytes are readable, and its descriptors open.
pub(super) unsafe fn copy_ticket(ticket: &flp_ticket) -> Result<Ticket> {
    // SAFETY: the caller vouches for all of it.
    unsafe {
        let keep = |&fd| BorrowedFd::borrow_raw(fd).try_clone_to_owned().map(Arc::new);
        let fds: Result<_, _> =
            slice::from_raw_parts(ticket.fds, ticket.fd_count).iter().map(keep).collect();
        Ok(Ticket {
            bytes: slice::from_raw_parts(ticket.bytes, ticket.len).to_vec(),
            fds: fds.map_err(|cause| Error::os("duplicate a descriptor", cause))?,
        })
    }
}
