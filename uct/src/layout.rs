//! Which bytes of two ranges a transfer pairs up.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// `len` bytes from `offset` on.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct Piece {
    /// The distance from the start of the buffer or region.
    pub offset: usize,
    /// The length in bytes.
    pub len: usize,
}

impl Piece {
    /// `len` bytes from `offset` on.
    #[inline]
    pub const fn new(offset: usize, len: usize) -> Self {
        Self { offset, len }
    }
}

/// `len` bytes at one offset of the local range and another of the remote one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Span {
    /// The offset in the local range.
    pub local: usize,
    /// The offset in the remote range.
    pub remote: usize,
    /// The length in bytes. It may be zero.
    pub len: usize,
}

/// Blocks named by index: the `n`th starts at `base + indices[n] * stride`.
#[derive(Debug, Clone, Copy)]
#[repr(C)]
pub struct Indexed<'a> {
    /// The offset of block 0.
    pub base: usize,
    /// The distance from one block's start to the next one's.
    pub stride: usize,
    /// The blocks to move.
    pub indices: &'a [u32],
}

impl Indexed<'_> {
    /// The offset of the `n`th block named.
    #[inline]
    pub fn offset(&self, n: usize) -> usize {
        self.base + self.indices[n] as usize * self.stride
    }
}

/// The shape of a transfer. The two lists of a pair are equally long, and so are paired pieces.
#[derive(Debug, Clone, Copy)]
#[repr(C, u8)]
pub enum Layout<'a> {
    /// One contiguous range.
    Range(Span),
    /// Pieces of any sizes.
    Pieces {
        /// Their places in the local range.
        local: &'a [Piece],
        /// Their places in the remote range.
        remote: &'a [Piece],
    },
    /// Blocks of one size.
    Blocks {
        /// The bytes in each block.
        size: usize,
        /// Their places in the local range.
        local: Indexed<'a>,
        /// Their places in the remote range.
        remote: Indexed<'a>,
    },
}

impl<'a> Layout<'a> {
    /// The number of spans.
    #[inline]
    pub fn count(&self) -> usize {
        match self {
            Self::Range(_) => 1,
            Self::Pieces { local, .. } => local.len(),
            Self::Blocks { local, .. } => local.indices.len(),
        }
    }

    /// The bytes of all its spans.
    #[inline]
    pub fn bytes(&self) -> usize {
        match self {
            Self::Range(span) => span.len,
            Self::Pieces { local, .. } => local.iter().map(|piece| piece.len).sum(),
            Self::Blocks { size, .. } => size.saturating_mul(self.count()),
        }
    }

    /// Some of a list's spans.
    #[doc(hidden)]
    #[must_use]
    pub fn part(self, spans: Range<usize>) -> Self {
        let part = |side: Indexed<'a>| Indexed { indices: &side.indices[spans.clone()], ..side };
        match self {
            Self::Range(_) => self,
            Self::Pieces { local, remote } => {
                Self::Pieces { local: &local[spans.clone()], remote: &remote[spans] }
            }
            Self::Blocks { size, local, remote } => {
                Self::Blocks { size, local: part(local), remote: part(remote) }
            }
        }
    }

    /// The `n`th span; `n` is below [`Self::count`].
    #[inline]
    pub fn span(&self, n: usize) -> Span {
        match *self {
            Self::Range(span) => span,
            Self::Pieces { local, remote } => {
                Span { local: local[n].offset, remote: remote[n].offset, len: local[n].len }
            }
            Self::Blocks { size, local, remote } => {
                Span { local: local.offset(n), remote: remote.offset(n), len: size }
            }
        }
    }

    /// Every span, in order.
    #[inline]
    pub fn spans(self) -> impl ExactSizeIterator<Item = Span> + Clone + 'a {
        (0..self.count()).map(move |n| self.span(n))
    }

    /// The same shape as the peer sees it.
    #[inline]
    #[must_use]
    pub fn flipped(self) -> Self {
        match self {
            Self::Range(Span { local, remote, len }) => {
                Self::Range(Span { local: remote, remote: local, len })
            }
            Self::Pieces { local, remote } => Self::Pieces { local: remote, remote: local },
            Self::Blocks { size, local, remote } => {
                Self::Blocks { size, local: remote, remote: local }
            }
        }
    }
}
