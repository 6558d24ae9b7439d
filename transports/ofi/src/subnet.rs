//! The IP subnet of an adapter, by which it is paired with a peer's.

use std::net::IpAddr;

use nix::{ifaddrs::getifaddrs, sys::socket::SockaddrStorage};

/// Such as `10.0.1.0/24`, if `address` is a `sockaddr` of one of this host's interfaces.
pub(crate) fn of(address: &[u8]) -> Option<String> {
    let ip = ip_in(address)?;
    let interface = getifaddrs().ok()?.find(|it| it.address.and_then(ip_of) == Some(ip))?;
    let (network, bits) = match (ip, interface.netmask.and_then(ip_of)?) {
        (IpAddr::V4(ip), IpAddr::V4(mask)) => {
            (IpAddr::from(ip & mask), mask.to_bits().count_ones())
        }
        (IpAddr::V6(ip), IpAddr::V6(mask)) => {
            (IpAddr::from(ip & mask), mask.to_bits().count_ones())
        }
        _ => return None,
    };
    Some(format!("{network}/{bits}"))
}

/// The IP address of a `sockaddr`.
pub(crate) fn ip_in(address: &[u8]) -> Option<IpAddr> {
    match i32::from(u16::from_ne_bytes(*address.first_chunk()?)) {
        libc::AF_INET => Some(IpAddr::from(*address.get(4..)?.first_chunk::<4>()?)),
        libc::AF_INET6 => Some(IpAddr::from(*address.get(8..)?.first_chunk::<16>()?)),
        _ => None,
    }
}

fn ip_of(address: SockaddrStorage) -> Option<IpAddr> {
    let v4 = address.as_sockaddr_in().map(|it| it.ip().into());
    v4.or(address.as_sockaddr_in6().map(|it| it.ip().into()))
}

#[test]
fn loopback_has_its_subnet() {
    let address =
        |family: i32, ip: [u8; 4]| [&(family as u16).to_ne_bytes()[..], &[0; 2], &ip].concat();
    assert_eq!(of(&address(libc::AF_INET, [127, 0, 0, 1])).as_deref(), Some("127.0.0.0/8"));
    assert_eq!(of(&address(libc::AF_INET6, [127, 0, 0, 1])), None);
    assert_eq!(of(&[]), None);
}
