//! One-sided operations on a peer's memory.

use crate::{IndirectRma, Layout, LinkCount, Memory, Operation, Refusal, Result};

/// Names a pending operation in its [`Event::Completed`](crate::Event::Completed).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Token(pub u64);

/// What became of an operation in the call that posted it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum Posted<T = ()> {
    /// It is complete, and no event follows.
    Done(T),
    /// Exactly one completion follows, even if the endpoint or channel is dropped first. Until
    /// then the transport may touch the memory, and afterwards it never does.
    Pending,
    /// Nothing was done, for lack of room. Try again after some progress.
    Full,
}

/// Which way bytes flow.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Direction {
    /// From local to remote.
    Put,
    /// From remote to local.
    Get,
}

impl Direction {
    /// The same flow as the peer sees it.
    #[inline]
    #[must_use]
    pub fn flipped(self) -> Self {
        match self {
            Self::Put => Self::Get,
            Self::Get => Self::Put,
        }
    }
}

impl From<Direction> for Operation {
    #[inline]
    fn from(direction: Direction) -> Self {
        match direction {
            Direction::Put => Self::Put,
            Direction::Get => Self::Get,
        }
    }
}

/// A put or a get. The transport copies what it needs of this before the call returns.
///
/// Its sources and its destinations do not overlap, unless a span is moved onto itself.
#[derive(Debug, Clone, Copy)]
#[repr(C)] // Plugins read it in place.
pub struct Transfer<'a> {
    /// Which way the bytes flow.
    pub direction: Direction,
    /// The caller's memory: its registration, if [`Caps::register`](crate::Caps) asks for one.
    pub local: &'a Memory,
    /// This transport's import. Towards its own iface, any device memory of this process.
    pub remote: &'a Memory,
    /// The bytes to move: at least one in all.
    pub layout: Layout<'a>,
    /// Names it if it stays pending.
    pub token: Token,
}

/// The size of an atomic's word.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Width {
    /// 32 bits.
    U32 = 4,
    /// 64 bits.
    U64 = 8,
}

impl Width {
    /// The size in bytes, which is also the alignment.
    #[inline]
    pub fn bytes(self) -> usize {
        match self {
            Self::U32 => 4,
            Self::U64 => 8,
        }
    }
}

/// What an atomic does to its word.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum AtomicOp {
    /// Adds the operand, wrapping.
    Add,
    /// Keeps the operand's bits.
    And,
    /// Sets the operand's bits.
    Or,
    /// Flips the operand's bits.
    Xor,
    /// Stores the operand.
    Swap,
    /// Stores the operand if the word equals `expected`.
    CompareSwap,
}

/// An atomic operation on one aligned word. Its result is the word's old value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)] // Plugins read it in place.
pub struct Atomic {
    /// What it does.
    pub op: AtomicOp,
    /// The size of the word.
    pub width: Width,
    /// The word's offset in the remote range.
    pub offset: usize,
    /// The operand.
    pub operand: u64,
    /// What [`AtomicOp::CompareSwap`] compares with.
    pub expected: u64,
}

impl Atomic {
    /// Runs it on the CPU, which is the atomic domain of all host memory.
    ///
    /// # Safety
    /// The word at `base + offset` is aligned, writable host memory.
    #[inline]
    pub unsafe fn apply(&self, base: usize) -> u64 {
        use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
        macro_rules! apply {
            ($atomic:ty, $int:ty) => {{
                // SAFETY: the caller vouches for the word.
                let word = unsafe { <$atomic>::from_ptr((base + self.offset) as *mut $int) };
                let operand = self.operand as $int;
                match self.op {
                    AtomicOp::Add => word.fetch_add(operand, SeqCst),
                    AtomicOp::And => word.fetch_and(operand, SeqCst),
                    AtomicOp::Or => word.fetch_or(operand, SeqCst),
                    AtomicOp::Xor => word.fetch_xor(operand, SeqCst),
                    AtomicOp::Swap => word.swap(operand, SeqCst),
                    AtomicOp::CompareSwap => word
                        .compare_exchange(self.expected as $int, operand, SeqCst, SeqCst)
                        .unwrap_or_else(|old| old),
                }
            }};
        }
        match self.width {
            Width::U32 => apply!(AtomicU32, u32).into(),
            Width::U64 => apply!(AtomicU64, u64),
        }
    }
}

/// The one-sided half of a transport's connection to a peer.
pub trait Endpoint: Send {
    /// Put and get.
    fn rma(&mut self) -> Option<&mut dyn Rma> {
        None
    }

    /// Atomics.
    fn atomics(&mut self) -> Option<&mut dyn Atomics> {
        None
    }

    /// Blocks whose indices are on a device. Without it, the host reads them for [`Rma`].
    #[doc(hidden)]
    fn indirect(&mut self) -> Option<&mut dyn IndirectRma> {
        None
    }

    /// What each pair of network adapters has carried, of those that it has used.
    #[doc(hidden)]
    fn links(&self) -> Vec<LinkCount> {
        Vec::new()
    }
}

/// Put and get. Operations in flight together may land in any order.
pub trait Rma {
    /// Starts a transfer. It is complete when whoever hears of that finds the bytes in place.
    ///
    /// An error made from a [`Refusal`](crate::Refusal) sends the transfer to the next path. This
    /// call may refuse at any time. A completion may refuse only until an operation of that kind
    /// has succeeded on `remote`: from then on the layer above keeps no copy of what it posts.
    ///
    /// # Safety
    /// The capabilities have a link for it, every span lies inside both ranges, and both stay
    /// valid until it is complete. No other call on its iface or on that one's endpoints is running.
    unsafe fn post(&mut self, transfer: &Transfer<'_>) -> Result<Posted>;
}

/// Atomics in the memory's own domain: its CPU for host memory, its GPU for device memory.
pub trait Atomics {
    /// Says whether [`post`](Self::post) would refuse all words of `remote`, so that `explain` knows.
    fn check(&self, _remote: &Memory) -> Result<(), Refusal> {
        Ok(())
    }

    /// Starts an atomic on `remote`, which is what [`Transfer::remote`] is.
    ///
    /// # Safety
    /// The capabilities have a link for it, and the word is aligned, lies inside `remote`, is
    /// writable and stays valid until the atomic is complete. No other call on its iface or on that
    /// one's endpoints is running.
    unsafe fn post(
        &mut self,
        atomic: &Atomic,
        remote: &Memory,
        token: Token,
    ) -> Result<Posted<u64>>;
}
