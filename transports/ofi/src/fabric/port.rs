//! A reliable-datagram endpoint, with its own addresses and completions.

use std::{
    collections::HashMap,
    mem::zeroed,
    ptr::{from_ref, null_mut},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use ferrolane_uct::{Atomic, AtomicOp, Direction, Result, Width};
use libc::iovec;

use super::{
    Code, Domain, Mr, Range, Slot,
    domain::MrObject,
    event_queue::EventQueue,
    library::{Object, call, if_offered},
    queue::Queue,
    sys::*,
};

/// No provider's names are longer.
const MAX_NAME: usize = 256;

/// A peer's port, as one of ours numbers it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Address(u64);

/// A place in a peer's memory.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Word {
    pub peer: Address,
    pub address: u64,
    pub key: u64,
}

/// The ranges of one put or get, in pairs.
pub(crate) struct Segments {
    pub count: usize,
    pub local: [iovec; Self::MAX],
    pub remote: [fi_rma_iov; Self::MAX],
}

impl Segments {
    pub(crate) const MAX: usize = 8;

    #[inline]
    pub(crate) fn new() -> Self {
        // SAFETY: it is integers and pointers.
        unsafe { zeroed() }
    }
}

/// Closing it discards its operations, after which it touches none of their memory.
pub(crate) struct Port {
    pub(super) endpoint: Object<fid_ep>,
    pub queue: Queue,
    event_queue: Option<EventQueue>,
    table: Object<fid_av>,
    /// A peer stays here, since it may not be removed while anything is in flight to it.
    peers: HashMap<Vec<u8>, Address>,
    bound: Vec<Weak<MrObject>>,
    /// No other port of this process ever has it.
    pub id: u64,
    pub domain: Arc<Domain>,
}

impl Port {
    pub(crate) fn open(domain: &Arc<Domain>) -> Result<Self> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        // SAFETY: each call opens an object of a live domain, from attributes that are integers and
        // null pointers. The option takes a `bool`, and `FI_ENABLE` nothing.
        unsafe {
            let (raw, calls) = (domain.domain.raw(), &*(*domain.domain.raw()).ops);
            let mut attributes =
                fi_av_attr { r#type: (*(*domain.info.raw()).domain_attr).av_type, ..zeroed() };
            let table = Object::open("open an address table", |out| {
                (calls.av_open)(raw, &mut attributes, out, null_mut())
            })?;
            let queue = Queue::open(domain)?;
            // If a later step fails, these are closed after the endpoint that is bound to them.
            let mut event_queue = if_offered(EventQueue::open(domain))?;
            let endpoint = Object::open("open an endpoint", |out| {
                (calls.endpoint)(raw, domain.info.raw(), out, null_mut())
            })?;
            endpoint.bind("bind an address table", &table, 0)?;
            endpoint.bind("bind a completion queue", &queue.object, FI_SEND | FI_RECV)?;
            // A provider that takes none has no such errors.
            event_queue.take_if(|it| endpoint.bind("bind an event queue", &it.0, 0).is_err());
            if domain.info.has(FI_HMEM) {
                // Its copies could block behind a waiting stream, under the worker's lock. A
                // provider that does not know the option, or cannot do without them, says no.
                let (set, no) = ((*(*endpoint.raw()).ops).setopt, from_ref(&false).cast());
                set(endpoint.fid(), FI_OPT_ENDPOINT, CUDA_API_PERMITTED, no, size_of::<bool>());
            }
            endpoint.control("enable an endpoint", FI_ENABLE, null_mut())?;
            let (peers, bound, id) = (HashMap::new(), Vec::new(), OPENED.fetch_add(1, Relaxed));
            Ok(Self {
                endpoint,
                queue,
                event_queue,
                table,
                peers,
                bound,
                id,
                domain: domain.clone(),
            })
        }
    }

    #[inline]
    fn calls(&self) -> &fid_ep {
        // SAFETY: it is open, and its tables are set when it is enabled.
        unsafe { &*self.endpoint.raw() }
    }

    /// Logs an error that belongs to no operation, if there is one.
    pub(crate) fn sweep(&self) {
        self.event_queue.iter().for_each(EventQueue::log_next);
    }

    /// What peers resolve.
    pub(crate) fn name(&self) -> Result<Vec<u8>> {
        let (mut name, mut len) = (vec![0; MAX_NAME], MAX_NAME);
        // SAFETY: the buffer has the length given.
        let status = unsafe {
            ((*self.calls().cm).getname)(self.endpoint.fid(), name.as_mut_ptr(), &mut len)
        };
        call("name an endpoint", status)?;
        name.truncate(len);
        Ok(name)
    }

    pub(crate) fn resolve(&mut self, name: &[u8]) -> Result<Address> {
        if let Some(&known) = self.peers.get(name) {
            return Ok(known);
        }
        // The provider reads as many bytes as its own names have.
        let mut padded = name.to_vec();
        padded.resize(name.len().max(MAX_NAME) + 1, 0);
        let (table, mut number) = (self.table.raw(), 0);
        // SAFETY: one name is read, and one number written.
        let added = unsafe {
            ((*(*table).ops).insert)(table, padded.as_ptr(), 1, &mut number, 0, null_mut())
        };
        call("use the peer's address", if added == 0 { -libc::EINVAL } else { added })?;
        self.peers.insert(name.to_vec(), Address(number));
        Ok(Address(number))
    }

    /// Registers memory for use through this port.
    ///
    /// # Safety
    /// The memory outlives the registration.
    pub(crate) unsafe fn register(&mut self, range: Range<'_>) -> Result<Mr> {
        let binds = self.domain.limits.needs(FI_MR_ENDPOINT);
        // SAFETY: the caller vouches for the memory.
        let mr = unsafe { self.domain.register_for(range, binds.then_some(self)) }?;
        if binds {
            if self.bound.len() == self.bound.capacity() {
                self.bound.retain(|object| object.strong_count() > 0);
            }
            self.bound.push(Arc::downgrade(&mr.object));
        }
        Ok(mr)
    }

    /// Sends a message of at most the inject size. No completion follows.
    #[inline]
    pub(crate) fn inject(&self, peer: Address, message: &[u8]) -> Result<(), Code> {
        let (inject, raw) = (self.calls().msg, self.endpoint.raw());
        // SAFETY: the message is copied during the call.
        Code::check(unsafe { ((*inject).inject)(raw, message.as_ptr(), message.len(), peer.0) })
            .map(drop)
    }

    /// # Safety
    /// The slot has `len` bytes, and is left alone until it completes or the port is closed.
    #[inline]
    pub(crate) unsafe fn send(
        &self,
        peer: Address,
        mut slot: Slot,
        len: usize,
    ) -> Result<(), Code> {
        let message = fi_msg {
            msg_iov: &iovec { iov_base: slot.data.cast(), iov_len: len },
            desc: &mut slot.descriptor,
            iov_count: 1,
            addr: peer.0,
            context: slot.context,
            data: 0,
        };
        // SAFETY: the caller vouches for the slot.
        let status =
            unsafe { ((*self.calls().msg).sendmsg)(self.endpoint.raw(), &message, FI_COMPLETION) };
        Code::check(status).map(drop)
    }

    /// # Safety
    /// As for [`Self::send`].
    #[inline]
    pub(crate) unsafe fn receive(&self, slot: Slot, len: usize) -> Result<(), Code> {
        let (Slot { data, descriptor, context }, raw) = (slot, self.endpoint.raw());
        // SAFETY: the caller vouches for the slot.
        let status = unsafe {
            ((*self.calls().msg).recv)(raw, data, len, descriptor, FI_ADDR_UNSPEC, context)
        };
        Code::check(status).map(drop)
    }

    /// Starts a put or a get. Not every provider waits for a put's delivery, as this asks it to.
    ///
    /// # Safety
    /// The segments are within the limits, and their local memory has this descriptor. It and the
    /// slot stay until the completion, or until the port is closed.
    #[inline]
    pub(crate) unsafe fn transfer(
        &self,
        direction: Direction,
        peer: Address,
        (segments, descriptor): (&Segments, usize),
        slot: Slot,
    ) -> Result<(), Code> {
        let mut descriptors = [descriptor as Ptr; Segments::MAX];
        let message = fi_msg_rma {
            msg_iov: segments.local.as_ptr(),
            desc: descriptors.as_mut_ptr(),
            iov_count: segments.count,
            addr: peer.0,
            rma_iov: segments.remote.as_ptr(),
            rma_iov_count: segments.count,
            context: slot.context,
            data: 0,
        };
        // SAFETY: the caller vouches for the memory.
        let status = unsafe {
            let (calls, raw) = (&*self.calls().rma, self.endpoint.raw());
            match direction {
                Direction::Put => {
                    (calls.writemsg)(raw, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)
                }
                Direction::Get => (calls.readmsg)(raw, &message, FI_COMPLETION),
            }
        };
        Code::check(status).map(drop)
    }

    /// Gets one byte into the slot, only to learn that the peer has answered.
    ///
    /// # Safety
    /// As for [`Self::send`].
    pub(crate) unsafe fn read_byte(&self, word: Word, slot: Slot) -> Result<(), Code> {
        let mut segments = Segments { count: 1, ..Segments::new() };
        segments.local[0] = iovec { iov_base: slot.data.cast(), iov_len: 1 };
        segments.remote[0] = fi_rma_iov { addr: word.address, len: 1, key: word.key };
        // SAFETY: the caller vouches for the slot.
        unsafe {
            self.transfer(Direction::Get, word.peer, (&segments, slot.descriptor as usize), slot)
        }
    }

    /// The bytes that an atomic needs in its slot. Its result is the first word.
    pub(crate) const OPERANDS: usize = 24;

    /// # Safety
    /// As for [`Self::send`], with [`Self::OPERANDS`] bytes.
    pub(crate) unsafe fn atomic(
        &self,
        atomic: &Atomic,
        word: Word,
        slot: Slot,
    ) -> Result<(), Code> {
        const { assert!(cfg!(target_endian = "little"), "a narrow word is read from a wide one") };
        let op = match atomic.op {
            AtomicOp::Add => FI_SUM,
            AtomicOp::And => FI_BAND,
            AtomicOp::Or => FI_BOR,
            AtomicOp::Xor => FI_BXOR,
            AtomicOp::Swap => FI_ATOMIC_WRITE,
            AtomicOp::CompareSwap => FI_CSWAP,
        };
        let width = if atomic.width == Width::U32 { FI_UINT32 } else { FI_UINT64 };
        let (Slot { data: result, descriptor: desc, context }, raw) = (slot, self.endpoint.raw());
        let Word { peer: Address(peer), address, key } = word;
        // SAFETY: the caller vouches for the slot, which is aligned.
        let status = unsafe {
            result.cast::<[u64; 3]>().write([0, atomic.operand, atomic.expected]);
            let (calls, operand, expected) = (&*self.calls().atomic, result.add(8), result.add(16));
            match op {
                FI_CSWAP => (calls.compwrite)(
                    raw, operand, 1, desc, expected, desc, result, desc, peer, address, key, width,
                    op, context,
                ),
                _ => (calls.readwrite)(
                    raw, operand, 1, desc, result, desc, peer, address, key, width, op, context,
                ),
            }
        };
        Code::check(status).map(drop)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        // A provider that binds registrations does not close an endpoint that still has one.
        self.bound.iter().filter_map(Weak::upgrade).for_each(|object| *object.lock() = None);
    }
}
