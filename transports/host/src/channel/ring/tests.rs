use super::*;

#[test]
fn positions_wrap_at_32_bits() {
    let start = Position { slots: 0u32.wrapping_sub(2 * SLOTS as u32), bulk: u32::MAX - 4095 };
    let (ring, watch) = (Box::<Ring>::default(), Watch::default());
    ring.freed.store(start.pack(), Relaxed);
    for slot in &ring.slots.0 {
        slot.stamp.store(laps_before(start.slots) << 32, Relaxed);
    }
    let (mut writer, mut reader) = (Writer::default(), Reader::default());
    (writer.next, writer.freed, reader.next, reader.reported) = (start, start, start, start);
    let port = Port { ring: &ring, watch: &watch, bell: || panic!("nobody sleeps") };
    let mut header = [0; MAX_HEADER];
    for number in 0..5 * SLOTS {
        let sent = vec![number as u8; 1 + number % 300];
        // SAFETY: the header is short, and there is no payload.
        assert_eq!(unsafe { writer.send(port, &sent, &[]) }, Ok(true));
        assert!(number == 0 || watch.readable(&ring));
        let envelope = reader.receive(port, &mut header).unwrap().unwrap();
        assert_eq!(header[..envelope.header_len], sent);
        assert!(!watch.readable(&ring));
        assert_eq!(reader.receive(port, &mut header), Ok(None));
    }
}

#[test]
fn lengths_past_the_limits_are_errors() {
    for (header_len, payload_len) in [(0, 8), (MAX_HEADER + 1, 0), (1, MAX_PAYLOAD + 1)] {
        let (ring, watch) = (Box::<Ring>::default(), Watch::default());
        let lengths = (header_len << PAYLOAD_BITS | payload_len) as u64;
        ring.slot(0).stamp.store(laps_with(0) << 32 | lengths, Relaxed);
        let port = Port { ring: &ring, watch: &watch, bell: || () };
        let error = Reader::default().receive(port, &mut [0; MAX_HEADER]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Protocol);
    }
}
