//! Host names, IPv6, crowded hosts and firewalls.

use std::{env, fs, net::Ipv4Addr, process::Command};

use ferrolane::{Context, ErrorKind};
use ferrolane_harness::{Outcome, Puppet, Suite, assert_error, cases, require_command, skip};

use super::{
    hosts::{Hosts, ip, listening_ports, restart},
    listen,
};

const TOKEN: (&str, &str) = ("token", "secret");

pub(super) fn add(suite: &mut Suite) {
    cases!(
        suite,
        [
            an_own_name_on_loopback_is_reached_from_outside,
            a_name_with_several_addresses_listens_at_each,
            ipv6_is_dialled_in_every_spelling,
            container_interfaces_do_not_crowd_out_the_real_one,
            chosen_ports_stay_in_their_range,
        ]
    );
}

/// Gives a host a name, and `/etc/hosts` as its only source of names.
fn name(host: &mut Puppet, own: &str, table: &str) -> Outcome {
    host.call((own.to_owned(), table.to_owned()), |_, (own, table)| {
        nix::unistd::sethostname(own)?;
        for (path, text) in [("/etc/hosts", &*table), ("/etc/nsswitch.conf", "hosts: files\n")] {
            let file = env::temp_dir().join(format!("ferrolane-names-{}", std::process::id()));
            fs::write(&file, text)?;
            let mounted = Command::new("mount").arg("--bind").arg(&file).arg(path).status();
            fs::remove_file(file)?;
            if !mounted?.success() {
                return skip(format!("{path} cannot be replaced"));
            }
        }
        Ok(())
    })
}

fn hosts_with_token(networks: u8) -> Outcome<Hosts> {
    let mut hosts = Hosts::new(networks)?;
    restart(&mut hosts.server, &[TOKEN])?;
    restart(&mut hosts.client, &[TOKEN])?;
    Ok(hosts)
}

fn an_own_name_on_loopback_is_reached_from_outside() -> Outcome {
    let mut hosts = hosts_with_token(2)?;
    name(&mut hosts.client, "node2", "10.0.1.1 node1 alias private\n")?;
    name(&mut hosts.server, "node1.example", "127.0.0.1 node1 private\n127.0.1.1 alias\n")?;
    restart(&mut hosts.server, &[TOKEN, ("net_devices", "s1")])?;
    for own in ["node1", "alias"] {
        let address = listen(&mut hosts.server, &format!("{own}:0"))?;
        let port = address.strip_prefix(own).expect("the address keeps the name");
        hosts.dial(&address)??;
        assert_error(hosts.dial(&format!("10.0.2.1{port}"))?, ErrorKind::Unreachable, &[]);
        hosts.server.call(address, |node, it| Ok(node.context.worker()?.dial(&it).map(drop)?))?;
    }
    listen(&mut hosts.server, "private:7000")?;
    assert_error(hosts.dial("private:7000")?, ErrorKind::Unreachable, &[]);
    hosts.server.call((), |node, ()| {
        let words = ["FERROLANE_NET_DEVICES", "10.0.2.1:0"];
        assert_error(node.worker.listen("10.0.2.1:0"), ErrorKind::Config, &words);
        Ok(())
    })?;

    restart(&mut hosts.server, &[])?;
    assert_eq!(listen(&mut hosts.server, "alias:7001")?, "127.0.1.1:7001", "it has no token");
    Ok(())
}

fn a_name_with_several_addresses_listens_at_each() -> Outcome {
    // Without this, the resolver returns only the first line of `/etc/hosts` that has the name.
    require_command(&["grep", "-q", "^multi on", "/etc/host.conf"])?;
    let mut hosts = hosts_with_token(2)?;
    let table = "10.0.1.9 many\n10.0.1.1 many\n10.0.2.1 many\n";
    name(&mut hosts.server, "node1", table)?;
    name(&mut hosts.client, "node2", table)?;
    let address = listen(&mut hosts.server, "many:0")?;
    let (_, port) = address.split_once(':').expect("it has a port");
    for host in ["many", "10.0.1.1", "10.0.2.1"] {
        hosts.dial(&format!("{host}:{port}"))??;
    }
    // A port that is taken at one address would send some dialers to the wrong listener.
    listen(&mut hosts.server, "10.0.2.1:7000")?;
    hosts.server.call((), |node, ()| {
        assert_error(node.worker.listen("many:7000"), ErrorKind::Io, &["10.0.2.1:7000", "in use"]);
        Ok(())
    })
}

fn ipv6_is_dialled_in_every_spelling() -> Outcome {
    let mut hosts = hosts_with_token(2)?;
    if let Err(why) = ip(&mut hosts.server, "address add fd00:2::1/64 dev s2 nodad") {
        return skip(format!("there is no IPv6: {why:?}"));
    }
    ip(&mut hosts.server, "address add fe80::1/64 dev s2 nodad")?;
    ip(&mut hosts.client, "address add fd00:2::2/64 dev c2 nodad")?;
    ip(&mut hosts.client, "address add fe80::2/64 dev c2 nodad")?;
    restart(&mut hosts.server, &[TOKEN, ("net_devices", "s2")])?;
    for (any, port) in [("*", 7000), ("[::]", 7001)] {
        listen(&mut hosts.server, &format!("{any}:{port}"))?;
        let spellings = "[fd00:2::1] FD00:2:0::01 tcp://[fd00:2::1] [fe80::1%c2] fe80::1%c2 \
                         [fe80::1%25c2] [fe80::1] [::ffff:10.0.2.1] 10.0.2.1";
        for host in spellings.split(' ') {
            hosts.dial(&format!("{host}:{port}"))??;
        }
    }
    assert_eq!(listen(&mut hosts.server, "[fe80::1]:7002")?, "[fe80::1%s2]:7002");
    Ok(hosts.dial("[fe80::1%c2]:7002")??)
}

fn container_interfaces_do_not_crowd_out_the_real_one() -> Outcome {
    let mut hosts = Hosts::new(1)?;
    // Made again, the real interface comes last in the kernel's list.
    ip(&mut hosts.server, "link delete s1")?;
    hosts.server.call((), |_, ()| {
        let script = "for n in $(seq 40); do
            echo link add name br-$n up type veth peer name veth$n
            echo link set dev veth$n up
            echo address add 172.17.$n.1/24 dev br-$n
            [ $n != 1 ] || echo link add name services up type veth peer name spare
            echo address add 10.96.0.$n/32 dev services
        done | ip -batch -";
        assert!(Command::new("sh").args(["-c", script]).status()?.success());
        Ok(())
    })?;
    let pair = format!("link add name s1 up type veth peer name c1 netns {}", hosts.client.pid());
    ip(&mut hosts.server, &pair)?;
    ip(&mut hosts.server, "address add 10.0.1.1/24 dev s1")?;
    ip(&mut hosts.client, "address add 10.0.1.2/24 dev c1")?;
    ip(&mut hosts.client, "link set dev c1 up")?;
    restart(&mut hosts.client, &[])?;
    for devices in ["all", "^br-*,docker*,lo,se*"] {
        restart(&mut hosts.server, &[("net_devices", devices)])?;
        hosts.connect()??;
    }
    let open = hosts.server.call((), |_, ()| listening_ports())?;
    assert_eq!(Vec::from_iter(open.iter().map(|(host, _)| *host)), [[10, 0, 1, 1]]);
    Ok(())
}

fn chosen_ports_stay_in_their_range() -> Outcome {
    for wrong in ["0-5", "9-8", "1-65536", "many"] {
        let built = Context::builder().set("ports", wrong).build();
        assert_error(built, ErrorKind::Config, &["FERROLANE_PORTS", "20000-20100"]);
    }
    let mut hosts = hosts_with_token(2)?;
    restart(&mut hosts.server, &[TOKEN, ("net_devices", "^lo"), ("ports", "20000-20002")])?;
    hosts.connect()??;
    assert_eq!(listen(&mut hosts.server, "*:0")?, "0.0.0.0:20001");
    hosts.dial("10.0.2.1:20001")??;
    hosts.server.call((), |node, ()| {
        let last = node.context.worker()?;
        let open = listening_ports()?;
        assert_eq!(open.len(), 5, "{open:?}");
        assert!(open.iter().all(|(_, port)| (20000..=20002).contains(port)), "{open:?}");
        let words = ["FERROLANE_PORTS=20000-20002", "in use"];
        assert_error(node.context.worker(), ErrorKind::OutOfResources, &words);
        assert_error(node.worker.listen("*:0"), ErrorKind::OutOfResources, &words);
        drop(last);
        node.context.worker()?;

        // Two workers of one host that must use TCP meet at a port on loopback.
        let context = Context::builder().set("tls", "tcp").set("ports", "7000").build()?;
        let (one, other) = (context.worker()?, context.worker()?);
        let taken = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 7000))?;
        let refusal = one.connect(&other.address()).expect_err("the only port is taken");
        assert!(refusal.to_string().contains("FERROLANE_PORTS=7000"), "{refusal}");
        drop(taken);
        Ok(one.connect(&other.address()).map(drop)?)
    })
}
