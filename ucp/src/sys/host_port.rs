//! `HOST:PORT` in the ways that people write it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs};

use nix::{net::if_::if_nametoindex, unistd::gethostname};

use super::interfaces;

const SCHEME: &str = "tcp://";
/// What Debian's installer writes into `/etc/hosts` for the host's own name.
const OWN_NAME_IP: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 0, 1, 1));

enum Host<'a> {
    /// `*`, or nothing.
    Any,
    Localhost,
    /// An address, with the zone that may follow one of IPv6.
    Ip(IpAddr, Option<&'a str>),
    Name(&'a str),
}

pub(super) struct HostPort<'a> {
    host: Host<'a>,
    port: u16,
}

impl<'a> HostPort<'a> {
    /// The port is what follows the last colon, so IPv6 needs no brackets.
    pub(super) fn parse(text: &'a str) -> Result<Self, String> {
        let text = match text.trim().split_at_checked(SCHEME.len()) {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case(SCHEME) => rest,
            _ if text.contains("://") => return Err(format!("the only scheme is {SCHEME}")),
            _ => text.trim(),
        };
        let (host, port) =
            text.rsplit_once(':').filter(|_| !text.ends_with(']')).ok_or("it has no port")?;
        let host = host.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(host);
        let (ip, zone) = host.split_once('%').map_or((host, None), |(ip, zone)| (ip, Some(zone)));
        let host = match ip.parse::<IpAddr>() {
            Ok(ip) if ip.is_ipv6() || zone.is_none() => Host::Ip(ip.to_canonical(), zone),
            _ if matches!(host, "" | "*") => Host::Any,
            _ if host.eq_ignore_ascii_case("localhost") => Host::Localhost,
            _ if host.contains([':', '[', ']', '%']) => {
                return Err("write an IPv6 address and its port as in `[fd00::1]:7000`".into());
            }
            _ => Host::Name(host),
        };
        let port = port.parse().map_err(|_| format!("`{port}` is no port from 0 to 65535"))?;
        Ok(Self { host, port })
    }

    pub(super) fn needs_lookup(&self) -> bool {
        matches!(self.host, Host::Name(_))
    }

    /// Its addresses, each once. This may ask a name server.
    pub(super) fn resolve(&self) -> Result<Vec<SocketAddr>, String> {
        let at = |ip: IpAddr| SocketAddr::new(ip, self.port);
        let on_link = |ip, index| SocketAddrV6::new(ip, self.port, 0, index).into();
        let mut found = match self.host {
            Host::Any => every_interface(self.port),
            Host::Localhost => vec![at(Ipv4Addr::LOCALHOST.into()), at(Ipv6Addr::LOCALHOST.into())],
            Host::Ip(IpAddr::V6(ip), Some(zone)) => vec![on_link(ip, interface_index(zone)?)],
            Host::Ip(ip, _) => vec![at(ip)],
            Host::Name(name) => {
                (name, self.port).to_socket_addrs().map_err(|cause| cause.to_string())?.collect()
            }
        };
        // A link-local address with no zone may be on any link.
        for address in std::mem::take(&mut found) {
            match address {
                SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => {
                    let links = interfaces::link_local_zones().map_err(|it| it.to_string())?;
                    found.extend(links.into_iter().map(|index| on_link(*v6.ip(), index)));
                }
                _ if found.contains(&address) => {}
                _ => found.push(address),
            }
        }
        Ok(found)
    }
}

pub(crate) fn every_interface(port: u16) -> Vec<SocketAddr> {
    vec![(Ipv4Addr::UNSPECIFIED, port).into(), (Ipv6Addr::UNSPECIFIED, port).into()]
}

/// The name in `HOST:PORT`, if it is this host's own and has resolved to loopback. Other hosts
/// resolve such a name to an address that we do not know.
pub(crate) fn own_name_on_loopback<'a>(text: &'a str, resolved: &[SocketAddr]) -> Option<&'a str> {
    let Host::Name(name) = HostPort::parse(text).ok()?.host else { return None };
    let label = |name: &str| name.split('.').next().unwrap_or_default().to_lowercase();
    let is_own = label(name) != "localhost"
        && gethostname().is_ok_and(|own| label(&own.to_string_lossy()) == label(name));
    let stands_in = |ip: IpAddr| ip == OWN_NAME_IP || (is_own && ip.is_loopback());
    resolved.iter().any(|address| stands_in(address.ip())).then_some(name)
}

/// A zone is an interface's name or number. In a URL its `%` is written `%25`.
fn interface_index(zone: &str) -> Result<u32, String> {
    let named = if_nametoindex(zone).ok().or_else(|| if_nametoindex(zone.strip_prefix("25")?).ok());
    named.or(zone.parse().ok()).ok_or_else(|| format!("there is no network interface `{zone}`"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(text: &str) -> Result<String, String> {
        let found = HostPort::parse(text)?.resolve()?;
        Ok(Vec::from_iter(found.iter().map(SocketAddr::to_string)).join(" "))
    }

    #[test]
    fn every_spelling_is_read() {
        for (texts, expected) in [
            ("[::1]:70 ::1:70 tcp://[::1]:70 TCP://::1:70 [0:0:0:0:0:0:0:1]:70", "[::1]:70"),
            ("[FD00:0::00A]:70 fd00::a:70 fd00:0:0:0:0:0:0:a:70", "[fd00::a]:70"),
            ("[fe80::1%lo]:70 fe80::1%lo:70 [fe80::1%25lo]:70 [fe80::1%1]:70", "[fe80::1%1]:70"),
            ("[::ffff:10.0.0.1]:70 ::ffff:a00:1:70 [10.0.0.1]:70", "10.0.0.1:70"),
            ("[::]:70 :::70", "[::]:70"),
            ("*:70 :70 tcp://*:70", "0.0.0.0:70 [::]:70"),
            ("localhost:70 [LocalHost]:70", "127.0.0.1:70 [::1]:70"),
        ] {
            for text in texts.split(' ') {
                assert_eq!(resolve(text).as_deref(), Ok(expected), "{text}");
            }
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, words) in [
            ("[::1]", "no port"),
            ("node1", "no port"),
            ("fd00::1", "[fd00::1]:7000"),
            ("[::1:70", "[fd00::1]:7000"),
            ("[::1]:65536", "`65536` is no port"),
            ("[fe80::1%nowhere9]:70", "no network interface `nowhere9`"),
            ("http://node1:70", "only scheme is tcp://"),
        ] {
            assert!(resolve(text).unwrap_err().contains(words), "{text}");
        }
    }
}
