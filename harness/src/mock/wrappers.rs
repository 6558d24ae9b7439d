//! The parts of a [`Mock`], which apply its rules and pass each call on.

use std::{
    os::fd::{BorrowedFd, OwnedFd},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use ferrolane_uct::{
    Access, Allocator, Atomics, Attachment, Caps, Channel, ChannelId, Channels, Device,
    DeviceAccess, DeviceInfo, Endpoint, Envelope, Event, Exporter, HostSpan, Iface, Keys,
    MAX_HEADER, Md, Memory, Peer, Posted, Query, Readiness, Refusal, Registrar, Result, Rma, Setup,
    SharedWords, Ticket, Token, Transfer,
};

use super::{Mock, Verdict};
use crate::faulty::Injector;

/// It offers no streams and no call hook, which its rules could not reach.
pub(super) struct MockMd {
    pub mock: Arc<Mock>,
    pub inner: Arc<dyn Md>,
    pub caps: Caps,
}

impl Md for MockMd {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn probe(&self) -> Result<Vec<DeviceInfo>, Refusal> {
        self.inner.probe()
    }

    fn open_iface(&self) -> Result<Box<dyn Iface>, Refusal> {
        let (mock, has_messages) = (self.mock.clone(), self.caps.messages.is_some());
        let injector = mock.faulty.clone().map(Injector::new);
        Ok(Box::new(MockIface { mock, injector, inner: self.inner.open_iface()?, has_messages }))
    }

    fn allocator(&self) -> Option<&dyn Allocator> {
        self.inner.allocator().filter(|_| !self.caps.allocate.is_empty())
    }

    fn device_access(&self) -> Option<&dyn DeviceAccess> {
        self.inner.device_access()
    }

    fn registrar(&self) -> Option<&dyn Registrar> {
        self.inner.registrar().filter(|_| !self.caps.register.is_empty())
    }

    fn keys(&self) -> Option<&dyn Keys> {
        self.inner.keys().filter(|_| !self.caps.export.is_empty()).map(|_| self as &dyn Keys)
    }
}

impl MockMd {
    fn inner_keys(&self) -> &dyn Keys {
        self.inner.keys().expect("`keys` gives a mock's only if there are real ones")
    }
}

impl Keys for MockMd {
    fn export(&self, memory: &Memory, access: Access) -> Result<Ticket, Refusal> {
        self.inner_keys().export(memory, access)
    }

    fn has_coarse_tickets(&self) -> bool {
        self.inner_keys().has_coarse_tickets()
    }

    fn import(
        &self,
        owner: &Peer,
        ticket: &Ticket,
        near: Option<Device>,
    ) -> Result<Attachment, Refusal> {
        let import = self.inner_keys().import(owner, ticket, near)?;
        self.mock.import.iter().try_for_each(|rule| rule(import.memory()))?;
        Ok(import)
    }
}

struct MockIface {
    mock: Arc<Mock>,
    /// It holds endpoints, so it is dropped before `inner`.
    injector: Option<Injector>,
    inner: Box<dyn Iface>,
    has_messages: bool,
}

impl MockIface {
    fn inner_channels(&mut self) -> &mut dyn Channels {
        self.inner.channels().expect("`channels` gives a mock's only if there are real ones")
    }

    fn wrap(&self, inner: Box<dyn Channel>) -> Box<dyn Channel> {
        Box::new(MockChannel { mock: self.mock.clone(), injector: self.injector.clone(), inner })
    }
}

impl Iface for MockIface {
    fn address(&self) -> Vec<u8> {
        self.inner.address()
    }

    fn reach(&self, query: &Query<'_>) -> Verdict {
        self.mock.reach.as_ref().map_or_else(|| self.inner.reach(query), |rule| rule(query))
    }

    fn connect(&mut self, peer: &Peer) -> Result<Box<dyn Endpoint>, Refusal> {
        let mut inner = self.inner.connect(peer)?;
        if let Some(injector) = &self.injector {
            inner = injector.wrap(inner);
        }
        Ok(Box::new(MockEndpoint { mock: self.mock.clone(), inner }))
    }

    fn channels(&mut self) -> Option<&mut dyn Channels> {
        self.inner.channels().filter(|_| self.has_messages)?;
        Some(self)
    }

    fn exporter(&mut self) -> Option<&mut dyn Exporter> {
        self.inner.exporter()
    }

    fn prepare(&mut self, device: Device) -> Option<Setup> {
        self.inner.prepare(device)
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        self.injector.iter().for_each(|injector| injector.post_due(events));
        self.inner.progress(events);
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        self.inner.wake_fd()
    }

    fn arm(&mut self) -> Readiness {
        let readiness = self.inner.arm();
        self.injector.as_ref().map_or(readiness, |injector| injector.arm(readiness))
    }

    fn disarm(&mut self) {
        self.inner.disarm();
    }
}

impl Channels for MockIface {
    fn offer(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        socket: Option<OwnedFd>,
    ) -> Result<(Box<dyn Channel>, Ticket), Refusal> {
        let (inner, ticket) = self.inner_channels().offer(peer, id, socket)?;
        Ok((self.wrap(inner), ticket))
    }

    fn accept(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        socket: Option<OwnedFd>,
        ticket: Ticket,
    ) -> Result<Box<dyn Channel>, Refusal> {
        let inner = self.inner_channels().accept(peer, id, socket, ticket)?;
        Ok(self.wrap(inner))
    }
}

struct MockChannel {
    mock: Arc<Mock>,
    injector: Option<Injector>,
    inner: Box<dyn Channel>,
}

impl Channel for MockChannel {
    unsafe fn send(&mut self, header: &[u8], payload: &[HostSpan], token: Token) -> Result<Posted> {
        if let Some(injector) = &self.injector
            && !injector.admits_message()?
        {
            return Ok(Posted::Full);
        }
        let mut header = header.to_vec();
        self.mock.before_send.iter().for_each(|rule| rule(&mut header));
        // SAFETY: the header has kept its length, and our caller vouches for the rest.
        let posted = unsafe { self.inner.send(&header, payload, token) }?;
        if posted != Posted::Full {
            self.mock.after_send.iter().for_each(|rule| rule(&header));
        }
        Ok(posted)
    }

    fn expect_more(&mut self) {
        self.inner.expect_more();
    }

    fn receive(&mut self, header: &mut [u8; MAX_HEADER]) -> Result<Option<Envelope>> {
        self.inner.receive(header)
    }

    unsafe fn read(&mut self, into: &[HostSpan]) -> Result<usize> {
        // SAFETY: our caller keeps the same contract.
        unsafe { self.inner.read(into) }
    }

    fn has_delivered(&mut self) -> bool {
        self.inner.has_delivered()
    }

    fn add_lane(&mut self, socket: OwnedFd, origin: ferrolane_uct::NewLane) {
        self.inner.add_lane(socket, origin);
    }

    fn links(&self) -> Vec<ferrolane_uct::LinkCount> {
        self.inner.links()
    }

    fn shared_words(&self) -> Option<SharedWords<'_>> {
        self.inner.shared_words()
    }
}

struct MockEndpoint {
    mock: Arc<Mock>,
    inner: Box<dyn Endpoint>,
}

impl Endpoint for MockEndpoint {
    fn rma(&mut self) -> Option<&mut dyn Rma> {
        self.inner.rma()?;
        Some(self)
    }

    fn atomics(&mut self) -> Option<&mut dyn Atomics> {
        self.inner.atomics()
    }
}

impl Rma for MockEndpoint {
    unsafe fn post(&mut self, transfer: &Transfer<'_>) -> Result<Posted> {
        self.mock.transfers.fetch_add(1, Relaxed);
        self.mock.post.iter().try_for_each(|rule| rule(transfer))?;
        let rma = self.inner.rma().expect("`rma` gives a mock's only if there is a real one");
        // SAFETY: our caller keeps the same contract.
        unsafe { rma.post(transfer) }
    }
}
