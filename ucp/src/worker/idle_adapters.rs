//! Tells the user when payload goes to another host over a socket, beside an RDMA adapter.

use std::sync::atomic::Ordering::Relaxed;

use ferrolane_topology::live;

use crate::{
    MemoryType::Host,
    Reason,
    memory::{Domains, RDMA},
    peer::Connection,
};

/// The warning for a new connection. A context gives at most one.
pub(super) fn warning(domains: &Domains, conn: &Connection) -> Option<String> {
    let (transports, carrier) = (&conn.topology.transports, conn.topology.carrier);
    // Whoever leaves the transport out has chosen the socket.
    let rdma = domains.transport_named(RDMA).filter(|&at| domains.transports[at].usage.payload)?;
    let refusal = transports[rdma].reaches(Host).err()?;
    if conn.identity.host == domains.identity.host
        || !conn.topology.messages.needs_socket
        || conn.network.terms.refuses_plain
        || transports.iter().any(|it| !it.caps.nics.is_empty() && it.reaches(Host).is_ok())
        || domains.has_looked_for_adapters.swap(true, Relaxed)
    {
        return None;
    }
    let adapters = Some(live::active_adapters()).filter(|it| !it.is_empty())?.join(", ");
    let hint =
        if refusal.reason == Reason::NotOnPeer { "; see `ferrolane info` there" } else { "" };
    Some(format!(
        "data for {} goes over {} although this host has RDMA ({adapters}), since {RDMA} cannot be \
         used: {refusal}{hint}. FERROLANE_TLS=^{RDMA} turns this warning off",
        conn.link.name, transports[carrier].name
    ))
}
