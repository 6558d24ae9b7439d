//! `connect_async` and `dial_async`.

use std::{
    os::{
        fd::AsFd,
        unix::net::{UnixListener, UnixStream},
    },
    process,
    sync::mpsc,
    thread,
    time::Duration,
};

use ferrolane::{Context, ErrorKind, Slice};
use ferrolane_harness::{
    Launch, Outcome, Puppet, Suite, TIMEOUT, assert_error, cases, eventually, scratch,
};
use nix::sys::socket::{self, Backlog};

use super::{assert_delivers, elsewhere, lifecycle::leaves_nothing, listen};
use crate::support::Finish;

const SHORT: Duration = Duration::from_millis(50);

/// Loopback, in a form that only the resolver reads.
const LOOKED_UP: &str = "127.1";

pub(super) fn add(suite: &mut Suite) {
    cases!(
        suite,
        [
            every_kind_of_address_can_be_awaited,
            errors_are_those_of_the_blocking_calls,
            dials_to_a_stopped_peer_wait_side_by_side_and_can_be_cancelled,
            a_dial_that_is_dropped_at_any_time_leaves_nothing,
            a_full_backlog_holds_up_no_other_dial,
            a_handler_may_connect,
        ]
    );
}

fn every_kind_of_address_can_be_awaited() -> Outcome {
    let serving = Context::new()?;
    let server = serving.worker()?;
    let unix = server.listen(&format!("unix:{}", scratch().join("socket").display()))?;
    let tcp = server.listen("127.0.0.1:0")?;
    let named = tcp.address().replace("127.0.0.1", LOOKED_UP);
    for context in [Context::new()?, elsewhere()?.build()?] {
        let worker = context.worker()?;
        let dials = [unix.address(), tcp.address(), &named].map(|it| worker.dial_async(it));
        for dial in dials.into_iter().chain([worker.connect_async(&server.address())]) {
            assert_delivers((&context, &pollster::block_on(dial)?), (&serving, &server))?;
        }
    }
    Ok(())
}

fn errors_are_those_of_the_blocking_calls() -> Outcome {
    let context = Context::new()?;
    let (worker, gone) = (context.worker()?, context.worker()?.address());
    let absent = format!("unix:{}", scratch().join("absent").display());
    for address in ["no port", "localhost:port", "unix:", &absent] {
        let error = worker.dial_async(address).finish().unwrap_err();
        assert_eq!(error, worker.dial(address).unwrap_err());
    }
    let words = ["cannot connect to worker", "FERROLANE_NET_DEVICES"];
    assert_error(worker.connect_async(&gone).finish(), ErrorKind::Unreachable, &words);
    Ok(())
}

fn dials_to_a_stopped_peer_wait_side_by_side_and_can_be_cancelled() -> Outcome {
    let (worker, mut puppet) = (Context::new()?.worker()?, Puppet::spawn(&Launch::new())?);
    let address = puppet.address()?;
    puppet.stop()?;
    let [mut kept, cancelled] = [(); 2].map(|()| worker.connect_async(&address));
    assert_error(kept.wait_timeout(SHORT), ErrorKind::Timeout, &["handshake"]);
    cancelled.cancel();
    assert!(cancelled.is_done());
    assert_error(cancelled.finish(), ErrorKind::Cancelled, &[]);
    puppet.resume()?;
    eventually("it connects with nobody polling", || Ok(kept.is_done()))?;
    let _endpoint = kept.finish()?;
    assert_eq!(worker.counters().connections, 1);
    Ok(())
}

fn a_dial_that_is_dropped_at_any_time_leaves_nothing() -> Outcome {
    let mut puppet = Puppet::spawn(&Launch::new())?;
    let address = listen(&mut puppet, "127.0.0.1:0")?;
    let named = address.replace("127.0.0.1", LOOKED_UP);
    for context in [Context::new()?, elsewhere()?.build()?] {
        let worker = context.worker()?;
        leaves_nothing(&[process::id(), puppet.pid()], || {
            for round in 0..60 {
                let dial = worker.dial_async(if round % 4 == 0 { &named } else { &address });
                thread::sleep(Duration::from_micros(100) * round);
                drop(dial);
            }
            let ended = worker.dial_async(&address);
            eventually("it has connected", || Ok(ended.is_done()))
        })?;
        eventually("no connection is left", || Ok(worker.counters().connections == 0))?;
    }
    Ok(())
}

fn a_full_backlog_holds_up_no_other_dial() -> Outcome {
    let (worker, path) = (Context::new()?.worker()?, scratch().join("full"));
    let listener = UnixListener::bind(&path)?;
    socket::listen(&listener.as_fd(), Backlog::new(0)?)?;
    let _first = UnixStream::connect(&path)?;
    let mut waiting = worker.dial_async(&format!("unix:{}", path.display()));
    worker.connect_async(&worker.address()).finish()?;
    assert_error(waiting.wait_timeout(SHORT), ErrorKind::Timeout, &[]);
    // The first call makes room, and the second one hangs up on the dial.
    drop((listener.accept()?, listener.accept()?));
    assert_error(waiting.finish(), ErrorKind::Unreachable, &["hung up"]);
    Ok(())
}

fn a_handler_may_connect() -> Outcome {
    let context = Context::new()?;
    let (server, client) = (context.worker()?, context.worker()?);
    let (dialer, address, (report, reports)) = (server.clone(), client.address(), mpsc::channel());
    server.am_set_handler(0, move |_| _ = report.send(dialer.connect(&address)))?;
    let endpoint = client.connect(&server.address())?;
    endpoint.am_send(0, &[], Slice::EMPTY).finish()?;
    assert_eq!(reports.recv_timeout(TIMEOUT)??.peer(), client.id());
    server.am_clear_handler(0);
    Ok(())
}
