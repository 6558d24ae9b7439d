//! The wire format of a lane: a header, and then that many bytes of the stream.

use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U32, U64},
};

/// The most bytes that may have been sent and not acknowledged.
pub(crate) const WINDOW: u64 = 32 << 20;

/// The sender's short segments now take this lane, and the receiver's should too.
pub(crate) const MOVED: u32 = 1;
/// The sender has lost a lane, so the receiver must send again what is not acknowledged.
pub(crate) const RESEND: u32 = 2;
/// The sender has fallen idle, and wants to free what it keeps.
pub(crate) const ACKNOWLEDGE: u32 = 4;
pub(crate) const ALL_FLAGS: u32 = MOVED | RESEND | ACKNOWLEDGE;

pub(crate) const HEADER_LEN: usize = size_of::<Header>();

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Header {
    /// Where the bytes belong in the stream.
    pub offset: U64,
    /// It is 0 in a segment that only acknowledges, or only tests its lane.
    pub len: U32,
    pub flags: U32,
    /// The sender has every byte of the other direction below this offset.
    pub acknowledged: U64,
}

#[cfg(test)]
mod wire_format {
    use super::*;

    #[test]
    fn segments() {
        let (len, flags) = (0x302.into(), ALL_FLAGS.into());
        let header = Header { offset: 1.into(), len, flags, acknowledged: 9.into() };
        assert_eq!(
            header.as_bytes(),
            b"\x01\0\0\0\0\0\0\0\x02\x03\0\0\x07\0\0\0\x09\0\0\0\0\0\0\0"
        );
        assert_eq!((MOVED, RESEND, ACKNOWLEDGE, WINDOW), (1, 2, 4, 32 << 20));
    }
}
