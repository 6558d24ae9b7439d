//! The functions of a memory domain.

use std::{ffi::c_void, slice, sync::Arc, time::Duration};

use super::{Exported, close, hand_over, quietly, reply::copy_ticket};
use crate::{
    Access, Attachment, Device, Environment, Identity, Md, Memory, MemoryType, Peer, Result,
    Settings, Value,
    plugin::{
        abi::*,
        convert::{intern, lacking, string},
    },
};

pub(super) type Domain = Arc<dyn Md>;

/// # Safety
/// `md` came from [`open`], and is not closed.
pub(super) unsafe fn domain<'a>(md: *mut c_void) -> &'a dyn Md {
    // SAFETY: the caller vouches for it.
    unsafe { &**md.cast::<Domain>() }
}

pub(super) unsafe extern "C" fn open(
    plugin: *const flp_plugin,
    environment: &flp_environment,
    md: &mut *mut c_void,
    reply: flp_reply,
) -> flp_status {
    // SAFETY: the table is the start of an `Exported`, and the host filled the environment.
    reply.answer(|| unsafe {
        let mut settings = Settings::default();
        for value in slice::from_raw_parts(environment.values, environment.value_count) {
            let checked = match value.kind {
                FLP_SETTING_FLAG => Value::Flag(value.number != 0),
                FLP_SETTING_SIZE => Value::Size(value.number as usize),
                FLP_SETTING_DURATION => Value::Duration(Duration::from_nanos(value.number)),
                FLP_SETTING_TEXT => Value::Text(string(value.text)),
                _ => continue,
            };
            settings.insert(intern(&string(value.name)), checked);
        }
        let environment = Environment::new(Identity::from_c(environment.identity), settings);
        let opened: Domain = (*plugin.cast::<Exported>()).transport.open(&environment)?;
        reply.set_caps(opened.caps(), opened.device_access().is_some());
        *md = hand_over(opened);
        Ok(FLP_DONE)
    })
}

pub(super) unsafe extern "C" fn probe(md: *mut c_void, reply: flp_reply) -> flp_status {
    reply.answer(|| {
        // SAFETY: the host passes an open domain.
        unsafe { domain(md) }.probe()?.iter().for_each(|device| reply.add_device(device));
        Ok(FLP_DONE)
    })
}

pub(super) fn attach(
    made: Attachment,
    attachment: &mut *mut c_void,
    reply: flp_reply,
) -> Result<flp_status> {
    reply.set_memory(made.memory());
    *attachment = hand_over(made);
    Ok(FLP_DONE)
}

pub(super) unsafe extern "C" fn release(_: *mut c_void, attachment: *mut c_void) {
    // SAFETY: the host releases once what `attach` gave it.
    unsafe { close::<Attachment>(attachment) }
}

pub(super) unsafe extern "C" fn allocate(
    md: *mut c_void,
    memory_type: flp_memory_type,
    len: usize,
    ordinal: i64,
    attachment: &mut *mut c_void,
    reply: flp_reply,
) -> flp_status {
    reply.answer(|| {
        // SAFETY: the host passes an open domain.
        let allocator = unsafe { domain(md) }.allocator().ok_or_else(|| lacking("allocator"))?;
        let ordinal = u32::try_from(ordinal).ok();
        attach(
            allocator.allocate(MemoryType::from_c(memory_type), len, ordinal)?,
            attachment,
            reply,
        )
    })
}

pub(super) unsafe extern "C" fn register_memory(
    md: *mut c_void,
    memory: &flp_memory,
    device: Option<&flp_device>,
    attachment: &mut *mut c_void,
    reply: flp_reply,
) -> flp_status {
    // SAFETY: the host passes an open domain, and memory that outlives the attachment.
    reply.answer(|| unsafe {
        let registrar = domain(md).registrar().ok_or_else(|| lacking("registrar"))?;
        let made = registrar.register(&Memory::from_c(memory), device.map(Device::from_c))?;
        attach(made, attachment, reply)
    })
}

pub(super) unsafe extern "C" fn export_key(
    md: *mut c_void,
    memory: &flp_memory,
    access: flp_access,
    reply: flp_reply,
) -> flp_status {
    // SAFETY: the host passes an open domain and live memory.
    reply.answer(|| unsafe {
        let keys = domain(md).keys().ok_or_else(|| lacking("keys"))?;
        reply.add_ticket(&keys.export(&Memory::from_c(memory), Access::from_c(access))?);
        Ok(FLP_DONE)
    })
}

pub(super) unsafe extern "C" fn import_key(
    md: *mut c_void,
    owner: &flp_peer,
    ticket: &flp_ticket,
    near: Option<&flp_device>,
    attachment: &mut *mut c_void,
    reply: flp_reply,
) -> flp_status {
    // SAFETY: the host passes an open domain, and a peer and a ticket that it holds.
    reply.answer(|| unsafe {
        let keys = domain(md).keys().ok_or_else(|| lacking("keys"))?;
        let (owner, ticket) = (Peer::from_c(owner), copy_ticket(ticket)?);
        attach(keys.import(&owner, &ticket, near.map(Device::from_c))?, attachment, reply)
    })
}

pub(super) unsafe extern "C" fn detect(
    md: *mut c_void,
    address: usize,
    len: usize,
    reply: flp_reply,
) -> flp_status {
    reply.answer(|| {
        // SAFETY: the host passes an open domain.
        let access = unsafe { domain(md) }.device_access().ok_or_else(|| lacking("devices"))?;
        access.detect(address, len)?.iter().for_each(|memory| reply.set_memory(memory));
        Ok(FLP_DONE)
    })
}

pub(super) unsafe extern "C" fn find_allocation(
    md: *mut c_void,
    address: usize,
    found: &mut flp_allocation,
) -> bool {
    // SAFETY: the host passes an open domain.
    let allocation = quietly(|| unsafe { domain(md) }.device_access()?.allocation(address));
    let Some((id, range)) = allocation.flatten() else { return false };
    *found = flp_allocation { id, address: range.start, len: range.len() };
    true
}

pub(super) unsafe extern "C" fn read_device(
    md: *mut c_void,
    from: &flp_memory,
    into: *mut u8,
    reply: flp_reply,
) -> flp_status {
    // SAFETY: the host passes an open domain, and two live ranges of one length.
    reply.answer(|| unsafe {
        let access = domain(md).device_access().ok_or_else(|| lacking("devices"))?;
        access.read(&Memory::from_c(from), slice::from_raw_parts_mut(into, from.len))?;
        Ok(FLP_DONE)
    })
}

pub(super) unsafe extern "C" fn write_device(
    md: *mut c_void,
    from: *const u8,
    into: &flp_memory,
    reply: flp_reply,
) -> flp_status {
    // SAFETY: the host passes an open domain, and two live ranges of one length.
    reply.answer(|| unsafe {
        let access = domain(md).device_access().ok_or_else(|| lacking("devices"))?;
        access.write(slice::from_raw_parts(from, into.len), &Memory::from_c(into))?;
        Ok(FLP_DONE)
    })
}
