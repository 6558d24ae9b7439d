//! The port on one adapter that peers address, and its buffers.

use ferrolane_uct::Result;

use super::packet::{Body, Capacity, Label, Message, Packet};
use crate::{
    fabric::{Address, Code, Mr, Pool, Port, Range, sys::FI_REMOTE_READ},
    nic::Nic,
    routes::RemoteByte,
};

/// The bytes of receive buffers that are kept posted.
const POSTED: usize = 2 << 20;
/// A packet up to this long is built on the stack, if the provider copies it at once.
const MAX_INJECT: usize = 256;
const LABEL: usize = size_of::<Label>();

/// Why the provider has a buffer.
pub(super) enum BufferUse {
    Receive,
    /// For the channel with this key.
    Send(u64),
}

/// Sends are copied, so that one which is stuck on a dead peer holds none of the user's memory.
pub(super) struct AdapterPort {
    pub port: Port,
    pub pool: Pool<BufferUse>,
    pub capacity: Capacity,
    /// The receives that the provider should have, and has not.
    pub missing_receives: usize,
    inject: usize,
    /// A peer reads this to learn whether it reaches the port.
    beacon: (Mr, Box<u64>),
}

impl AdapterPort {
    pub(super) fn open(nic: &Nic, carries_messages: bool) -> Result<Self> {
        let mut port =
            Port::open(nic.domain()?).map_err(|error| error.context(nic.info.device()))?;
        let (inject, packet) = (port.domain.limits.inject.min(MAX_INJECT), nic.max_packet());
        let (pool, capacity) = (Pool::new(packet), Capacity(packet - LABEL));
        let missing_receives = if carries_messages { POSTED / packet } else { 0 };
        let mut word = Box::new(0);
        let range = Range::host(&raw mut *word as usize, size_of::<u64>(), FI_REMOTE_READ);
        // SAFETY: a tuple drops its fields in order, so the word goes last.
        let beacon = (unsafe { port.register(range) }?, word);
        let mut adapter = Self { port, pool, capacity, missing_receives, inject, beacon };
        adapter.post_receives()?;
        Ok(adapter)
    }

    pub(super) fn beacon(&self) -> RemoteByte {
        RemoteByte { address: self.beacon.0.base, key: self.beacon.0.key }
    }

    #[inline]
    pub(super) fn post_receives(&mut self) -> Result<()> {
        while self.missing_receives > 0 {
            let index = self.pool.take(&mut self.port)?;
            // SAFETY: the slot is that long, and is noted as lent. The port is dropped first.
            let answer =
                unsafe { self.port.receive(self.pool.slot(index), LABEL + self.capacity.0) };
            if let Err(code) = answer {
                self.pool.put_back(index);
                return if code == Code::AGAIN {
                    Ok(())
                } else {
                    Err(code.cannot("post a receive"))
                };
            }
            self.pool.lend(index, BufferUse::Receive);
            self.missing_receives -= 1;
        }
        Ok(())
    }

    /// Whether a packet with this many bytes takes a buffer, and so ends with a
    /// [`BufferUse::Send`].
    #[inline]
    pub(super) fn buffers(&self, len: usize) -> bool {
        LABEL + len > self.inject
    }

    /// Sends the `len` bytes of a message from `skip` on, for the channel `key`. It gives the
    /// provider's answer, unless there is no memory for a buffer.
    ///
    /// # Safety
    /// The payload is readable, and `len` is within the capacity.
    #[inline]
    pub(super) unsafe fn send(
        &mut self,
        (peer, key): (Address, u64),
        label: Label,
        (message, skip, len): (&Message<'_>, usize, usize),
    ) -> Result<Result<(), Code>> {
        // SAFETY: both callers have room, and our caller vouches for the payload.
        let write = |to: *mut u8| unsafe {
            to.cast::<Label>().write_unaligned(label);
            message.copy(skip, len, to.add(LABEL));
        };
        if !self.buffers(len) {
            let mut bytes = [0; MAX_INJECT];
            write(bytes.as_mut_ptr());
            return Ok(self.port.inject(peer, &bytes[..LABEL + len]));
        }
        let index = self.pool.take(&mut self.port)?;
        let slot = self.pool.slot(index);
        write(slot.data);
        // SAFETY: the slot is noted as lent. The port is dropped first.
        let answer = unsafe { self.port.send(peer, slot, LABEL + len) };
        match answer {
            Ok(()) => self.pool.lend(index, BufferUse::Send(key)),
            Err(_) => self.pool.put_back(index),
        }
        Ok(answer)
    }

    /// The start of a buffer that the provider does not have.
    #[inline]
    pub(super) fn bytes(&self, index: usize, len: usize) -> &[u8] {
        let len = len.min(LABEL + self.capacity.0);
        // SAFETY: buffers are mapped and this long, and only the provider writes behind our back.
        unsafe { std::slice::from_raw_parts(self.pool.slot(index).data, len) }
    }
}

/// The buffers of unread packets.
pub(super) struct Buffers {
    /// By adapter.
    pub adapters: Vec<AdapterPort>,
    pub spares: Vec<Vec<u8>>,
}

impl Buffers {
    const MAX_SPARES: usize = 64;

    #[inline]
    pub(super) fn bytes<'a>(&'a self, packet: &'a Packet) -> &'a [u8] {
        match packet.body {
            Body::Copied(ref copy) => copy,
            Body::InBuffer { adapter, index } => {
                &self.adapters[adapter].bytes(index, LABEL + packet.len)[LABEL..]
            }
        }
    }

    #[inline]
    pub(super) fn recycle(&mut self, packet: Packet) {
        match packet.body {
            Body::InBuffer { adapter, index } => self.adapters[adapter].pool.put_back(index),
            Body::Copied(mut copy) if self.spares.len() < Self::MAX_SPARES => {
                copy.clear();
                self.spares.push(copy);
            }
            Body::Copied(_) => {}
        }
    }
}
