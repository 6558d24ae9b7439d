//! An iface's address, and which of our adapters reaches which of a peer's.

use ferrolane_uct::{Reason, Refusal};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// Begins each address and ticket, and changes with their format and that of packets.
const FORMAT: &[u8] = b"ofi/2";
/// No host has more adapters.
const MAX_RAILS: usize = 256;

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, FORMAT.to_vec()).unwrap_or_default()
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    postcard::from_bytes(bytes.strip_prefix(FORMAT)?).ok()
}

pub(crate) fn damaged(what: &str) -> Refusal {
    Refusal::new(Reason::Failed, format!("the {what} is damaged, or from another version"))
}

/// An iface's port on one adapter.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Rail {
    pub name: Vec<u8>,
    pub format: u32,
    /// Its IP subnet, or else the provider's name for its network.
    pub network: String,
    /// It reaches only its own network namespace.
    pub is_local: bool,
    pub gb_s: f64,
    pub beacon: RemoteByte,
}

/// A byte that a peer's adapter lets us read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct RemoteByte {
    pub address: u64,
    pub key: u64,
}

/// An iface's address. It travels only between peers that have proved themselves.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct IfaceAddress {
    /// Every packet for this iface must show it.
    pub secret: u64,
    pub provider: String,
    /// Names its network namespace on its host.
    pub namespace: u64,
    pub rails: Vec<Rail>,
}

/// A pair of adapters, by their numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Route {
    pub ours: usize,
    pub theirs: usize,
}

impl IfaceAddress {
    pub(crate) fn read(address: &[u8]) -> Result<Self, Refusal> {
        let address = decode::<Self>(address).filter(|address| address.rails.len() <= MAX_RAILS);
        address.ok_or_else(|| damaged("peer's address"))
    }

    /// The pairs that can talk, at least one, the best for host memory first.
    pub(crate) fn routes(&self, peer: &Self, same_host: bool) -> Result<Vec<Route>, Refusal> {
        if self.provider != peer.provider {
            let message =
                format!("we use provider {}, and the peer {}", self.provider, peer.provider);
            return Err(Refusal::new(Reason::NotOnPeer, message)
                .with_remedy("use one libfabric and one FERROLANE_OFI_PROVIDER on both sides"));
        }
        let shares_loopback = same_host && self.namespace == peer.namespace;
        let rails = |route: &Route| (&self.rails[route.ours], &peer.rails[route.theirs]);
        let pairs = (0..self.rails.len())
            .flat_map(|ours| (0..peer.rails.len()).map(move |theirs| Route { ours, theirs }));
        let possible = pairs.filter(|route| {
            let (a, b) = rails(route);
            a.format == b.format && a.is_local == b.is_local && (shares_loopback || !a.is_local)
        });
        // Different subnets may have a router between them, so they are the last resort.
        let (near, routed): (Vec<_>, Vec<_>) =
            possible.partition(|it| rails(it).0.network == rails(it).1.network);
        let mut routes = if near.is_empty() { routed } else { near };
        // Equal numbers tend to share a switch. Workers start at random, to spread the load.
        let turn = |route: &Route| (route.ours + self.secret as u16 as usize) % self.rails.len();
        routes.sort_by_key(|route| (route.ours != route.theirs, turn(route)));
        let rate = |route: &Route| rails(route).0.gb_s.min(rails(route).1.gb_s);
        routes.sort_by(|a, b| rate(b).total_cmp(&rate(a)));
        if routes.is_empty() {
            return Err(Refusal::new(
                Reason::OtherHost,
                "none of our devices reaches one of the peer's",
            )
            .with_remedy("set FERROLANE_OFI_DEVICES on both sides"));
        }
        Ok(routes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(rails: &[(&str, f64)]) -> IfaceAddress {
        let rail = |&(fabric, gb_s): &(&str, f64)| Rail {
            name: Vec::new(),
            format: 2,
            network: fabric.into(),
            is_local: fabric == "lo",
            gb_s,
            beacon: RemoteByte::default(),
        };
        IfaceAddress {
            secret: 0,
            provider: "verbs".into(),
            namespace: 1,
            rails: rails.iter().map(rail).collect(),
        }
    }

    fn pairs(
        ours: &IfaceAddress,
        theirs: &IfaceAddress,
        same_host: bool,
    ) -> Result<Vec<(usize, usize)>, Reason> {
        let routes = ours.routes(theirs, same_host).map_err(|refusal| refusal.reason)?;
        Ok(routes.iter().map(|route| (route.ours, route.theirs)).collect())
    }

    #[test]
    fn loopback_reaches_only_its_own_namespace() {
        let ours = address(&[("lo", 3.0)]);
        assert_eq!(pairs(&ours, &ours, true), Ok(vec![(0, 0)]));
        assert_eq!(pairs(&ours, &ours, false), Err(Reason::OtherHost));
        assert_eq!(
            pairs(&ours, &IfaceAddress { namespace: 2, ..ours.clone() }, true),
            Err(Reason::OtherHost)
        );
        assert_eq!(pairs(&ours, &address(&[("a", 3.0)]), true), Err(Reason::OtherHost));
    }

    #[test]
    fn adapters_pair_up_by_subnet_and_then_by_rate() {
        let ours = address(&[("a", 10.0), ("b", 40.0)]);
        assert_eq!(
            pairs(&ours, &address(&[("b", 40.0), ("a", 40.0)]), false),
            Ok(vec![(1, 0), (0, 1)])
        );
        assert_eq!(pairs(&ours, &address(&[("c", 40.0)]), false), Ok(vec![(1, 0), (0, 0)]));
        let other = IfaceAddress { provider: "efa".into(), ..ours.clone() };
        assert_eq!(pairs(&ours, &other, false), Err(Reason::NotOnPeer));
    }
}
