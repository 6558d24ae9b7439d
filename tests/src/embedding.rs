//! What a library needs that offers another API on top of ours.

use std::{collections::HashSet, thread};

use ferrolane::{Access, AtomicOp, Context, ErrorKind, Key, Match, Reason, Request, Slice, Source};
use ferrolane_harness::{Launch, Outcome, Puppet, Suite, TIMEOUT, assert_error, cases};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::support::Finish;

pub(super) fn add(suite: &mut Suite) {
    cases!(
        suite,
        [
            an_abort_ends_a_send_that_nobody_receives,
            a_message_names_its_connection,
            one_secret_serves_several_workers,
            another_thread_wakes_a_sleeper,
            an_expected_fallback_is_counted_in_silence,
        ]
    );
    cases!(suite, [short_sends_end_without_a_receive].set("buffered_send", "1M"));
    cases!(suite, [the_environment_overrides_a_default].set("timeout", "7s"));
}

fn an_abort_ends_a_send_that_nobody_receives() -> Outcome {
    let context = Context::new()?;
    let (ours, theirs) = (context.worker()?, context.worker()?);
    let endpoint = ours.connect(&theirs.address())?;
    let accepted = theirs.accept().finish()?;
    let send = endpoint.send_sync(1, Slice::EMPTY)?;
    endpoint.abort();
    assert_error(send.finish(), ErrorKind::PeerFailed, &["aborted"]);
    assert_error(accepted.closed().finish(), ErrorKind::PeerFailed, &[]);
    endpoint.abort();
    Ok(())
}

fn a_message_names_its_connection() -> Outcome {
    let context = Context::new()?;
    let (ours, theirs) = (context.worker()?, context.worker()?);
    let _idle = ours.connect(&theirs.address())?;
    let idle = theirs.accept().finish()?;
    let used = ours.connect(&theirs.address())?;
    let accepted = theirs.accept().finish()?;
    used.notify(b"")?.finish()?;
    let named = theirs.notification().finish()?.endpoint();
    assert!(named == accepted && named != idle);
    assert_eq!(HashSet::from([named, accepted, idle]).len(), 2);
    Ok(())
}

fn one_secret_serves_several_workers() -> Outcome {
    let (context, secret) = (Context::new()?, [7; 16]);
    let (buffer, writer) = (context.adopt(vec![0; 2]), context.worker()?);
    for (offset, owner) in [context.worker()?, context.worker()?].iter().enumerate() {
        let region = owner.expose_under(secret, &buffer, Access::ReadWrite)?;
        let again = owner.expose_under(secret, &buffer, Access::ReadOnly);
        assert_error(again, ErrorKind::InvalidArgument, &["same secret"]);
        let endpoint = writer.connect(&owner.address())?;
        let key = Key::new(endpoint.peer(), secret);
        assert_eq!(key, region.key());
        endpoint.put(&context.adopt(vec![5]), endpoint.import(&key)?.at(offset))?.finish()?;
    }
    assert_eq!(buffer.to_vec()?, [5, 5]);
    Ok(())
}

fn another_thread_wakes_a_sleeper() -> Outcome {
    let worker = Context::new()?.worker()?;
    worker.wake();
    assert!(!worker.arm() && worker.arm());
    let mut fds = [PollFd::new(worker.event_fd(), PollFlags::POLLIN)];
    assert_eq!(poll(&mut fds, PollTimeout::ZERO)?, 0);
    thread::scope(|scope| {
        scope.spawn(|| worker.wake());
        assert_eq!(poll(&mut fds, PollTimeout::try_from(TIMEOUT)?)?, 1);
        Ok(())
    })
}

/// The harness fails a case that warns.
fn an_expected_fallback_is_counted_in_silence() -> Outcome {
    let (context, mut puppet) = (Context::new()?, Puppet::spawn(&Launch::default())?);
    context.expect_fallbacks("shm", Reason::NotExportable);
    let endpoint = context.worker()?.connect(&puppet.address()?)?;
    let key = puppet.call((), |node, ()| {
        let region = node.worker.expose(&node.context.adopt(vec![0; 8]), Access::ReadWrite)?;
        Ok(node.regions.entry(0).insert_entry(region).get().key())
    })?;
    endpoint.atomic(&endpoint.import(&key)?, AtomicOp::Add(1u32))?.finish()?;
    assert_eq!(endpoint.counters().fallbacks, 1);
    Ok(())
}

fn short_sends_end_without_a_receive() -> Outcome {
    const LIMIT: usize = 1 << 20;
    let context = Context::new()?;
    let (ours, theirs) = (context.worker()?, context.worker()?);
    let endpoint = ours.connect(&theirs.address())?;
    let data = context.adopt(vec![1; LIMIT + 1]);
    assert!(endpoint.send(0, data.slice(0, 8 << 10))?.is_done());
    theirs.recv(0, &context.adopt(vec![0; LIMIT]))?.finish()?;
    let synchronous = endpoint.send_sync(1, data.slice(0, LIMIT))?;
    let long = endpoint.send(2, &data)?;
    for (tag, is_asked) in [(3, false), (4, true)] {
        let short = context.adopt(vec![tag; LIMIT]);
        let send = endpoint.send(tag.into(), &short)?;
        while is_asked && !send.is_done() {
            theirs.buffer_unmatched();
        }
        send.finish()?;
        short.write(0, &[0; 8])?;
    }
    assert!(!synchronous.is_done() && !long.is_done());
    let target = context.adopt(vec![0; LIMIT + 1]);
    for (tag, byte, len) in [(1, 1, LIMIT), (2, 1, LIMIT + 1), (3, 3, LIMIT), (4, 4, LIMIT)] {
        let received = theirs.recv(Match::any(), &target)?.finish()?;
        assert_eq!((received.tag, received.len), (tag, len));
        assert!(target.to_vec()?[..len].iter().all(|&it| it == byte));
    }
    assert!(theirs.pending()?.is_empty());
    Ok(Request::all([synchronous, long])?.finish()?)
}

fn the_environment_overrides_a_default() -> Outcome {
    let builder = Context::builder().set_default("timeout", "3s").set_default("spin", "2ms");
    let context = builder.build()?;
    let setting = |name| {
        context.settings().iter().find(|it| it.name == name).map(|it| (&*it.value, it.source))
    };
    assert_eq!(setting("timeout"), Some(("7s", Source::Environment)));
    assert_eq!(setting("spin"), Some(("2ms", Source::Default)));
    let misspelt = Context::builder().set_default("spim", "2ms").build();
    assert_error(misspelt, ErrorKind::Config, &["did you mean `spin`"]);
    Ok(())
}
