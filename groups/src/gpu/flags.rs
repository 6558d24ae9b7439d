//! The words with which a receiver's stream and a sender's take turns, with no CPU in between.
//!
//! A receiver has a table of words for each sender, and each plan has one word in it. The receiver
//! writes `READY`, the sender waits for that, copies and writes `DONE`, and the receiver waits for
//! that. Nothing counts, so a graph can be replayed. The tables are shared host memory, so that the
//! CPU can end every wait when the peer has gone. The collectives have one table for all ranks, with
//! a row for each.

use std::{
    pin::Pin,
    slice,
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering},
    },
    task::{self, Wake, Waker},
};

use ferrolane::{Buffer, Endpoint, Error, ErrorKind, Request, Result};
use ferrolane_cuda::{Allocation, Condition, Context, Driver, HostRegistration, MemOps};
use parking_lot::Mutex;

use crate::{error::OnGpu, job::address};

/// In a row of a table.
pub(super) const WORDS: usize = 2048;
pub(super) const TABLE_LEN: usize = WORDS * size_of::<u64>();

#[derive(Clone, Copy)]
pub(super) enum FlagValue {
    Ready = 1,
    Done = 2,
    /// Between those two, a collective's first launcher lets another start, and hears of its end.
    Go = 4,
    Launched = 8,
}

/// The streams write only a word's lower half, so this stays set.
const GONE: u64 = 1 << 32;

/// By address. Ranks that are threads of one process have a table at the same one.
static PINS: Mutex<Vec<(usize, Weak<HostRegistration>)>> = Mutex::new(Vec::new());

pub(super) struct Words(Buffer);

impl Words {
    /// The low and the high 32 bits of each word.
    fn low_and_high(&self) -> &[[AtomicU32; 2]] {
        // SAFETY: `FlagTable::new` checks the memory and its alignment, and all access is atomic.
        unsafe { slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / size_of::<u64>()) }
    }

    /// Ends every wait on them, now and in the future.
    pub(super) fn release(&self) {
        self.low_and_high().iter().for_each(|[_, gone]| gone.store(1, Ordering::Release));
    }
}

struct Release<F>(Arc<Words>, F);

impl<F: Fn()> Wake for Release<F> {
    fn wake(self: Arc<Self>) {
        (self.1)();
        self.0.release();
    }
}

pub(super) struct FlagTable {
    /// Their wakers end the waits, on the thread that notices the end of a connection.
    endings: Vec<Request>,
    _pinned: Option<Arc<HostRegistration>>,
    words: Arc<Words>,
    gpu_address: usize,
}

impl FlagTable {
    pub(super) fn new(context: &Context, buffer: Buffer, rows: usize) -> Result<Self> {
        let (start, len) = (address(&buffer), rows * TABLE_LEN);
        if !buffer.memory_type().is_host() || buffer.len() != len || !start.is_multiple_of(8) {
            return Err(Error::new(
                ErrorKind::Protocol,
                "a peer's table of flags has the wrong size, alignment or memory type",
            ));
        }
        let mut pins = PINS.lock();
        pins.retain(|(_, pin)| pin.strong_count() > 0);
        let mut _pinned = pins.iter().find(|it| it.0 == start).and_then(|it| it.1.upgrade());
        if Driver::init().and_then(|driver| Allocation::at(driver, start)).on_gpu()?.is_none() {
            // SAFETY: each table's `words` keep the range mapped, and are dropped after the pin.
            let pin = unsafe { HostRegistration::new(context, start, len, false) }.on_gpu()?;
            pins.push((start, Arc::downgrade(_pinned.insert(pin.into()))));
        }
        let gpu_address = context.mapped_address(start).on_gpu()?;
        Ok(Self { endings: Vec::new(), _pinned, words: Arc::new(Words(buffer)), gpu_address })
    }

    /// When the connection to this peer ends, calls `first` and ends every wait.
    pub(super) fn release_when_closed(
        &mut self,
        peer: &Endpoint,
        first: impl Fn() + Send + Sync + 'static,
    ) {
        let waker = Waker::from(Arc::new(Release(self.words(), first)));
        let ending = Pin::new(self.endings.push_mut(peer.closed()));
        if ending.poll(&mut task::Context::from_waker(&waker)).is_ready() {
            waker.wake();
        }
    }

    pub(super) fn buffer(&self) -> &Buffer {
        &self.words.0
    }

    pub(super) fn words(&self) -> Arc<Words> {
        self.words.clone()
    }

    pub(super) fn is_released(&self) -> bool {
        self.words.low_and_high()[0][1].load(Ordering::Acquire) != 0
    }

    /// Whether the sender has gone while a receive was waiting for it.
    pub(super) fn is_unanswered(&self) -> bool {
        let mut released = self
            .words
            .low_and_high()
            .iter()
            .take_while(|[_, gone]| gone.load(Ordering::Acquire) != 0);
        released.any(|[value, _]| value.load(Ordering::Acquire) == FlagValue::Ready as u32)
    }

    pub(super) fn flag(&self, word: usize) -> Flag {
        Flag(self.gpu_address + word % self.words.low_and_high().len() * size_of::<u64>())
    }

    /// The GPU's address of the 32 bits that a release sets first.
    pub(super) fn released(&self) -> usize {
        self.gpu_address + size_of::<u32>()
    }
}

/// The GPU's address of a word.
#[derive(Clone, Copy)]
pub(super) struct Flag(usize);

impl Flag {
    pub(super) fn set(self, value: FlagValue, ops: &mut MemOps) {
        ops.write_u32(self.0, value as u32);
    }

    pub(super) fn wait_for(self, value: FlagValue, ops: &mut MemOps) {
        ops.wait_u64(self.0, Condition::And, value as u64 | GONE);
    }
}

/// A word in all of this rank's flag tables, which is taken until this is dropped.
pub(super) type Reservation = Arc<usize>;

#[derive(Default)]
pub(super) struct Reservations(Vec<Weak<usize>>);

impl Reservations {
    pub(super) fn take(&mut self) -> Result<Reservation> {
        let word = self.0.iter().position(|word| word.strong_count() == 0).unwrap_or(self.0.len());
        if word == WORDS {
            let message = format!("{WORDS} different operations are in flight or in graphs");
            return Err(Error::new(ErrorKind::OutOfResources, message));
        }
        let reservation = Arc::new(word);
        self.0.resize_with(self.0.len().max(word + 1), Weak::new);
        self.0[word] = Arc::downgrade(&reservation);
        Ok(reservation)
    }
}
