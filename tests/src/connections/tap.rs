//! The tcp transport, with a look at each header that it is to send.

use std::{
    os::fd::{BorrowedFd, OwnedFd},
    sync::{Arc, Mutex},
};

use ferrolane::{
    Context, Refusal, Result,
    uct::{
        Caps, Channel, ChannelId, Channels, Endpoint, Envelope, Environment, Event, HostSpan,
        Iface, MAX_HEADER, Md, Peer, Posted, Query, Readiness, Setting, Ticket, Token, Transport,
    },
};

use crate::support::builtin;

type Rule = Box<dyn Fn(&mut [u8]) + Send>;

#[derive(Default)]
struct State {
    rule: Option<Rule>,
    sent: Vec<Vec<u8>>,
}

/// Clones share their rule and their record.
#[derive(Clone, Default)]
pub(super) struct Tap(Arc<Mutex<State>>);

impl Tap {
    /// A context that has no other transport.
    pub(super) fn context(&self) -> Result<Context> {
        let tapped = self.on(builtin("tcp"));
        Context::builder().without_builtin_transports().transport(tapped).build()
    }

    /// Lets `rule` change the next header.
    pub(super) fn alter_next(&self, rule: impl Fn(&mut [u8]) + Send + 'static) {
        self.0.lock().unwrap().rule = Some(Box::new(rule));
    }

    /// The headers that have been sent since the last call.
    pub(super) fn take_sent(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.0.lock().unwrap().sent)
    }

    fn on<T>(&self, inner: T) -> Tapped<T> {
        Tapped { tap: self.clone(), inner }
    }
}

struct Tapped<T> {
    tap: Tap,
    inner: T,
}

impl Transport for Tapped<Arc<dyn Transport>> {
    fn name(&self) -> &str {
        self.inner.name()
    }

    fn settings(&self) -> &[Setting] {
        self.inner.settings()
    }

    fn open(&self, environment: &Environment) -> Result<Arc<dyn Md>, Refusal> {
        Ok(Arc::new(self.tap.on(self.inner.open(environment)?)))
    }
}

impl Md for Tapped<Arc<dyn Md>> {
    fn caps(&self) -> &Caps {
        self.inner.caps()
    }

    fn open_iface(&self) -> Result<Box<dyn Iface>, Refusal> {
        Ok(Box::new(self.tap.on(self.inner.open_iface()?)))
    }
}

impl Iface for Tapped<Box<dyn Iface>> {
    fn address(&self) -> Vec<u8> {
        self.inner.address()
    }

    fn reach(&self, query: &Query<'_>) -> Result<(), Refusal> {
        self.inner.reach(query)
    }

    fn connect(&mut self, peer: &Peer) -> Result<Box<dyn Endpoint>, Refusal> {
        self.inner.connect(peer)
    }

    fn channels(&mut self) -> Option<&mut dyn Channels> {
        Some(self)
    }

    fn progress(&mut self, events: &mut Vec<Event>) {
        self.inner.progress(events);
    }

    fn wake_fd(&self) -> Option<BorrowedFd<'_>> {
        self.inner.wake_fd()
    }

    fn arm(&mut self) -> Readiness {
        self.inner.arm()
    }

    fn disarm(&mut self) {
        self.inner.disarm();
    }
}

impl Channels for Tapped<Box<dyn Iface>> {
    fn offer(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        socket: Option<OwnedFd>,
    ) -> Result<(Box<dyn Channel>, Ticket), Refusal> {
        let (channel, ticket) =
            self.inner.channels().expect("tcp has them").offer(peer, id, socket)?;
        Ok((Box::new(self.tap.on(channel)), ticket))
    }

    fn accept(
        &mut self,
        peer: &Peer,
        id: ChannelId,
        socket: Option<OwnedFd>,
        ticket: Ticket,
    ) -> Result<Box<dyn Channel>, Refusal> {
        let channel =
            self.inner.channels().expect("tcp has them").accept(peer, id, socket, ticket)?;
        Ok(Box::new(self.tap.on(channel)))
    }
}

impl Channel for Tapped<Box<dyn Channel>> {
    unsafe fn send(&mut self, header: &[u8], payload: &[HostSpan], token: Token) -> Result<Posted> {
        let (mut header, mut state) = (header.to_vec(), self.tap.0.lock().unwrap());
        state.rule.iter().for_each(|rule| rule(&mut header));
        // SAFETY: the header has kept its length, and our caller vouches for the rest.
        let posted = unsafe { self.inner.send(&header, payload, token) }?;
        if posted != Posted::Full {
            state.rule = None;
            state.sent.push(header);
        }
        Ok(posted)
    }

    fn receive(&mut self, header: &mut [u8; MAX_HEADER]) -> Result<Option<Envelope>> {
        self.inner.receive(header)
    }

    unsafe fn read(&mut self, into: &[HostSpan]) -> Result<usize> {
        // SAFETY: our caller keeps the same contract.
        unsafe { self.inner.read(into) }
    }
}
