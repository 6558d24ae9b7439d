//! Two hosts: network namespaces with veth pairs between them, and no way out.

use std::{
    fs,
    net::TcpListener,
    process::Command,
    time::{Duration, Instant},
};

use ferrolane::{Access, AtomicOp, Context, Endpoint, ErrorKind, Match, Slice};
use ferrolane_harness::{
    Kind, Launch, Node, Outcome, Peer, Puppet, Suite, assert_error, cases, check_bytes, eventually,
    fail, require_command, skip, warnings,
};

use super::{elsewhere, listen};
use crate::{
    faults::deaths::leave_a_child,
    messages::talk::{contents, filled},
    support::{Finish, MIB, paths_used},
};

pub(super) fn add(suite: &mut Suite) {
    cases!(
        suite,
        [
            listening_in_public_needs_a_token_or_an_opt_out,
            net_devices_picks_the_interfaces,
            dead_and_wrong_addresses_do_not_hold_up_the_good_one,
            a_host_that_falls_silent_counts_as_dead,
            by_default_silence_ends_transfers_after_ten_seconds,
            containers_on_one_host_fall_back_to_tcp,
            a_forked_child_hides_no_death_and_keeps_no_port,
        ]
    );
    suite.case("everything_crosses", || everything_crosses(Kind::Host));
    suite.case("everything_crosses_between_gpus", || everything_crosses(Kind::Cuda)).gpu();
}

/// On network `n` the server is `s{n}` at 10.0.n.1 and fd00:n::1; the client is `c{n}`, at 2.
pub(super) struct Hosts {
    pub client: Puppet,
    pub server: Puppet,
}

impl Hosts {
    pub(super) fn new(networks: u8) -> Outcome<Self> {
        let trial = "ip link add name one type veth peer name two && nsenter --version";
        require_command(&["unshare", "-Urnmu", "sh", "-c", trial])?;
        let spawn = |command: &str| Puppet::spawn(&Launch::new().through(command.split(' ')));
        let mut server = spawn("unshare -Urnmu")?;
        let mut client =
            spawn(&format!("nsenter -t {} -U --preserve-credentials unshare -nmu", server.pid()))?;
        for n in 1..=networks {
            let pair =
                format!("link add name s{n} type veth peer name c{n} netns {}", client.pid());
            ip(&mut server, &pair)?;
            for (puppet, side, host) in [(&mut server, 's', 1), (&mut client, 'c', 2)] {
                ip(puppet, &format!("address add 10.0.{n}.{host}/24 dev {side}{n}"))?;
                ip(puppet, &format!("link set dev {side}{n} up"))?;
                ip(puppet, "link set dev lo up")?;
            }
        }
        Ok(Self { client, server })
    }

    pub(super) fn dial(&mut self, address: &str) -> Outcome<ferrolane::Result<()>> {
        self.client.call(address.to_owned(), |node, address| {
            Ok(node.worker.dial(&address).map(|endpoint| node.endpoints = vec![endpoint]))
        })
    }

    pub(super) fn connect(&mut self) -> Outcome<ferrolane::Result<()>> {
        self.client.call(self.server.address()?, |node, address| {
            Ok(node.worker.connect(&address).map(|endpoint| node.endpoints = vec![endpoint]))
        })
    }

    /// Puts, gets, adds and sends on the client's last connection.
    pub(super) fn exercise(&mut self, kind: Kind) -> Outcome {
        const LEN: usize = 2 * MIB + 8;
        let mut exposed = self.server.expose_new(kind, LEN, Access::ReadWrite)?;
        let done = self.client.start((exposed.key, kind), |node, (key, kind)| {
            let (endpoint, into) = (&node.endpoints[0], kind.allocate(&node.context, LEN)?);
            let (region, data) = (endpoint.import(&key)?, filled(&node.context, kind, 1, LEN)?);
            endpoint.put(&data, &region).finish()?;
            endpoint.get(&into, &region).finish()?;
            check_bytes("what came back", &into.to_vec()?, &contents(1, LEN))?;
            let word = endpoint.atomic(&region, AtomicOp::Or(0u64)).finish()?;
            assert_eq!(word.to_le_bytes(), contents(1, LEN)[..8]);
            endpoint.send(1, &data).finish()?;
            assert_only_tcp(endpoint);
            Ok(())
        })?;
        let received = self.server.start(kind, |node, kind| {
            let into = kind.allocate(&node.context, LEN)?;
            node.worker.recv(1, &into).finish()?;
            check_bytes("the message", &into.to_vec()?, &contents(1, LEN))
        })?;
        done.wait()?;
        received.wait()?;
        exposed.shadow.write(0, &contents(1, LEN));
        self.server.check(&exposed)
    }
}

fn assert_only_tcp(endpoint: &Endpoint) {
    let used = paths_used(endpoint);
    assert!(used.iter().all(|(transport, _)| transport == "tcp"), "{used:?}");
}

/// Runs `ip` in the peer's namespace.
#[track_caller]
pub(super) fn ip(peer: &mut Peer<Node>, arguments: &str) -> Outcome {
    peer.call(arguments.to_owned(), |_, arguments| {
        let output = Command::new("ip").args(arguments.split(' ')).output()?;
        match output.status.success() {
            true => Ok(()),
            false => fail(format!("ip {arguments}: {}", String::from_utf8_lossy(&output.stderr))),
        }
    })
}

/// Gives a puppet a new context with these settings, and a host id of its own.
pub(super) fn restart(puppet: &mut Puppet, settings: &[(&str, &str)]) -> Outcome {
    let settings = settings.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
    puppet.call(Vec::from_iter(settings), |node, settings| {
        let builder =
            settings.into_iter().fold(elsewhere()?, |it, (name, value)| it.set(name, value));
        *node = Node::of(builder.build()?)?;
        Ok(())
    })
}

fn everything_crosses(kind: Kind) -> Outcome {
    let mut hosts = Hosts::new(1)?;
    restart(&mut hosts.server, &[("token", "secret"), ("net_devices", "s1")])?;
    restart(&mut hosts.client, &[("token", "secret"), ("strict", "y")])?;
    hosts.connect()??;
    hosts.exercise(kind)?;
    let address = listen(&mut hosts.server, "10.0.1.1:0")?;
    hosts.dial(&address)??;
    hosts.exercise(kind)?;
    if kind.needs_gpu() {
        return Ok(());
    }

    if let Err(why) = ip(&mut hosts.server, "address add fd00:1::1/64 dev s1 nodad") {
        return skip(format!("IPv4 works, but there is no IPv6: {why:?}"));
    }
    ip(&mut hosts.client, "address add fd00:1::2/64 dev c1 nodad")?;
    restart(&mut hosts.server, &[("token", "secret")])?;
    let address = listen(&mut hosts.server, "[fd00:1::1]:0")?;
    hosts.dial(&address)??;
    hosts.exercise(kind)
}

fn listening_in_public_needs_a_token_or_an_opt_out() -> Outcome {
    let mut hosts = Hosts::new(1)?;
    hosts.server.call((), |node, ()| {
        for place in ["0.0.0.0:0", "10.0.1.1:0", "[::]:0", "[::ffff:10.0.1.1]:0"] {
            let words = [place, "FERROLANE_TOKEN", "FERROLANE_ALLOW_UNAUTHENTICATED"];
            assert_error(node.worker.listen(place), ErrorKind::Config, &words);
        }
        let blank = Context::builder().set("token", " \n").build()?.worker()?;
        assert_error(blank.listen("0.0.0.0:0"), ErrorKind::Config, &["no token"]);
        assert_eq!(listening_ports()?, [], "a worker opens no port unasked");
        Ok(())
    })?;
    restart(&mut hosts.server, &[("allow_unauthenticated", "y")])?;
    listen(&mut hosts.server, "0.0.0.0:7001")?;
    hosts.dial("10.0.1.1:7001")??;
    restart(&mut hosts.server, &[("token", "secret")])?;
    listen(&mut hosts.server, "0.0.0.0:7002")?;
    assert_error(hosts.dial("10.0.1.1:7002")?, ErrorKind::PermissionDenied, &["FERROLANE_TOKEN"]);
    Ok(())
}

/// The IPv4 addresses at which anything listens in this namespace.
pub(super) fn listening_ports() -> Outcome<Vec<([u8; 4], u16)>> {
    let table = fs::read_to_string("/proc/net/tcp")?;
    let rows = table.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let parse = |row: Vec<&str>| -> Outcome<_> {
        let (host, port) = row[1].split_once(':').expect("an address has a port");
        Ok((u32::from_str_radix(host, 16)?.to_ne_bytes(), u16::from_str_radix(port, 16)?))
    };
    rows.filter(|row| row[3] == "0A").map(parse).collect()
}

fn net_devices_picks_the_interfaces() -> Outcome {
    let mut hosts = Hosts::new(2)?;
    restart(&mut hosts.server, &[])?;
    assert_error(hosts.connect()?, ErrorKind::Unreachable, &["FERROLANE_NET_DEVICES"]);

    let (one, two, own) = ([10, 0, 1, 1], [10, 0, 2, 1], [127, 0, 0, 1]);
    for (devices, expected) in
        [("s2", &[two][..]), ("^s2, LO", &[one]), ("s1,s2", &[one, two]), ("all", &[one, two, own])]
    {
        println!("{devices}");
        restart(&mut hosts.server, &[("net_devices", devices)])?;
        let mut open = hosts.server.call((), |_, ()| listening_ports())?;
        open.sort_unstable();
        assert_eq!(Vec::from_iter(open.iter().map(|(host, _)| *host)), expected);
        hosts.connect()??;
    }

    restart(&mut hosts.server, &[("net_devices", "s2"), ("allow_unauthenticated", "y")])?;
    listen(&mut hosts.server, "0.0.0.0:7001")?;
    assert_error(hosts.dial("10.0.1.1:7001")?, ErrorKind::Unreachable, &[]);
    Ok(hosts.dial("10.0.2.1:7001")??)
}

fn dead_and_wrong_addresses_do_not_hold_up_the_good_one() -> Outcome {
    let mut hosts = Hosts::new(4)?;
    restart(&mut hosts.server, &[("net_devices", "^lo")])?;
    restart(&mut hosts.client, &[("timeout", "1h")])?;
    // The first address swallows packets, and the next two are the client's own too.
    ip(&mut hosts.client, "neighbor replace 10.0.1.1 lladdr 02:00:00:00:00:01 dev c1")?;
    ip(&mut hosts.client, "address add 10.0.2.1/32 dev lo")?;
    ip(&mut hosts.client, "address add 10.0.3.1/32 dev lo")?;
    let ports = hosts.server.call((), |_, ()| listening_ports())?;
    let arguments = (hosts.server.address()?, ports);
    hosts.client.call(arguments, |node, (address, ports)| {
        let place = |n| {
            let (_, port) = ports.iter().find(|(host, _)| host[2] == n).expect("it listens there");
            format!("10.0.{n}.1:{port}")
        };
        let _mute = TcpListener::bind(place(2))?;
        let stranger = Context::builder().set("token", "another").build()?.worker()?;
        let _listener = stranger.listen(&place(3))?;

        let started = Instant::now();
        node.endpoints.push(node.worker.connect(&address)?);
        // It takes under a second. Waiting for either silent address would take minutes.
        assert!(started.elapsed() < Duration::from_secs(10));
        assert_eq!(stranger.counters().connections, 0);
        assert_eq!(stranger.counters().dropped_connections, 1, "the stranger was not tried");
        Ok(())
    })?;
    hosts.exercise(Kind::Heap)
}

fn a_host_that_falls_silent_counts_as_dead() -> Outcome {
    let mut hosts = Hosts::new(2)?;
    restart(&mut hosts.server, &[("allow_unauthenticated", "y"), ("timeout", "3s")])?;
    restart(&mut hosts.client, &[("timeout", "3s")])?;
    // Each listener has one link, so no connection can move to the other.
    listen(&mut hosts.server, "10.0.1.1:7001")?;
    listen(&mut hosts.server, "10.0.2.1:7001")?;
    hosts.client.call((), |node, ()| {
        for place in ["10.0.1.1:7001", "10.0.1.1:7001", "10.0.2.1:7001"] {
            node.endpoints.push(node.worker.dial(place)?);
        }
        Ok(())
    })?;
    ip(&mut hosts.server, "link set dev s1 down")?;
    hosts.client.call((), |node, ()| {
        let [idle, busy, unaffected] = &node.endpoints[..] else { unreachable!() };
        let send = busy.send_sync(1, Slice::EMPTY);
        assert_error(idle.closed().finish(), ErrorKind::PeerFailed, &["10.0.1.1"]);
        assert_error(send.finish(), ErrorKind::PeerFailed, &["10.0.1.1"]);
        Ok(unaffected.send(2, Slice::EMPTY).finish()?)
    })?;
    hosts.server.call((), |node, ()| {
        assert_eq!(node.worker.recv(Match::any(), Slice::EMPTY).finish()?.tag, 2);
        eventually("it notices too", || Ok(node.worker.counters().connections == 1))
    })
}

fn by_default_silence_ends_transfers_after_ten_seconds() -> Outcome {
    let mut hosts = Hosts::new(1)?;
    restart(&mut hosts.server, &[("net_devices", "s1")])?;
    restart(&mut hosts.client, &[])?;
    hosts.connect()??;
    let key = hosts.server.expose_new(Kind::Host, MIB, Access::ReadWrite)?.key;
    let started = Instant::now();
    hosts.client.call(key, |node, key| {
        node.imports.push(node.endpoints[0].import(&key)?);
        Ok(())
    })?;
    ip(&mut hosts.server, "link set dev s1 down")?;
    hosts.client.call((), |node, ()| {
        let (endpoint, region) = (&node.endpoints[0], &node.imports[0]);
        let (buffer, name) = (node.context.adopt(vec![0; MIB]), endpoint.peer().to_string());
        let (put, get) = (endpoint.put(&buffer, region), endpoint.get(&buffer, region));
        let (add, flush) = (endpoint.atomic(region, AtomicOp::Add(1u32)), endpoint.flush());
        for result in [put.finish(), get.finish(), add.finish().map(drop), flush.finish()] {
            assert_error(result, ErrorKind::PeerFailed, &[&name]);
        }
        Ok(())
    })?;
    println!("the silence was noticed after {:.1?}", started.elapsed());
    assert!(started.elapsed() > Duration::from_secs(5), "a short outage ended the connection");
    Ok(())
}

/// They have one host id, but no Unix socket leads from one to the other.
fn containers_on_one_host_fall_back_to_tcp() -> Outcome {
    let mut hosts = Hosts::new(1)?;
    hosts.server.call((), |node, ()| {
        *node = Node::of(Context::builder().set("net_devices", "s1").build()?)?;
        Ok(())
    })?;
    hosts.connect()??;
    hosts.exercise(Kind::Host)?;
    warnings::expect("no_unix_socket")?;
    warnings::allow("falls back to");
    Ok(())
}

/// No pidfd can travel here, so the socket's end is the only sign.
fn a_forked_child_hides_no_death_and_keeps_no_port() -> Outcome {
    const PLACE: &str = "10.0.1.2:7000";
    let mut hosts = Hosts::new(1)?;
    let namespaces = format!("nsenter -t {} -U --preserve-credentials -n", hosts.client.pid());
    let listening = || -> Outcome<Puppet> {
        let launch = Launch::new().set("allow_unauthenticated", "y").through(namespaces.split(' '));
        let mut puppet = Puppet::spawn(&launch)?;
        puppet.call((), |node, ()| {
            node.listeners.push(node.worker.listen(PLACE)?);
            Ok(())
        })?;
        Ok(puppet)
    };
    warnings::allow("no token");
    let mut parent = listening()?;
    hosts.server.call((), |node, ()| {
        node.endpoints.push(node.worker.dial(PLACE)?);
        Ok(())
    })?;
    parent.call((), leave_a_child)?;
    parent.kill()?;
    hosts.server.call((), |node, ()| {
        assert_error(node.endpoints[0].closed().finish(), ErrorKind::PeerFailed, &[]);
        Ok(())
    })?;
    listening().map(drop)
}
