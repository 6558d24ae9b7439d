//! The least that a transport can be: `memmove` within one process.

use std::{ptr, sync::Arc};

use ferrolane_uct::{
    Access, Attachment, Backing, Caps, Device, Direction, Endpoint, Environment, Error, ErrorKind,
    Identity, Iface, Keys, Md, Memory, MemoryTypes, Peer, Posted, Query, Reason, Refusal, Result,
    Rma, Ticket, Transfer, Transport,
};

pub(super) struct Plain;

// SAFETY: it imports only the addresses that its own process exported, and copies just the spans
// that it is given.
unsafe impl Transport for Plain {
    fn name(&self) -> &str {
        "plain"
    }

    fn open(&self, environment: &Environment) -> Result<Arc<dyn Md>, Refusal> {
        let mut caps = Caps::default();
        (caps.access, caps.export) = (MemoryTypes::HOST, MemoryTypes::HOST);
        Ok(Arc::new(PlainMd { caps, identity: environment.identity }))
    }
}

struct PlainMd {
    caps: Caps,
    identity: Identity,
}

impl Md for PlainMd {
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn open_iface(&self) -> Result<Box<dyn Iface>, Refusal> {
        Ok(Box::new(PlainIface(self.identity)))
    }

    fn keys(&self) -> Option<&dyn Keys> {
        Some(self)
    }
}

impl Keys for PlainMd {
    fn export(&self, memory: &Memory, _: Access) -> Result<Ticket, Refusal> {
        if !memory.memory_type.is_host() {
            return Err(Refusal::new(Reason::NotExportable, "a mock lends only host memory"));
        }
        let bytes = [memory.address, memory.len].map(usize::to_ne_bytes).concat();
        Ok(Ticket { bytes, fds: Vec::new() })
    }

    fn import(
        &self,
        owner: &Peer,
        ticket: &Ticket,
        _: Option<Device>,
    ) -> Result<Attachment, Refusal> {
        owner.require_process(&self.identity)?;
        let (&[address, len], []) = ticket.bytes.as_chunks() else {
            return Err(Refusal::new(Reason::Failed, "the ticket is damaged"));
        };
        let [address, len] = [address, len].map(usize::from_ne_bytes);
        Ok(Attachment::new(Memory::host(address, len, Backing::Foreign), ()))
    }
}

struct PlainIface(Identity);

impl Iface for PlainIface {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reach(&self, query: &Query<'_>) -> Result<(), Refusal> {
        query.require_access(MemoryTypes::HOST)?;
        query.peer.require_process(&self.0)
    }

    fn connect(&mut self, _: &Peer) -> Result<Box<dyn Endpoint>, Refusal> {
        Ok(Box::new(Plain))
    }
}

impl Endpoint for Plain {
    fn rma(&mut self) -> Option<&mut dyn Rma> {
        Some(self)
    }
}

impl Rma for Plain {
    unsafe fn post(&mut self, transfer: &Transfer<'_>) -> Result<Posted> {
        let Transfer { direction, local, remote, layout, .. } = *transfer;
        if !(local.memory_type.is_host() && remote.memory_type.is_host()) {
            return Err(Error::new(ErrorKind::Device, "a mock was given device memory to copy"));
        }
        for span in layout.spans() {
            let (here, there) = (local.address + span.local, remote.address + span.remote);
            let (from, to) =
                if direction == Direction::Put { (here, there) } else { (there, here) };
            // SAFETY: the caller vouches for both spans, which are host memory of this process.
            unsafe { ptr::copy(from as *const u8, to as *mut u8, span.len) };
        }
        Ok(Posted::Done(()))
    }
}
