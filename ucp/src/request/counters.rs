//! What has really happened, beside what `explain` predicts.

use serde::Serialize;

use super::pending::Operation;
use crate::{Protocol, memory::Domains, select::UsedPath, uct::LinkCount};

/// The puts, gets, atomics and sends that were started on one endpoint, and what its peer has sent.
/// Notifications count only as they come.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// Those that ended well, by what carried them.
    pub paths: Vec<PathCount>,
    /// How many took a slower path because a direct one was refused, receives included.
    pub fallbacks: u64,
    /// How many failed.
    pub errors: u64,
    /// The same two by transport, for those that have any.
    pub troubles: Vec<TroubleCount>,
    /// How many copies within a shared GPU were handed to the peer, not claimed in time, and made
    /// here after all. Receives are included.
    pub taken_back: u64,
    /// What the peer has started, for the kinds that have any.
    pub inbound: Vec<InboundCount>,
    /// What each network link and each pair of RDMA adapters has carried.
    pub links: Vec<LinkCount>,
}

/// The messages of one kind that have come, or the puts, gets or atomics that this worker has served.
///
/// What a peer copies by itself, through a mapping or the kernel or an adapter, passes this worker
/// by. Only that peer counts it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct InboundCount {
    /// What the peer has called.
    pub operation: Operation,
    /// How many. A long put or get counts once for each of its fragments.
    pub operations: u64,
    /// Their bytes, headers included. A message counts when it is announced.
    pub bytes: u64,
}

/// What has gone wrong with one transport.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TroubleCount {
    /// The transport.
    pub transport: String,
    /// How many operations fell back because it was refused.
    pub fallbacks: u64,
    /// How many failed on it. Sends, and operations that had no path yet, count for the transport
    /// of the connection's messages.
    pub errors: u64,
}

/// What one protocol has carried over one transport.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PathCount {
    /// The transport that carried the bytes between the processes.
    pub transport: String,
    /// How it did so.
    pub protocol: Protocol,
    /// How many operations; a list is one.
    pub operations: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// A worker's connections.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct WorkerCounters {
    /// How many there are now.
    pub connections: u64,
    /// How many were dropped for a wrong, late or unfinished handshake, or a malformed frame.
    pub dropped_connections: u64,
}

const INBOUND: [Operation; 6] = {
    use Operation::*;
    [Put, Get, Atomic, Send, AmSend, Notify]
};

/// [`Counters`] as a connection keeps them.
#[derive(Clone)]
pub(crate) struct ConnectionCounters {
    /// Operations and bytes, by transport and protocol.
    paths: Vec<[(u64, u64); Protocol::ALL.len()]>,
    /// These two by transport.
    pub fallbacks: Vec<u64>,
    pub errors: Vec<u64>,
    pub taken_back: u64,
    /// Operations and bytes, in the order of [`INBOUND`].
    inbound: [(u64, u64); INBOUND.len()],
    links: Vec<LinkCount>,
}

fn add(sum: &mut (u64, u64), (operations, bytes): (u64, u64)) {
    *sum = (sum.0 + operations, sum.1.wrapping_add(bytes));
}

impl ConnectionCounters {
    pub(crate) fn new(transports: usize) -> Self {
        Self {
            paths: vec![Default::default(); transports],
            fallbacks: vec![0; transports],
            errors: vec![0; transports],
            taken_back: 0,
            inbound: Default::default(),
            links: Vec::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn count(&mut self, path: Option<UsedPath>, bytes: usize) {
        self.count_many(path, 1, bytes);
    }

    #[inline(always)]
    pub(crate) fn count_many(&mut self, path: Option<UsedPath>, operations: usize, bytes: usize) {
        if let Some(UsedPath { transport, protocol }) = path {
            let count = &mut self.paths[usize::from(transport)][protocol as usize];
            *count = (count.0 + operations as u64, count.1.wrapping_add(bytes as u64));
        }
    }

    /// Adds operations and bytes.
    #[inline]
    pub(crate) fn count_inbound(&mut self, operation: Operation, counts: (u64, u64)) {
        if let Some(kind) = INBOUND.iter().position(|&it| it == operation) {
            add(&mut self.inbound[kind], counts);
        }
    }

    pub(crate) fn count_links(&mut self, links: &[LinkCount]) {
        for count in links {
            match self.links.iter_mut().find(|sum| sum.link == count.link) {
                Some(sum) => {
                    (sum.sockets, sum.failures) =
                        (sum.sockets + count.sockets, sum.failures + count.failures);
                    (sum.sent, sum.received) =
                        (sum.sent + count.sent, sum.received + count.received);
                }
                None => self.links.push(count.clone()),
            }
        }
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.count_links(&other.links);
        let ours = self.paths.iter_mut().flatten().chain(&mut self.inbound);
        let theirs = other.paths.iter().flatten().chain(&other.inbound);
        ours.zip(theirs).for_each(|(sum, &counts)| add(sum, counts));
        let ours = self.fallbacks.iter_mut().chain(&mut self.errors);
        ours.zip(other.fallbacks.iter().chain(&other.errors)).for_each(|(sum, it)| *sum += it);
        self.taken_back += other.taken_back;
    }

    pub(crate) fn read(&self, domains: &Domains) -> Counters {
        let paths = domains.transports.iter().zip(&self.paths).flat_map(|(domain, counts)| {
            let used = Protocol::ALL.into_iter().zip(counts).filter(|(_, count)| count.0 > 0);
            used.map(|(protocol, &(operations, bytes))| PathCount {
                transport: domain.name.to_string(),
                protocol,
                operations,
                bytes,
            })
        });
        let troubles = domains.transports.iter().zip(self.fallbacks.iter().zip(&self.errors));
        let troubles = troubles.filter(|(_, counts)| *counts != (&0, &0)).map(
            |(domain, (&fallbacks, &errors))| TroubleCount {
                transport: domain.name.to_string(),
                fallbacks,
                errors,
            },
        );
        let (fallbacks, errors) = (self.fallbacks.iter().sum(), self.errors.iter().sum());
        let inbound = INBOUND.into_iter().zip(self.inbound).filter(|(_, counts)| counts.0 > 0);
        let inbound = inbound.map(|(operation, (operations, bytes))| InboundCount {
            operation,
            operations,
            bytes,
        });
        Counters {
            inbound: inbound.collect(),
            links: self.links.clone(),
            paths: paths.collect(),
            fallbacks,
            errors,
            troubles: troubles.collect(),
            taken_back: self.taken_back,
        }
    }
}
