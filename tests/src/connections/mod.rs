//! Connections over TCP, who may make them, and what they leave behind.
//!
//! Every socket here is on loopback, or in a network namespace that the case has made.

mod access;
mod asynchronous;
mod encryption;
mod hosts;
mod lifecycle;
mod links;
mod networks;
mod strangers;
mod tap;
mod tcp;
mod users;

use std::fs;

use ferrolane::{
    Context, ContextBuilder, Endpoint, Worker,
    uct::{Identity, Uuid},
};
use ferrolane_harness::{Kind, Launch, Outcome, Pair, Puppet, Suite, check_bytes};

use crate::{
    messages::talk::{contents, filled},
    support::{Finish, MIB},
};

pub(crate) fn add(suite: &mut Suite) {
    suite.group("lifecycle", lifecycle::add);
    suite.group("asynchronous", asynchronous::add);
    suite.group("access", access::add);
    suite.group("users", users::add);
    suite.group("strangers", strangers::add);
    suite.group("tcp", tcp::add);
    suite.group("hosts", hosts::add);
    suite.group("links", links::add);
    suite.group("encryption", encryption::add);
    suite.group("networks", networks::add);
}

/// A context that its peers take to be on another host.
fn elsewhere() -> Outcome<ContextBuilder> {
    Ok(Context::builder().identity(Identity { host: Uuid::random()?, process: Uuid::random()? }))
}

/// Has a puppet listen at `place` for as long as it lives, and returns the address.
fn listen(puppet: &mut Puppet, place: &str) -> Outcome<String> {
    puppet.call(place.to_owned(), |node, place| {
        Ok(node.listeners.push_mut(node.worker.listen(&place)?).address().to_owned())
    })
}

/// A new puppet that listens at `place`, dialled from `context`.
fn dialled(context: Context, place: &str) -> Outcome<Pair> {
    let (worker, mut puppet) = (context.worker()?, Puppet::spawn(&Launch::new())?);
    Ok(Pair { endpoint: worker.dial(&listen(&mut puppet, place)?)?, worker, context, puppet })
}

/// Sends an eager and a rendezvous message to a worker of this process.
#[track_caller]
fn assert_delivers(from: (&Context, &Endpoint), to: (&Context, &Worker)) -> Outcome {
    for len in [8, MIB + 1] {
        let send = from.1.send(1, &filled(from.0, Kind::Heap, 1, len)?);
        let into = to.0.adopt(vec![0; len]);
        to.1.recv(1, &into).finish()?;
        check_bytes("the message", &into.to_vec()?, &contents(1, len))?;
        send.finish()?;
    }
    Ok(())
}

/// What a process's open descriptors lead to, with the numbers left out.
fn descriptors(pid: u32) -> Outcome<Vec<String>> {
    let links = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    let targets = links.flat_map(|link| fs::read_link(link.path()));
    let mut names =
        Vec::from_iter(targets.map(|it| it.to_string_lossy().replace(char::is_numeric, "")));
    names.sort();
    Ok(names)
}
