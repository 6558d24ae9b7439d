//! The headers of the messages on a channel. Each starts with its kind; fields are little-endian.
//!
//! A packet names a transport by its index at the sender.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::frames::Grant;
use crate::{
    Error, ErrorKind, MAX_HEADER, Piece, Protocol, Result,
    base::{FRAGMENT, LONG_FRAGMENT, RegionId, Space, WINDOWS},
    uct::{Atomic, AtomicOp, SHARED_WORDS, Width},
};

#[cfg(target_endian = "big")]
compile_error!("the wire format is little-endian");

/// The most pieces that a request's own header describes. Packets of pairs may bring more before it.
pub(crate) const MAX_PIECES: usize = 500;
/// The most pieces of a put or a get, if its payload is scattered on either side, and if it is not.
pub(crate) const MAX_SCATTERED: usize = 1024;
pub(crate) const MAX_PACKED: usize = 2048;
/// The most blocks of one, and the most that a packet of indices names.
pub(crate) const MAX_BLOCKS: usize = 16 << 10;
pub(crate) const INDICES_PER_PACKET: usize = 4000;
/// The longest data that a `PREPAID_RTS` announces.
pub(crate) const MAX_PREPAID: usize = 1 << 30;
/// In place of an id: nobody waits for an answer.
pub(crate) const NO_ID: u32 = u32::MAX;

pub(crate) mod kind {
    pub(crate) const EAGER: u8 = 1;
    pub(crate) const RTS: u8 = 2;
    pub(crate) const FINISHED: u8 = 3;
    pub(crate) const CREDIT: u8 = 4;
    pub(crate) const PUT: u8 = 5;
    pub(crate) const GET: u8 = 6;
    pub(crate) const COPY: u8 = 7;
    pub(crate) const ATOMIC: u8 = 8;
    pub(crate) const REPLY: u8 = 9;
    pub(crate) const EXPORT: u8 = 10;
    pub(crate) const BYE: u8 = 11;
    /// Pairs of pieces, which go in front of those of the next `COPY`.
    pub(crate) const PAIRS: u8 = 12;
    /// Asks the receiver to send a `Confirmed` frame on the control socket.
    pub(crate) const CONFIRM: u8 = 13;
    /// The window whose number follows is no longer congested.
    pub(crate) const RESUME: u8 = 14;
    /// A stride of 64 bits, and indices of 32. The next `PUT` or `GET` moves those blocks of memory
    /// that its receiver stages, and its only piece is block 0.
    pub(crate) const INDICES: u8 = 15;
    /// An `RTS` whose data has been paid for, so that the receiver may buffer it.
    pub(crate) const PREPAID_RTS: u8 = 24;
}

/// Opens `EAGER` and `RTS`. The user's header follows, and then inline data or an [`Rts`].
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Label {
    pub kind: u8,
    /// 0 for a tagged message, 1 for an active one, whose tag is its id, and 2 for a notification.
    pub space: u8,
    pub header_len: u16,
    /// What `FINISHED` must name, or [`NO_ID`].
    pub send: u32,
    pub tag: u64,
}

/// Where a rendezvous message's data waits, in a buffer that the sender has exported.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Rts {
    pub export: RegionId,
    pub piece: Piece,
}

/// Opens `FINISHED`, `REPLY` and `CREDIT`. An error follows if there was one.
#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Answer {
    pub kind: u8,
    /// For a rendezvous that moved data: 1 more than its protocol's number.
    pub protocol: u8,
    /// For `CREDIT`: the number of the window.
    pub transport: u16,
    /// The send or the request that it answers.
    pub id: u32,
    /// An atomic's old word, or the bytes of credit.
    pub value: u64,
}

/// Opens `PUT`, `GET`, `COPY` and `ATOMIC`.
///
/// Pieces of the region follow; for `COPY`, its [`CopyTerms`] and then pairs of a piece of the
/// region and one of the export; for `ATOMIC`, its [`Operands`]. A `COPY` of one empty pair is a trial, which
/// gives `operation` and `variant` its own meanings.
#[derive(Debug, Clone, Copy, Default, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct RequestHeader {
    pub kind: u8,
    /// `COPY`: 1 if the region is written. `ATOMIC`: the operation's number.
    pub operation: u8,
    /// `COPY`: 1 for the mapped way, 2 for the staged one. `ATOMIC`: the word's size.
    pub variant: u8,
    pub transport: u8,
    pub id: u32,
    pub region: RegionId,
    /// If the region is an export, the send whose data may be read.
    pub send_id: u64,
}

/// The buffer that the peer copies to or from, and what it must claim first.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct CopyTerms {
    pub export: RegionId,
    pub claim: Claim,
}

#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Operands {
    pub offset: usize,
    pub operand: u64,
    pub expected: u64,
}

/// In the order of their numbers.
pub(crate) const ATOMIC_OPS: [AtomicOp; 6] = [
    AtomicOp::Add,
    AtomicOp::And,
    AtomicOp::Or,
    AtomicOp::Xor,
    AtomicOp::Swap,
    AtomicOp::CompareSwap,
];

/// A header whose shape has been checked. Its ranges have not.
#[derive(Debug)]
pub(crate) enum Packet<'a> {
    Eager { label: Label, header: &'a [u8], inline: &'a [u8] },
    Rts { label: Label, header: &'a [u8], rts: Rts },
    Finished { send: u32, path: Option<(u16, Protocol)>, error: Option<Error> },
    Credit { window: usize, bytes: usize },
    Put(RequestHeader, Pieces<'a>),
    Get(RequestHeader, Pieces<'a>),
    Copy(RequestHeader, CopyTerms, Pieces<'a>),
    Pairs(Pieces<'a>),
    Indices(Indices<'a>),
    Atomic(RequestHeader, Atomic),
    Reply { id: u32, result: Result<u64> },
    Export(Box<Grant>),
    Bye,
    Confirm,
    Resume { window: usize },
}

/// Pieces as they lie in a header, at any alignment.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Pieces<'a>(&'a [[u8; size_of::<Piece>()]]);

impl<'a> Pieces<'a> {
    fn parse(bytes: &'a [u8], group: usize) -> Option<Self> {
        let (pieces, rest) = bytes.as_chunks();
        let fits = (1..=MAX_PIECES * group).contains(&pieces.len());
        (rest.is_empty() && fits && pieces.len().is_multiple_of(group)).then_some(Self(pieces))
    }

    pub(crate) fn iter(self) -> impl ExactSizeIterator<Item = Piece> + Clone + 'a {
        self.0.iter().map(|&bytes| zerocopy::transmute!(bytes))
    }
}

/// The indices of blocks as they lie in a header, at any alignment.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Indices<'a> {
    pub stride: usize,
    pub list: &'a [[u8; size_of::<u32>()]],
}

impl<'a> Indices<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (stride, rest) = usize::read_from_prefix(bytes).ok()?;
        let (list, rest) = rest.as_chunks();
        let fits = rest.is_empty() && (1..=INDICES_PER_PACKET).contains(&list.len());
        fits.then_some(Self { stride, list })
    }
}

pub(crate) fn violation(what: &str) -> Error {
    Error::new(ErrorKind::Protocol, format!("it sent {what}"))
}

impl<'a> Packet<'a> {
    pub(crate) fn parse(bytes: &'a [u8], payload_len: usize) -> Result<Self> {
        let packet = Self::parse_header(bytes).filter(|packet| match packet {
            _ if payload_len == 0 => true,
            Self::Eager { inline, .. } => inline.is_empty() && payload_len <= FRAGMENT,
            Self::Put(..) | Self::Reply { .. } => payload_len <= LONG_FRAGMENT,
            _ => false,
        });
        packet.ok_or_else(|| violation("a malformed message"))
    }

    fn parse_header(bytes: &'a [u8]) -> Option<Self> {
        match *bytes.first()? {
            kind::EAGER => {
                let (label, header, inline) = Label::split(bytes)?;
                Some(Self::Eager { label, header, inline })
            }
            kind::RTS | kind::PREPAID_RTS => {
                let (label, header, rest) = Label::split(bytes)?;
                let rts = Rts::read_from_bytes(rest).ok().filter(|_| label.send != NO_ID)?;
                let fits = label.kind == kind::RTS || rts.piece.len <= MAX_PREPAID;
                fits.then_some(Self::Rts { label, header, rts })
            }
            kind::FINISHED | kind::REPLY | kind::CREDIT => Self::parse_answer(bytes),
            kind::PUT | kind::GET | kind::COPY | kind::ATOMIC => Self::parse_request(bytes),
            kind::EXPORT => postcard::from_bytes(&bytes[1..]).ok().map(Self::Export),
            kind::BYE => Some(Self::Bye),
            kind::CONFIRM => Some(Self::Confirm),
            kind::RESUME => {
                let window = usize::from(*bytes.get(1)?);
                (window < WINDOWS).then_some(Self::Resume { window })
            }
            kind::PAIRS => Pieces::parse(&bytes[1..], 2).map(Self::Pairs),
            kind::INDICES => Indices::parse(&bytes[1..]).map(Self::Indices),
            _ => None,
        }
    }

    fn parse_answer(bytes: &[u8]) -> Option<Self> {
        let (answer, rest) = Answer::read_from_prefix(bytes).ok()?;
        let error = (!rest.is_empty()).then(|| postcard::from_bytes(rest)).transpose().ok()?;
        Some(match answer.kind {
            kind::CREDIT => {
                let window = Some(answer.transport.into()).filter(|&window| window < WINDOWS)?;
                Self::Credit { window, bytes: answer.value as usize }
            }
            kind::REPLY => {
                Self::Reply { id: answer.id, result: error.map_or(Ok(answer.value), Err) }
            }
            _ => {
                let protocol = Protocol::ALL.get(usize::from(answer.protocol).wrapping_sub(1));
                let path = protocol.map(|&protocol| (answer.transport, protocol));
                Self::Finished { send: answer.id, path, error }
            }
        })
    }

    fn parse_request(bytes: &'a [u8]) -> Option<Self> {
        let (request, rest) = RequestHeader::read_from_prefix(bytes).ok()?;
        Some(match request.kind {
            kind::PUT => Self::Put(request, Pieces::parse(rest, 1)?),
            kind::GET => Self::Get(request, Pieces::parse(rest, 1)?),
            kind::COPY => {
                let (terms, rest) = CopyTerms::read_from_prefix(rest).ok()?;
                Self::Copy(request, terms, Pieces::parse(rest, 2)?)
            }
            _ => {
                let Operands { offset, operand, expected } =
                    Operands::read_from_bytes(rest).ok()?;
                let op = *ATOMIC_OPS.get(usize::from(request.operation))?;
                let mut widths = [Width::U32, Width::U64].into_iter();
                let width = widths.find(|width| width.bytes() == usize::from(request.variant))?;
                Self::Atomic(request, Atomic { op, width, offset, operand, expected })
            }
        })
    }
}

impl Label {
    #[inline(always)]
    pub(crate) fn space(&self) -> Space {
        match self.space {
            0 => Space::Tagged,
            1 => Space::Active(self.tag as u16),
            _ => Space::Notifications,
        }
    }

    /// The label, the user's header, and what follows that.
    #[inline(always)]
    pub(crate) fn split(bytes: &[u8]) -> Option<(Self, &[u8], &[u8])> {
        let (label, rest) = Self::read_from_prefix(bytes).ok()?;
        let (header, rest) = rest.split_at_checked(label.header_len.into())?;
        let is_known = matches!((label.space, label.tag), (0, _) | (1, 0..=0xffff) | (2, 0));
        (is_known && header.len() <= MAX_HEADER).then_some((label, header, rest))
    }

    /// The label and the inline data of an eager tagged message with no header, which asks for no answer.
    #[inline(always)]
    pub(crate) fn of_plain_eager(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (label, rest) = Self::read_from_prefix(bytes).ok()?;
        let Self { kind, space, header_len, send, .. } = label;
        ((kind, space, header_len, send) == (kind::EAGER, 0, 0, NO_ID)).then_some((label, rest))
    }
}

impl Answer {
    /// Writes it into an empty header, with the error behind it.
    pub(crate) fn compose(&self, error: Option<&Error>, header: &mut Vec<u8>) {
        header.extend_from_slice(self.as_bytes());
        let Some(error) = error else { return };
        let encode = |error: &Error| postcard::to_stdvec(error).expect("errors always serialize");
        let mut bytes = encode(error);
        if bytes.len() > MAX_HEADER {
            let start: String = error.to_string().chars().take(MAX_HEADER / 8).collect();
            bytes = encode(&Error::new(error.kind(), start));
        }
        header.extend(bytes);
    }
}

/// Names a copy that is handed to the peer, both in the request and in a shared word. The peer
/// claims the word before it copies, and until then the sender can take the copy back. From the
/// top, the bits are a serial number, the word's index, and a 0 that claiming sets.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(transparent)]
pub(crate) struct Claim(pub u64);

impl Claim {
    /// The claim of a copy that only the peer can make, and that is never taken back.
    pub(crate) const NONE: Self = Self(0);

    pub(crate) fn new(serial: u64, index: usize) -> Self {
        Self((serial * SHARED_WORDS as u64 + index as u64) << 1)
    }

    pub(crate) fn index(self) -> usize {
        (self.0 >> 1) as usize % SHARED_WORDS
    }

    /// Returns whether the copy may go ahead. Claiming twice succeeds, since a copy is retried if
    /// its transport was full.
    pub(crate) fn claim(self, word: &AtomicU64) -> bool {
        let found = word.compare_exchange(self.0, self.0 | CLAIMED, SeqCst, SeqCst);
        found.is_ok() || found == Err(self.0 | CLAIMED)
    }

    pub(crate) fn take_back(self, word: &AtomicU64) -> bool {
        word.compare_exchange(self.0, Self::NONE.0, SeqCst, SeqCst).is_ok()
    }
}

const CLAIMED: u64 = 1;

#[cfg(test)]
mod wire_format;
