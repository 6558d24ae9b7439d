//! The state of one connection.

use std::{os::fd::OwnedFd, sync::Arc};

use foldhash::HashSet;

use super::{
    closing::{Activity, Closing},
    credit::{ReceiveCredit, SendCredit},
    lanes::Network,
    order::Order,
};
use crate::{
    MemoryType, Operation, Refusal, Result, WaitsFor,
    base::{RequestId, Space, TransportId},
    lane::{DirectPath, Ifaces, Lane},
    memory::{Domains, StagingPool},
    request::{About, ConnectionCounters, Done, Link, Outcome, Requests, Subject, UserOperation},
    select::{Job, Purpose, Sharing, SharingMode, Table, Topology, UsedPath, plans},
    sys::{Remote, Watched},
    uct::{Endpoint, Identity, MemoryTypes, NetworkLink, Peer},
    wire::{Control, Delivery, out_of_turn},
};

/// One transport on one connection.
#[derive(Default)]
pub(super) struct RemoteTransport {
    /// The peer as this transport sees it, if the peer offers the transport.
    pub peer: Option<Peer>,
    pub endpoint: Option<Box<dyn Endpoint>>,
}

pub(crate) struct Connection {
    pub link: Arc<Link>,
    pub identity: Identity,
    pub remote: Remote,
    pub network: Box<Network>,
    pub topology: Topology,
    pub lane: Lane,
    pub closing: Closing,
    pub order: Order,
    pub send_credit: SendCredit,
    pub sharing: Sharing,
    pub staging: StagingPool,
    pub long_staging: StagingPool,
    pub counters: ConnectionCounters,
    /// How many of our puts, gets, copies and atomics the peer has not replied to.
    pub unanswered: usize,
    /// The peer has asked us to copy to or from a region of device memory, since it could not.
    pub has_needed_our_device: bool,
    pub(super) receive_credit: ReceiveCredit,
    pub(super) control: Option<Control>,
    /// The peer's pidfd, until it has exited.
    pub(super) exit: Option<Watched<OwnedFd>>,
    /// It is among the connections that each poll looks at.
    pub(super) is_polled: bool,
    /// The requests that wait for its end.
    pub(super) waiting: HashSet<RequestId>,
    /// How many of our `CONFIRM`s the peer has not answered.
    pub(super) unconfirmed: usize,
    /// The paths of each job, before any key has been refused.
    pub(super) tables: Vec<(Job, Arc<Table>)>,
    pub(super) transports: Vec<RemoteTransport>,
    /// Our id for each of the peer's transports.
    pub(super) peers_transports: Vec<Option<u8>>,
    pub(super) descriptions: Descriptions,
}

/// Counts the descriptions of a worker's transports that the two sides have asked each other for.
#[derive(Default)]
pub(super) struct Descriptions {
    pub asked: u64,
    pub received: u64,
    pub owed: usize,
}

/// Prices and ranks the paths of a job.
pub(crate) fn rank_paths(domains: &Domains, topology: &Topology, job: Job) -> Table {
    let copiers = domains.copiers(MemoryTypes::from(job.local) | job.remote.into());
    let mut plans = plans::list(topology, &copiers, job);
    plans.shrink_to_fit();
    let table = Table::new(plans, domains.config.forced);
    if job.purpose != Purpose::Send || !job.local.is_host() || job.remote.is_host() {
        return table;
    }
    // A sender cannot know the memory of the receive, and takes it to be the host's.
    table.eager_as_in(&rank_paths(domains, topology, Job { remote: MemoryType::Host, ..job }))
}

impl Connection {
    #[inline(always)]
    pub(crate) fn require_open(&self) -> Result<()> {
        self.closing.refusal().map_or(Ok(()), |error| Err(error.clone()))
    }

    #[inline]
    pub(crate) fn has_ended(&self) -> bool {
        self.link.end.get().is_some()
    }

    /// Whether we will be told when the peer's process exits.
    pub(crate) fn awaits_exit(&self) -> bool {
        self.exit.is_some()
    }

    /// Whether the kernel is still taking the peer's process apart, and its work on GPUs with it.
    pub(crate) fn is_exiting(&self) -> bool {
        const PF_EXITING: u32 = 4;
        let (Some(_), None, Remote::Unix { pid: Some(pid), .. }) =
            (&self.exit, &self.control, self.remote)
        else {
            return false;
        };
        let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
        // The flags are the seventh field after the command's name, which may hold anything.
        let stat = String::from_utf8_lossy(&stat);
        let flags = stat.rsplit(") ").next().and_then(|rest| rest.split(' ').nth(6)?.parse().ok());
        flags.is_some_and(|flags: u32| flags & PF_EXITING != 0)
    }

    /// Whether the peer has answered this many requests for a description.
    pub(crate) fn is_described(&self, asked: u64) -> bool {
        self.descriptions.received >= asked
    }

    /// Our id for a transport that the peer has named by its own.
    pub(crate) fn transport_from_peer(&self, theirs: usize) -> Option<u8> {
        *self.peers_transports.get(theirs)?
    }

    pub(crate) fn peer_as_seen_by(&self, transport: TransportId) -> Option<&Peer> {
        self.transports[transport].peer.as_ref()
    }

    /// The table of a job. All of a peer's regions share it, so that it stays in the CPU's cache.
    pub(crate) fn table(&mut self, domains: &Domains, job: Job) -> Arc<Table> {
        if let Some((_, table)) = self.tables.iter().find(|(known, _)| *known == job) {
            return table.clone();
        }
        let is_final = domains.knows_copier(job.local) && domains.knows_copier(job.remote);
        let table = Arc::new(rank_paths(domains, &self.topology, job));
        self.tables.extend(is_final.then(|| (job, table.clone())));
        table
    }

    /// Whether the peer may make our copies within a device that it uses too.
    pub(crate) fn may_share_device(&self, domains: &Domains) -> bool {
        let config = &domains.config;
        config.sharing != SharingMode::Own
            && config.forced.is_none()
            && self.identity != domains.identity
    }

    /// The endpoint on which this path's operations are posted.
    #[inline(always)]
    pub(crate) fn endpoint<'a>(
        &'a mut self,
        ifaces: &'a mut Ifaces,
        path: &DirectPath,
    ) -> Option<&'a mut Box<dyn Endpoint>> {
        match path.to_self {
            true => ifaces.endpoint_to_self(path.transport),
            false => self.transports[path.transport].endpoint.as_mut(),
        }
    }

    /// Opens the transport's endpoint to the peer, unless it is open.
    pub(crate) fn connect(
        &mut self,
        ifaces: &mut Ifaces,
        transport: TransportId,
    ) -> Result<(), Refusal> {
        if let RemoteTransport { endpoint: endpoint @ None, peer: Some(peer) } =
            &mut self.transports[transport]
        {
            *endpoint = Some(ifaces.get_mut(transport)?.connect(peer)?);
            ifaces.activate(transport);
        }
        Ok(())
    }

    /// An operation that had no path counts for the transport of the connection's messages.
    #[cold]
    pub(crate) fn count_error(&mut self, path: Option<UsedPath>) {
        self.counters.errors[path.map_or(self.topology.carrier, |path| path.transport.into())] += 1;
    }

    /// Its counters, with the messages that have come.
    pub(crate) fn all_counters(&self) -> ConnectionCounters {
        let mut counters = self.counters.clone();
        for space in [Space::Tagged, Space::Active(0), Space::Notifications] {
            counters.count_inbound(Operation::sending(space), self.receive_credit.traffic(space));
        }
        counters.count_links(&self.lane.links());
        let endpoints = self.transports.iter().filter_map(|it| it.endpoint.as_ref());
        endpoints.for_each(|endpoint| counters.count_links(&endpoint.links()));
        counters
    }

    /// Drops its endpoints, and keeps what their links have counted.
    pub(super) fn drop_endpoints(&mut self) {
        for endpoint in self.transports.iter_mut().filter_map(|it| it.endpoint.take()) {
            let mut links = endpoint.links();
            links.iter_mut().for_each(|link| link.sockets = 0);
            self.counters.count_links(&links);
        }
    }

    /// The links of its messages, and then those of the adapters that reach the peer.
    pub(crate) fn links(&self, ifaces: &Ifaces) -> Vec<NetworkLink> {
        let of_adapters = self.transports.iter().enumerate().filter_map(|(transport, it)| {
            self.topology.transports[transport].reaches(MemoryTypes::HOST).ok()?;
            Some(ifaces.get(transport).ok()?.links(it.peer.as_ref()?))
        });
        self.lane.links().into_iter().map(|count| count.link).chain(of_adapters.flatten()).collect()
    }

    /// Opens the request of a put, a get or an atomic, for which flushes and a close now wait.
    pub(crate) fn admit(
        &mut self,
        requests: &mut Requests,
        about: About,
        subject: Subject,
    ) -> UserOperation {
        UserOperation {
            conn: self.link.id,
            epoch: self.order.admit(),
            request: requests.open(about, subject),
        }
    }

    /// Ends an operation that a transport or a stream has done by itself. A copy into a dead peer's
    /// mapping succeeds, so the connection's end overrules the result.
    #[inline(always)]
    pub(crate) fn end_one_sided(
        &mut self,
        requests: &mut Requests,
        (operation, path): (UserOperation, Option<UsedPath>),
        result: Result<Done>,
    ) {
        let result = self.link.end.get().cloned().map_or(result, Err);
        if result.is_err() {
            self.count_error(path);
        }
        self.end_operation(requests, operation, result);
    }

    /// Ends a user's put, get or atomic. The caller has counted its error, if it has one.
    #[inline(always)]
    pub(crate) fn end_operation(
        &mut self,
        requests: &mut Requests,
        operation: UserOperation,
        result: Result<Done>,
    ) {
        let UserOperation { epoch, request, .. } = operation;
        match result {
            Ok(done) => {
                self.counters.count(done.path, done.bytes);
                requests.complete(request, Ok(Outcome::Word(done.value)));
            }
            Err(error) => {
                let has_handle = requests.fail_ordered(operation, error.clone());
                self.order.note((epoch, has_handle.then_some(request)), error);
            }
        }
        self.leave(requests, epoch, 1);
    }

    /// Ends puts or gets of one epoch that have succeeded as one transfer.
    pub(crate) fn end_together(
        &mut self,
        requests: &mut Requests,
        epoch: u64,
        members: impl ExactSizeIterator<Item = RequestId>,
        done: Done,
    ) {
        let count = members.len();
        self.counters.count_many(done.path, count, done.bytes);
        requests.complete_all(members);
        self.leave(requests, epoch, count);
    }

    #[inline(always)]
    fn leave(&mut self, requests: &mut Requests, epoch: u64, count: usize) {
        if self.order.leave(epoch, count) {
            self.order.retire(requests, self.link.end.get());
        }
    }

    pub(super) fn flush(&mut self, requests: &mut Requests) -> RequestId {
        let about = About::new(Operation::Flush, WaitsFor::Earlier, Some(self.link.peer));
        let request = requests.open(about, Subject::Other);
        self.order.note_replays();
        self.order.end_epoch(Some(request));
        self.order.retire(requests, self.link.end.get());
        request
    }

    /// Completes `activity`, which has what the higher layers know, with what this one does.
    pub(crate) fn activity(&self, activity: Activity) -> Activity {
        Activity {
            has_operations: !self.order.is_idle(),
            has_queued_packets: !self.lane.queue.is_empty(),
            has_queued_frames: self.control.as_ref().is_some_and(|control| !control.is_flushed()),
            ..activity
        }
    }

    pub(crate) fn drop_control(&mut self) {
        self.control = None;
    }

    /// The next control frame. Unless `may_read`, only what has left the socket already counts.
    pub(crate) fn next_frame(&mut self, may_read: bool) -> Result<Option<Delivery>> {
        let Some(control) = &mut self.control else { return Ok(None) };
        if may_read { control.receive() } else { control.buffered() }
    }

    pub(crate) fn on_confirmed(&mut self) -> Result<()> {
        self.unconfirmed = self.unconfirmed.checked_sub(1).ok_or_else(out_of_turn)?;
        Ok(())
    }

    pub(crate) fn awaits_confirmation(&self) -> bool {
        self.unconfirmed > 0 && !self.closing.is_broken()
    }

    /// Whether the peer may lack a message whose send had succeeded when we asked it to confirm.
    /// With `all`, replies and unfinished sends count too.
    pub(crate) fn may_lack_messages(&mut self, all: bool) -> bool {
        self.awaits_confirmation()
            && match all {
                true => !(self.lane.has_delivered() && self.lane.queue.is_empty()),
                false => !self.lane.has_delivered() && self.send_credit.is_any_used(),
            }
    }
}
