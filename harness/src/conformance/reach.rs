//! `Iface::reach` and `Iface::connect`.

use ferrolane_uct::{MemoryType, MemoryTypes, Peer, Query, Reason, Scope, Uuid};

use super::{
    Reach, Subject,
    pair::{Pair, garbled},
};
use crate::{Outcome, fail};

pub(super) fn judges_reachability(subject: &Subject) -> Outcome {
    let Pair { mut near, far: _far, peer } = Pair::new(subject)?;
    let access = near.md.caps().access;
    let verdict = |peer: &Peer, scope, needs| {
        let verdict = near.iface.reach(&Query::new(peer, scope, needs));
        assert!(!verdict.as_ref().is_err_and(|refusal| refusal.message.is_empty()));
        verdict.map_err(|refusal| refusal.reason)
    };

    for scope in [Scope::Network, Scope::Device] {
        assert_eq!(verdict(&peer, scope, access), Ok(()));
        for missing in (MemoryTypes::all() - access).types() {
            let is_host = missing == MemoryType::Host;
            let reason = if is_host { Reason::NoHostMemory } else { Reason::Unsupported };
            assert_eq!(verdict(&peer, scope, access | missing.into()), Err(reason));
        }
    }

    let mut stranger = peer.clone();
    stranger.identity.process = Uuid::random()?;
    if subject.reach == Reach::Process {
        assert_eq!(verdict(&stranger, Scope::Network, access), Err(Reason::OtherProcess));
    }
    let mut foreigner = Peer::new(stranger.identity, stranger.address);
    foreigner.identity.host = Uuid::random()?;
    assert_eq!(verdict(&foreigner, Scope::Device, access), Err(Reason::OtherHost));
    if subject.reach != Reach::Network {
        assert_eq!(verdict(&foreigner, Scope::Network, access), Err(Reason::OtherHost));
    }

    // Any verdict on a damaged address will do, if it spoils nothing for the right one. Nothing is
    // connected to, since such an address may name somebody else.
    let cut = (0..peer.address.len()).map(|len| peer.address[..len].to_vec());
    for address in cut.chain(garbled(&peer.address)) {
        let mut damaged = peer.clone();
        damaged.address = address;
        let _ = verdict(&damaged, Scope::Network, access);
    }
    assert_eq!(verdict(&peer, Scope::Network, access), Ok(()));
    match near.iface.connect(&peer) {
        Err(refusal) if !near.md.caps().links.is_empty() => fail(refusal),
        _ => Ok(()),
    }
}
