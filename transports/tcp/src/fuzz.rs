//! Entry points for `fuzz/run`. Each panics if the code under test misbehaves.

use std::{iter::Cycle, ptr, slice::Iter};

use ferrolane_net::span_of;
use ferrolane_uct::{Error, ErrorKind, HostSpan, MAX_HEADER, Result};

use crate::{
    frame::{self, PREFIX_LEN},
    inbox::{Inbox, Source},
};

/// A stream that arrives in bursts of the given sizes, with a pause before each.
struct Bursts<'a> {
    stream: &'a [u8],
    sizes: Cycle<Iter<'a, u8>>,
    arrived: usize,
}

impl Source for Bursts<'_> {
    unsafe fn pull(&mut self, into: &[HostSpan], _: usize) -> Result<usize> {
        assert!(into.iter().any(|span| span.len > 0), "a socket would take this for its end");
        if self.stream.is_empty() {
            return Err(Error::new(ErrorKind::PeerFailed, "the stream ended"));
        }
        if self.arrived == 0 {
            self.arrived = self.sizes.next().map_or(1, |&size| 1 + usize::from(size).pow(2));
            return Ok(0);
        }
        let before = self.arrived;
        for span in into {
            let len = span.len.min(self.arrived).min(self.stream.len());
            // SAFETY: `len` fits the stream and the span, for which the caller vouches.
            unsafe { ptr::copy_nonoverlapping(self.stream.as_ptr(), span.address as *mut u8, len) };
            self.stream = &self.stream[len..];
            self.arrived -= len;
        }
        Ok(before - self.arrived)
    }
}

/// Parses `data` as a stream of frames, and compares the outcome with a plain parse of the whole.
/// The first four bytes choose how the stream is cut up.
pub fn frames(data: &[u8]) {
    let Some((sizes, mut rest)) = data.split_first_chunk::<4>() else { return };
    let mut source = Bursts { stream: rest, sizes: sizes.iter().cycle(), arrived: 0 };
    let (mut inbox, mut header, mut scratch) = (Inbox::new(), [0; MAX_HEADER], Vec::new());
    loop {
        let received = loop {
            if sizes[0] % 2 == 0 || inbox.poll(&mut source) {
                match inbox.receive(&mut source, &mut header).transpose() {
                    Some(received) => break received,
                    None => continue,
                }
            }
        };
        let expected = match rest.first_chunk().map(|prefix| frame::decode(*prefix)) {
            Some(Err(_)) => Err(ErrorKind::Protocol),
            Some(Ok(frame)) if PREFIX_LEN + frame.header_len <= rest.len() => Ok(frame),
            _ => Err(ErrorKind::PeerFailed),
        };
        assert_eq!(received.map_err(|error| error.kind()), expected);
        let Ok(envelope) = expected else { return };
        let (sent_header, tail) = rest[PREFIX_LEN..].split_at(envelope.header_len);
        assert_eq!(&header[..envelope.header_len], sent_header);
        let sent_payload;
        (sent_payload, rest) = tail.split_at(envelope.payload_len.min(tail.len()));

        // Some payloads are read only in part, and the others into more room than they need.
        let room = if header[0] % 4 == 0 { sent_payload.len() / 2 } else { sent_payload.len() + 9 };
        let (mut payload, mut filled) = (vec![0; room], 0);
        while filled < room.min(envelope.payload_len) {
            let (front, back) = payload[filled..].split_at_mut((room - filled) / 3);
            // SAFETY: the spans are parts of `payload`.
            match unsafe { inbox.read(&mut source, &[span_of(front), span_of(back)], &mut scratch) }
            {
                Ok(len) => filled += len,
                Err(_) => break,
            }
        }
        assert_eq!(payload[..filled], sent_payload[..room.min(sent_payload.len())]);
    }
}

#[cfg(test)]
mod tests {
    use ferrolane_uct::Envelope;
    use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

    use super::*;

    fn stream() -> impl Strategy<Value = Vec<u8>> {
        let header = prop_oneof![4 => 1..64usize, 1 => 4000..4200usize, 1 => Just(MAX_HEADER)];
        let payload = prop_oneof![Just(0), 0..64usize, 0..20_000usize];
        (any::<[u8; 4]>(), vec((header, payload, any::<u8>()), 0..12)).prop_map(|(cuts, frames)| {
            let mut stream = cuts.to_vec();
            for (header_len, payload_len, seed) in frames {
                stream.extend(frame::encode(Envelope { header_len, payload_len }));
                stream.extend((0..header_len + payload_len).map(|at| (at % 251) as u8 ^ seed));
            }
            stream
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn frames_parse_alike_however_they_arrive(stream in stream()) {
            frames(&stream);
        }

        #[test]
        fn a_cut_stream_delivers_what_came_first(stream in stream(), cut: Index) {
            frames(&stream[..cut.index(stream.len())]);
        }

        #[test]
        fn noise_after_good_frames_is_an_error(stream in stream(), noise in vec(0..3u8, 0..64)) {
            frames(&[stream, noise].concat());
        }
    }
}
