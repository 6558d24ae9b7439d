//! A plugin's iface.

use std::{
    ffi::c_void,
    os::fd::{BorrowedFd, IntoRawFd, OwnedFd},
    ptr,
    sync::Arc,
    time::Duration,
};

use super::{
    channel::LoadedChannel,
    endpoint::LoadedEndpoint,
    md::{Domain, Handle, Release, with_ticket},
    reply::Reply,
    required,
    session::Shared,
};
use crate::{
    Access, Attachment, Caps, Channel, ChannelId, Channels, Device, Endpoint, Event, Exporter,
    Iface, Memory, Operation, Peer, Query, Readiness, Refusal, Result, Setup, Ticket,
    plugin::{abi::*, convert::lacking},
};

/// How soon an iface is looked at again that is winding down, or whose `arm` gave an unknown answer.
const IN_DOUBT: Duration = Duration::from_millis(1);

struct LoadedIface {
    session: Shared,
    handle: Handle,
    table: flp_plugin,
    abilities: flp_abilities,
    max_payload: Option<usize>,
}

pub(super) fn open(domain: &Arc<Domain>, caps: &Caps) -> Result<Box<dyn Iface>, Refusal> {
    let mut table = domain.table;
    let open = required(table.open_iface, "open_iface")?;
    let (mut handle, mut abilities) = (ptr::null_mut(), 0);
    // SAFETY: the domain is open.
    Reply::of(|reply| unsafe { open(domain.handle.0, &mut handle, &mut abilities, reply) })?;
    let has = |atomic| caps.links.iter().any(|it| (it.operation == Operation::Atomic) == atomic);
    table.transfer = table.transfer.filter(|_| has(false));
    table.atomic = table.atomic.filter(|_| has(true));
    let (handle, max_payload) = (Handle(handle), caps.messages.map(|it| it.max_payload));
    let session = Shared::new(domain.clone(), handle);
    Ok(Box::new(LoadedIface { session, handle, table, abilities, max_payload }))
}

impl LoadedIface {
    fn if_live<F>(&self, function: Option<F>) -> Option<F> {
        function.filter(|_| self.session.get().ended.is_none())
    }

    fn open_channel(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        socket: Option<OwnedFd>,
        offer: Option<&flp_ticket>,
    ) -> Result<(Box<dyn Channel>, Ticket), Refusal> {
        let (open, mut handle) =
            (required(self.table.open_channel, "open_channel")?, ptr::null_mut());
        let reply = self.session.live()?.ask(|reply| {
            let socket = socket.map_or(-1, OwnedFd::into_raw_fd);
            // SAFETY: the iface is open, and the socket is the plugin's from here on.
            unsafe { open(self.handle.0, &peer.to_c(), id.0, socket, offer, &mut handle, reply) }
        })?;
        let member = self.session.join(handle, Some(id));
        let channel = LoadedChannel::new(member, &self.table, self.max_payload.unwrap_or(0))?;
        Ok((Box::new(channel), reply.into_ticket()?))
    }
}

impl Drop for LoadedIface {
    fn drop(&mut self) {
        self.session.get().close();
    }
}

impl Iface for LoadedIface {
    fn address(&self) -> Vec<u8> {
        let mut reply = Reply::default();
        if let Some(address) = self.if_live(self.table.address) {
            // SAFETY: the iface is open.
            unsafe { address(self.handle.0, reply.lend()) };
        }
        reply.ticket.bytes
    }

    fn reach(&self, &Query { peer, scope, needs }: &Query<'_>) -> Result<(), Refusal> {
        let (reach, peer) = (required(self.table.reach, "reach")?, peer.to_c());
        // SAFETY: the iface is open.
        let asking =
            |reply| unsafe { reach(self.handle.0, &peer, scope.to_c(), needs.bits(), reply) };
        Ok(self.session.live()?.ask(asking).map(drop)?)
    }

    fn connect(&mut self, peer: &Peer) -> Result<Box<dyn Endpoint>, Refusal> {
        let connect = self.table.connect.ok_or_else(|| lacking("one-sided operations"))?;
        let (peer, mut handle) = (peer.to_c(), ptr::null_mut());
        // SAFETY: the iface is open.
        let connecting = |reply| unsafe { connect(self.handle.0, &peer, &mut handle, reply) };
        self.session.live()?.ask(connecting)?;
        Ok(Box::new(LoadedEndpoint::new(self.session.join(handle, None), &self.table)))
    }

    fn channels(&mut self) -> Option<&mut dyn Channels> {
        self.max_payload.is_some().then_some(self)
    }

    fn exporter(&mut self) -> Option<&mut dyn Exporter> {
        (self.abilities & FLP_EXPORTS != 0).then_some(self)
    }

    fn prepare(&mut self, device: Device) -> Option<Setup> {
        // SAFETY: the iface is open.
        let setup = unsafe { self.if_live(self.table.prepare)?(self.handle.0, &device.to_c()) };
        let mut setup = LoadedSetup(self.session.get().domain.clone(), Handle(setup));
        (!setup.1.0.is_null()).then(|| Box::new(move || setup.finish(true)) as Setup)
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        let session = self.session.get();
        if session.ended.is_some() {
            return session.wind_down(events);
        }
        let Some(progress) = self.table.progress else { return };
        // SAFETY: the iface is open.
        if unsafe { progress(self.handle.0, session.progress.lend(events)) } != FLP_DONE {
            session.fail_progress();
        }
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the iface is open.
        let fd = unsafe { self.if_live(self.table.wake_fd)?(self.handle.0) };
        // SAFETY: it stays open with the iface, which only a call that takes `&mut self` closes.
        (fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })
    }

    fn arm(&mut self) -> Readiness {
        let session = self.session.get();
        if session.ended.is_some() && session.is_winding_down() {
            return Readiness::PollAfter(IN_DOUBT);
        }
        // SAFETY: the iface is open.
        match self.if_live(self.table.arm).map_or(FLP_IDLE, |arm| unsafe { arm(self.handle.0) }) {
            FLP_BUSY => Readiness::Busy,
            ns @ 1.. => Readiness::PollAfter(Duration::from_nanos(ns as u64)),
            FLP_IDLE => Readiness::Idle,
            _ => Readiness::PollAfter(IN_DOUBT),
        }
    }

    fn disarm(&mut self) {
        if let Some(disarm) = self.if_live(self.table.disarm) {
            // SAFETY: the iface is open.
            unsafe { disarm(self.handle.0) }
        }
    }
}

impl Channels for LoadedIface {
    fn offer(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        socket: Option<OwnedFd>,
    ) -> Result<(Box<dyn Channel>, Ticket), Refusal> {
        self.open_channel(peer, id, socket, None)
    }

    fn accept(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        socket: Option<OwnedFd>,
        ticket: Ticket,
    ) -> Result<Box<dyn Channel>, Refusal> {
        Ok(with_ticket(&ticket, |offer| self.open_channel(peer, id, socket, Some(offer)))?.0)
    }
}

impl Exporter for LoadedIface {
    unsafe fn export(
        &mut self,
        memory: &Memory,
        access: Access,
    ) -> Result<(Ticket, Attachment), Refusal> {
        let export = required(self.table.export_through, "export_through")?;
        let (session, mut key): (_, *mut c_void) = (self.session.live()?, ptr::null_mut());
        // SAFETY: the iface is open, and our caller vouches for the memory.
        let reply = session.ask(|reply| unsafe {
            export(self.handle.0, &memory.to_c(), access.to_c(), &mut key, reply)
        })?;
        let release = Release(session.domain.clone(), Handle(key));
        let attachment = Attachment::new(reply.memory()?.unwrap_or(*memory), release);
        Ok((reply.into_ticket()?, attachment))
    }
}

/// Work that `prepare` gave. The plugin frees it whether or not it runs.
struct LoadedSetup(Arc<Domain>, Handle);

impl LoadedSetup {
    fn finish(&mut self, run: bool) -> Result<(), Refusal> {
        let Handle(setup) = std::mem::replace(&mut self.1, Handle(ptr::null_mut()));
        let Some(finish) = self.0.table.finish_setup.filter(|_| !setup.is_null()) else {
            return Ok(());
        };
        // SAFETY: the domain is open, and the handle is used only here.
        Ok(Reply::of(|reply| unsafe { finish(setup, run, reply) }).map(drop)?)
    }
}

impl Drop for LoadedSetup {
    fn drop(&mut self) {
        // Nobody waits for work that was never run.
        let _ = self.finish(false);
    }
}
