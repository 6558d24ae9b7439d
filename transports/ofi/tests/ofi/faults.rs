//! When the provider fails between two live peers, every operation ends and the rest works.

use std::{
    fs, mem::ManuallyDrop, net::Shutdown, net::TcpStream, os::fd::FromRawFd,
    sync::atomic::Ordering::SeqCst,
};

use ferrolane::{ErrorKind, Result};
use ferrolane_harness::{
    Case, Kind, Launch, Outcome, Pair, Suite, TIMEOUT, assert_error, cases, warnings,
};

const LEN: usize = 256 << 10;

pub(crate) fn over_ofi(case: &mut Case) -> &mut Case {
    case.set("tls", "ofi").set("ofi_provider", "tcp")
}

pub(crate) fn add(suite: &mut Suite) {
    suite.all_with(over_ofi, |suite| cases!(suite, [connections_are_cut].set("timeout", "3s")));
}

/// For `strict.c`, whose words cause the faults.
pub(crate) fn add_injected(suite: &mut Suite) {
    suite.all_with(
        |case| over_ofi(case).env("STRICT_FAULTS", "y"),
        |suite| {
            cases!(suite, [the_last_message_is_lost].set("timeout", "2s"));
            cases!(
                suite,
                [a_failed_put_disables_its_port, a_senders_queue_fails, a_port_cannot_be_enabled]
                    .set("proto", "direct")
            );
            cases!(suite, [the_queue_of_a_message_port_fails, an_error_of_no_operation_is_logged]);
        },
    );
}

/// Closing its parts in the wrong order would warn that one stays in use.
fn a_port_cannot_be_enabled() -> Outcome {
    let mut pair = Pair::new(&Launch::new())?;
    let exhausted = crate::registrations::counter(c"strict_exhausted");
    exhausted.store(1, SeqCst);
    assert_error(put(&mut pair, b"anything")?, ErrorKind::OutOfResources, &["enable an endpoint"]);
    exhausted.store(0, SeqCst);
    assert_reconnects(pair)
}

fn working_pair() -> Outcome<Pair> {
    crate::workers::require_libfabric()?;
    let mut pair = Pair::new(&Launch::new())?;
    assert_works(&mut pair)?;
    Ok(pair)
}

fn assert_works(pair: &mut Pair) -> Outcome {
    let (mut local, mut window) = (pair.local(Kind::Host, LEN)?, pair.window(Kind::Host, LEN)?);
    pair.put_and_get(&mut local, &mut window)
}

fn assert_reconnects(mut pair: Pair) -> Outcome {
    pair.endpoint = pair.worker.connect(&pair.puppet.address()?)?;
    assert_works(&mut pair)
}

fn send(pair: &Pair, word: &[u8; 8]) -> Result<()> {
    pair.endpoint.send(1, &pair.context.adopt(word.to_vec()))?.wait_timeout(TIMEOUT)
}

fn put(pair: &mut Pair, word: &[u8; 8]) -> Outcome<Result<()>> {
    let window = pair.window(Kind::Host, word.len())?;
    let mut request = pair.endpoint.put(&pair.context.adopt(word.to_vec()), &window.region)?;
    Ok(request.wait_timeout(TIMEOUT))
}

/// On one host the control socket is a Unix one, so it stays.
fn cut_tcp_connections() -> Outcome<usize> {
    let mut cut = 0;
    for entry in fs::read_dir("/proc/self/fd")? {
        let fd = entry?.file_name().to_string_lossy().parse()?;
        // SAFETY: it is never closed here, and what is no TCP connection has no such address.
        let socket = ManuallyDrop::new(unsafe { TcpStream::from_raw_fd(fd) });
        cut += usize::from(socket.peer_addr().is_ok() && socket.shutdown(Shutdown::Both).is_ok());
    }
    Ok(cut)
}

fn connections_are_cut() -> Outcome {
    let mut pair = working_pair()?;
    let (mut local, mut window) = (pair.local(Kind::Host, LEN)?, pair.window(Kind::Host, LEN)?);
    pair.put_and_get(&mut local, &mut window)?;
    pair.puppet.stop()?;
    let mut requests = Vec::new();
    for _ in 0..16 {
        requests.push(pair.endpoint.put(local.range(), &window.region)?);
        requests.push(pair.endpoint.get(local.range(), &window.region)?);
    }
    assert!(cut_tcp_connections()? > 0);
    pair.puppet.resume()?;
    for mut request in requests {
        let result = request.wait_timeout(TIMEOUT);
        println!("{result:?}");
        assert!(result.err().is_none_or(|error| error.kind() != ErrorKind::Timeout));
    }
    assert_reconnects(pair)
}

fn the_last_message_is_lost() -> Outcome {
    let mut pair = working_pair()?;
    send(&pair, b"get lost")?;
    pair.puppet.call((), |node, ()| {
        let end = node.worker.accept().wait_timeout(TIMEOUT)?.closed().wait_timeout(TIMEOUT);
        assert_error(end, ErrorKind::PeerFailed, &["has lost a message"]);
        Ok(())
    })?;
    assert_error(pair.endpoint.closed().wait_timeout(TIMEOUT), ErrorKind::PeerFailed, &[]);
    assert_reconnects(pair)
}

fn a_failed_put_disables_its_port() -> Outcome {
    let mut pair = working_pair()?;
    let error = put(&mut pair, b"wrongkey")?.expect_err("the key was wrong");
    assert!(error.to_string().contains("a failed transfer"), "{error}");
    assert_reconnects(pair)
}

fn a_senders_queue_fails() -> Outcome {
    let mut pair = working_pair()?;
    assert_error(put(&mut pair, b"cq fails")?, ErrorKind::Io, &["cannot read its completions"]);
    assert_reconnects(pair)
}

fn the_queue_of_a_message_port_fails() -> Outcome {
    let pair = working_pair()?;
    send(&pair, b"cq fails")?;
    let end = pair.endpoint.closed().wait_timeout(TIMEOUT);
    assert_error(end, ErrorKind::PeerFailed, &["cannot read its completions"]);
    Ok(())
}

fn an_error_of_no_operation_is_logged() -> Outcome {
    let mut pair = working_pair()?;
    send(&pair, b"eq error")?;
    assert_works(&mut pair)?;
    warnings::expect("the provider's error 4242").map(drop)
}
