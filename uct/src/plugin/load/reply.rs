//! The host's functions, and what they collect during one call of a plugin. None of them panics.

use std::{
    ffi::{c_char, c_int, c_void},
    mem::MaybeUninit,
    os::fd::BorrowedFd,
    ptr, slice,
    sync::Arc,
};

use serde::{Deserialize, de::value::StrDeserializer};

use super::{faulty, log, progress};
use crate::{
    Caps, Cost, DeviceInfo, Error, ErrorKind, Link, Memory, MemoryType, MemoryTypes, MessageCaps,
    Nic, Operation, Reason, Refusal, Result, Setting, SettingKind, Ticket, Uuid,
    plugin::{
        abi::*,
        convert::{intern, string},
    },
};

static HOST: flp_host = flp_host {
    version: FLP_VERSION,
    size: size_of::<flp_host>() as u32,
    fail,
    refuse,
    add_alias,
    add_setting,
    set_caps,
    add_link,
    add_nic,
    add_device,
    set_memory,
    add_bytes,
    add_fd,
    completed: progress::completed,
    readable: progress::readable,
    log_enabled: log::enabled,
    log: log::log,
};

#[derive(Default)]
#[repr(C)]
pub(super) struct Reply {
    caller: flp_caller,
    /// It is the start of a `Progress`.
    pub is_in_progress: bool,
    error: Option<Error>,
    pub aliases: Vec<&'static str>,
    pub settings: Vec<Setting>,
    pub caps: Caps,
    pub device_access: bool,
    pub devices: Vec<DeviceInfo>,
    memory: Option<flp_memory>,
    pub ticket: Ticket,
    /// Why a descriptor is missing from the ticket.
    lost_fd: Option<Error>,
}

impl Default for flp_caller {
    fn default() -> Self {
        Self { host: &HOST }
    }
}

impl Reply {
    /// Makes a call that can fail, and returns its answers.
    pub(super) fn of(call: impl FnOnce(flp_reply) -> flp_status) -> Result<Self> {
        let mut reply = Self::default();
        if call(reply.lend()) == FLP_DONE { Ok(reply) } else { Err(reply.take_error()) }
    }

    #[inline(always)]
    pub(super) fn lend(&mut self) -> flp_reply {
        flp_reply(ptr::from_mut(self).cast())
    }

    #[cold]
    pub(super) fn take_error(&mut self) -> Error {
        let unexplained = || Error::new(ErrorKind::Io, "the plugin failed and gave no cause");
        self.error.take().unwrap_or_else(unexplained)
    }

    pub(super) fn into_ticket(self) -> Result<Ticket, Refusal> {
        self.lost_fd.map_or(Ok(self.ticket), |error| Err(error.into()))
    }

    /// A newer plugin may know a type that this host does not, and must not take for another.
    pub(super) fn memory(&self) -> Result<Option<Memory>, Refusal> {
        let Some(given) = &self.memory else { return Ok(None) };
        let (memory, number) = (Memory::from_c(given), given.memory_type);
        if memory.memory_type.to_c() != number {
            return Err(faulty(format!(
                "the plugin described memory of the unknown type {number}"
            )));
        }
        Ok(Some(memory))
    }
}

/// Reads a struct of any revision: fields that it lacks are zero, and unknown ones are left out.
///
/// # Safety
/// `size` bytes are readable at `from`, and zeros are valid for every field of `T`.
pub(super) unsafe fn read_sized<T>(from: *const T, size: usize) -> T {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller vouches for the bytes and for the zeros.
    unsafe {
        from.cast::<u8>().copy_to(value.as_mut_ptr().cast(), size.min(size_of::<T>()));
        value.assume_init()
    }
}

/// # Safety
/// `reply` was lent to the call that is running on this thread.
#[inline(always)]
unsafe fn answers<'a>(reply: flp_reply) -> &'a mut Reply {
    // SAFETY: the caller vouches for it.
    unsafe { &mut *reply.0.cast() }
}

unsafe extern "C" fn fail(reply: flp_reply, kind: flp_error, text: *const c_char) -> flp_status {
    // SAFETY: the plugin passes its reply and a C string.
    unsafe { answers(reply).error = Some(Error::new(ErrorKind::from_c(kind), string(text))) };
    FLP_FAILED
}

unsafe extern "C" fn refuse(
    reply: flp_reply,
    reason: *const c_char,
    message: *const c_char,
    remedy: *const c_char,
) -> flp_status {
    // SAFETY: the plugin passes its reply, and C strings or nulls.
    let (reply, [code, message, remedy]) =
        unsafe { (answers(reply), [reason, message, remedy].map(|text| string(text))) };
    let reason = Reason::deserialize(StrDeserializer::<serde::de::value::Error>::new(&code));
    let remedy = Some(remedy).filter(|remedy| !remedy.is_empty());
    reply.error = Some(match reason {
        Ok(reason) => Refusal { reason, message, remedy }.into(),
        Err(_) => Refusal { remedy, ..faulty(format!("{message} ({code})")) }.into(),
    });
    FLP_FAILED
}

unsafe extern "C" fn add_alias(reply: flp_reply, alias: *const c_char) {
    // SAFETY: the plugin passes its reply and a C string.
    unsafe { answers(reply).aliases.push(intern(&string(alias))) }
}

unsafe extern "C" fn add_setting(reply: flp_reply, setting: *const flp_setting, size: usize) {
    // SAFETY: the plugin passes its reply, and a setting of this size with C strings or nulls.
    let (reply, kind, [name, default, help, choices]) = unsafe {
        let flp_setting { name, kind, default_value, help, choices } = read_sized(setting, size);
        (answers(reply), kind, [name, default_value, help, choices].map(|it| intern(&string(it))))
    };
    let kind = match kind {
        FLP_SETTING_FLAG => SettingKind::Flag,
        FLP_SETTING_SIZE => SettingKind::Size,
        FLP_SETTING_DURATION => SettingKind::Duration,
        FLP_SETTING_CHOICE => {
            SettingKind::Choice(choices.split(',').map(str::trim).collect::<Vec<_>>().leak())
        }
        FLP_SETTING_SECRET => SettingKind::Secret,
        _ => SettingKind::Text,
    };
    reply.settings.push(Setting { name, kind, default, help });
}

unsafe extern "C" fn set_caps(reply: flp_reply, caps: *const flp_caps, size: usize) {
    // SAFETY: the plugin passes its reply, and a struct of this size.
    let (reply, given) = unsafe { (answers(reply), read_sized(caps, size)) };
    let (caps, types) = (&mut reply.caps, MemoryTypes::from_bits_truncate);
    (caps.access, caps.allocate) = (types(given.access), types(given.allocate));
    (caps.register, caps.export) = (types(given.registers), types(given.exports));
    caps.map = types(given.maps);
    caps.messages = (given.max_payload > 0).then(|| MessageCaps {
        max_payload: given.max_payload,
        cost: Cost::from_c(given.message_cost),
        needs_socket: given.needs_socket,
        has_lanes: false,
    });
    reply.device_access = given.device_access;
}

unsafe extern "C" fn add_link(reply: flp_reply, link: *const flp_link, size: usize) {
    // SAFETY: the plugin passes its reply, and a struct of this size.
    let (reply, given) = unsafe { (answers(reply), read_sized(link, size)) };
    let operation = Operation::from_c(given.operation);
    let [local, remote] = [given.local, given.remote].map(MemoryType::from_c);
    // A newer plugin may know operations and types that this host does not.
    if [operation.to_c(), local.to_c(), remote.to_c()]
        != [given.operation, given.local, given.remote]
    {
        return;
    }
    let mut link = Link::new(operation, local, remote, Cost::from_c(given.cost));
    if given.max_len > 0 {
        link.max_len = given.max_len;
    }
    if given.cross_device_cost.gb_s != 0.0 {
        link.cross_device_cost = Cost::from_c(given.cross_device_cost);
    }
    reply.caps.links.push(link);
}

unsafe extern "C" fn add_nic(reply: flp_reply, nic: *const flp_nic, size: usize) {
    // SAFETY: the plugin passes its reply, and a struct of this size with C strings or nulls.
    unsafe {
        let flp_nic { name, details, cost } = read_sized(nic, size);
        answers(reply).caps.nics.push(Nic::new(string(name), string(details), Cost::from_c(cost)));
    }
}

unsafe extern "C" fn add_device(reply: flp_reply, device: *const flp_device_info, size: usize) {
    // SAFETY: the plugin passes its reply, and a struct of this size with a C string or null.
    unsafe {
        let flp_device_info { ordinal, uuid, name, memory } = read_sized(device, size);
        let device = DeviceInfo { ordinal, uuid: Uuid(uuid), name: string(name), memory };
        answers(reply).devices.push(device);
    }
}

unsafe extern "C" fn set_memory(reply: flp_reply, memory: *const flp_memory, size: usize) {
    // SAFETY: the plugin passes its reply, and a struct of this size.
    unsafe { answers(reply).memory = Some(read_sized(memory, size)) }
}

unsafe extern "C" fn add_bytes(reply: flp_reply, bytes: *const c_void, len: usize) {
    if len > 0 {
        // SAFETY: the plugin passes its reply and that many bytes.
        unsafe {
            answers(reply).ticket.bytes.extend(slice::from_raw_parts(bytes.cast::<u8>(), len))
        }
    }
}

unsafe extern "C" fn add_fd(reply: flp_reply, fd: c_int) {
    // SAFETY: the plugin passes its reply.
    let reply = unsafe { answers(reply) };
    let copy = match fd {
        // SAFETY: the plugin keeps it open during this call.
        0.. => unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned(),
        _ => Err(std::io::ErrorKind::InvalidInput.into()),
    };
    match copy {
        Ok(copy) => reply.ticket.fds.push(Arc::new(copy)),
        Err(cause) => reply.lost_fd = Some(Error::os("duplicate a plugin's descriptor", cause)),
    }
}
