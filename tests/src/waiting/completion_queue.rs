//! `CompletionQueue`.

use std::{thread, time::Duration};

use ferrolane::{
    CompletionQueue, Context, Endpoint, ErrorKind, ReceiveId, Received, Receiving, Slice, Worker,
};
use ferrolane_harness::{Launch, Outcome, Puppet, Suite, TIMEOUT, assert_error, cases};

use crate::support::Finish;

const SHORT: Duration = Duration::from_millis(20);

pub(super) fn add(suite: &mut Suite) {
    cases!(
        suite,
        [
            tokens_come_once_and_in_the_order_of_the_ends,
            a_request_that_has_ended_is_reported_at_once_and_a_dropped_one_never,
            a_sleeping_wait_wakes_for_a_token,
            a_failure_is_reported_and_stays_with_its_request,
            it_takes_only_its_own_workers_requests,
            its_receives_end_in_order_with_their_results,
            its_lone_receive_takes_only_its_own_message,
            its_receives_can_be_withdrawn_until_they_match,
        ]
    );
}

/// A receiver with its queue, and an endpoint to it.
fn connected() -> Outcome<(Worker, CompletionQueue, Endpoint)> {
    let context = Context::new()?;
    let receiver = context.worker()?;
    let endpoint = context.worker()?.connect(&receiver.address())?;
    Ok((receiver.clone(), receiver.completion_queue()?, endpoint))
}

fn tokens_come_once_and_in_the_order_of_the_ends() -> Outcome {
    let (receiver, queue, endpoint) = connected()?;
    let mut receives = Vec::new();
    for tag in 0..500 {
        receives.push(receiver.recv(tag, Slice::EMPTY)?);
        queue.watch(&receives[tag as usize], tag)?;
    }
    let order = Vec::from_iter((0..500).map(|at| at * 7 % 500));
    order.iter().try_for_each(|&tag| endpoint.send(tag, Slice::EMPTY).finish())?;
    let mut tokens = Vec::new();
    while tokens.len() < order.len() {
        tokens.push(queue.wait_timeout(TIMEOUT)?);
        queue.drain(&mut tokens);
    }
    assert_eq!((&tokens, queue.pop()), (&order, None));
    for tag in tokens {
        assert_eq!(receives[tag as usize].test().expect("it has ended")?.tag, tag);
    }
    Ok(())
}

fn a_request_that_has_ended_is_reported_at_once_and_a_dropped_one_never() -> Outcome {
    let (receiver, queue, endpoint) = connected()?;
    queue.watch(&receiver.flush(), 1)?;
    assert_eq!(queue.pop(), Some(1));
    queue.watch(&receiver.recv(0, Slice::EMPTY)?, 2)?;
    endpoint.send_sync(0, Slice::EMPTY).finish()?;
    let mut given_up = receiver.recv(0, Slice::EMPTY)?;
    queue.watch(&given_up, 3)?;
    assert_error(given_up.wait_timeout(SHORT), ErrorKind::Timeout, &[]);
    drop(given_up);
    assert_error(queue.wait_timeout(SHORT), ErrorKind::Timeout, &["no watched request"]);
    Ok(())
}

fn a_sleeping_wait_wakes_for_a_token() -> Outcome {
    let (receiver, queue, endpoint) = connected()?;
    let notification = receiver.notification();
    queue.watch(&notification, 9)?;
    let late = thread::spawn(move || {
        thread::sleep(5 * SHORT);
        endpoint.notify(b"late").finish()
    });
    assert_eq!(queue.wait_timeout(Duration::MAX)?, 9);
    assert_eq!(notification.finish()?.header(), b"late");
    Ok(late.join().expect("it does not panic")?)
}

fn a_failure_is_reported_and_stays_with_its_request() -> Outcome {
    let (worker, mut puppet) = (Context::new()?.worker()?, Puppet::spawn(&Launch::new())?);
    let (queue, endpoint) = (worker.completion_queue()?, worker.connect(&puppet.address()?)?);
    let send = endpoint.send_sync(0, Slice::EMPTY)?;
    queue.watch(&send, 3)?;
    puppet.kill()?;
    assert_eq!(queue.wait_timeout(TIMEOUT)?, 3);
    assert_error(send.finish(), ErrorKind::PeerFailed, &[]);
    Ok(())
}

fn it_takes_only_its_own_workers_requests() -> Outcome {
    let (_, queue, endpoint) = connected()?;
    assert_error(
        queue.watch(&endpoint.closed(), 0),
        ErrorKind::InvalidArgument,
        &["another worker"],
    );
    Ok(())
}

fn post<'a>(queue: &CompletionQueue, tag: u64, buffer: impl Into<Slice<'a>>) -> Outcome<ReceiveId> {
    match queue.recv(tag, buffer, tag)? {
        Receiving::Posted(id) => Ok(id),
        ended => panic!("no message has been sent, yet it gives {ended:?}"),
    }
}

/// Polls until at least this many tokens have come.
fn gather(
    queue: &CompletionQueue,
    count: usize,
) -> Vec<(u64, Option<ferrolane::Result<Received>>)> {
    let mut ends = Vec::new();
    while ends.len() < count {
        queue.poll(|token, result| ends.push((token, result)));
    }
    ends
}

fn its_receives_end_in_order_with_their_results() -> Outcome {
    let (receiver, queue, endpoint) = connected()?;
    for len in [0, 8, 200, 3000, 100_000, 3 << 20] {
        let bytes = Vec::from_iter((0..=len).map(|at| (at % 251) as u8));
        let (data, buffer) =
            (endpoint.context().adopt(bytes.clone()), receiver.context().adopt(vec![0; len]));
        post(&queue, 1, &buffer)?;
        post(&queue, 2, &buffer)?;
        let watched = receiver.recv(3, Slice::EMPTY)?;
        queue.watch(&watched, 3)?;
        endpoint.send_sync(2, &data).finish()?;
        endpoint.send_sync(3, Slice::EMPTY).finish()?;
        endpoint.send_sync(1, data.slice(1, len)).finish()?;
        let [(2, Some(Err(too_long))), (3, None), (1, Some(Ok(received)))] = &gather(&queue, 3)[..]
        else {
            panic!("the receives of {len} bytes have not ended as they were sent")
        };
        assert_eq!((too_long.kind(), received.len), (ErrorKind::Truncated, len));
        let mut got = vec![0; len];
        buffer.read(0, &mut got)?;
        assert!(got == bytes[1..]);
    }
    assert!(receiver.pending()?.is_empty());
    Ok(())
}

/// This one takes the fast path, whenever the poll finds the message before the service thread does.
fn its_lone_receive_takes_only_its_own_message() -> Outcome {
    let (receiver, queue, endpoint) = connected()?;
    let (other, buffer) = (receiver.completion_queue()?, receiver.context().adopt(vec![0; 8]));
    let data = endpoint.context().adopt(vec![0; 8]);
    for round in 0..300u64 {
        let (owner, bystander) = if round % 3 == 0 { (&other, &queue) } else { (&queue, &other) };
        post(owner, round, &buffer)?;
        if round % 5 == 0 {
            endpoint.send(u64::MAX, Slice::EMPTY).finish()?;
        }
        data.write(0, &round.to_ne_bytes())?;
        endpoint.send(round, &data).finish()?;
        if round % 2 == 0 {
            bystander.poll(|token, _| panic!("it has got the token {token} of another queue"));
        }
        assert!(
            matches!(gather(owner, 1)[..], [(token, Some(Ok(it)))] if [token, it.tag] == [round; 2])
        );
        let mut got = [0; 8];
        buffer.read(0, &mut got)?;
        assert_eq!(u64::from_ne_bytes(got), round);
    }
    for _ in 0..60 {
        assert!(matches!(queue.recv(u64::MAX, Slice::EMPTY, 0)?, Receiving::Ended(Ok(_))));
    }
    assert_eq!((queue.pop(), other.pop(), receiver.pending()?.len()), (None, None, 0));
    Ok(())
}

fn its_receives_can_be_withdrawn_until_they_match() -> Outcome {
    let (receiver, queue, endpoint) = connected()?;
    let (first, second) = (post(&queue, 1, Slice::EMPTY)?, post(&queue, 2, Slice::EMPTY)?);
    assert!(!queue.withdraw(first, 2) && queue.withdraw(first, 1) && !queue.withdraw(first, 1));
    endpoint.send(1, Slice::EMPTY).finish()?;
    endpoint.send_sync(2, Slice::EMPTY).finish()?;
    assert!(!queue.withdraw(second, 2) && receiver.probe(1).is_some());
    assert_eq!((queue.pop(), queue.pop()), (Some(2), None));

    post(&queue, 3, Slice::EMPTY)?;
    post(&queue, 4, Slice::EMPTY)?;
    endpoint.send_sync(3, Slice::EMPTY).finish()?;
    queue.withdraw_all();
    assert_eq!((queue.pop(), receiver.pending()?.len()), (None, 0));
    post(&queue, 4, Slice::EMPTY)?;
    drop(queue);
    endpoint.send(4, Slice::EMPTY).finish()?;
    receiver.recv(4, Slice::EMPTY).finish()?;
    Ok(())
}
