//! How the engine's work grows. These count steps, and time nothing.

use std::{
    collections::HashSet,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use zerocopy::IntoBytes;

use super::{engine::Armed, lock::Locked};
use crate::{
    Access, Buffer, Context, Endpoint, Error, ErrorKind, MemoryType, Piece, Reason, Refusal,
    Region, RemoteRegion, Request, Slice, Worker,
    keys::RouteQuery,
    lane::Sent,
    select::{Job, Purpose, Route, Way},
    sys::{FdKind, WakeFds},
    transfer::Io,
    uct::HostSpan,
    wire::{RequestHeader, kind},
};

const REGIONS: usize = 100;
const CONNECTIONS: usize = 24;

/// Each has a context, and so threads, of its own.
fn worker() -> Worker {
    Context::builder().ignore_environment().set("tls", "shm").build().unwrap().worker().unwrap()
}

fn engine(worker: &Worker) -> Locked<'_> {
    worker.shared.lock().unwrap()
}

fn bytes(worker: &Worker, len: usize) -> Buffer {
    worker.context().alloc(MemoryType::Host, len).unwrap()
}

/// Regions of one byte each in one allocation, all imported and none used yet.
struct Imports {
    _owner: Worker,
    importer: Worker,
    endpoint: Endpoint,
    pool: Buffer,
    regions: Vec<Region>,
    remotes: Vec<RemoteRegion>,
}

impl Imports {
    fn new() -> Self {
        let (owner, importer) = (worker(), worker());
        let (endpoint, pool) =
            (importer.connect(&owner.address()).unwrap(), bytes(&owner, REGIONS));
        let expose = |at| owner.expose(pool.slice(at, 1), Access::ReadWrite).unwrap();
        let regions = Vec::from_iter((0..REGIONS).map(expose));
        let remotes =
            regions.iter().map(|region| endpoint.import(&region.key()).unwrap()).collect();
        Self { _owner: owner, importer, endpoint, pool, regions, remotes }
    }

    /// Puts a 1 into each. None can be mapped until the sender is dropped.
    fn park_puts(&self) -> (Vec<Request>, mpsc::Sender<()>) {
        let (release, wait) = mpsc::channel();
        self.importer.context().domains.background.run(move || _ = wait.recv());
        let one = self.importer.context().adopt(vec![1]);
        let puts = self.remotes.iter().map(|remote| self.endpoint.put(&one, remote).unwrap());
        (puts.collect(), release)
    }
}

#[test]
fn indices_reach_only_the_region_that_they_name() {
    // Block 0 is the region's one byte, which has other regions' on both sides.
    for (stride, index, is_inside) in [
        (1, 0, true),
        (0, u32::MAX, true),
        (1, 1, false),
        (usize::MAX, 1, false),
        (1 << 63, 2, false),
    ] {
        let imports = Imports::new();
        let before = imports.pool.to_vec().unwrap();
        {
            let Io { peers, keys, .. } = &mut engine(&imports.importer).io;
            let (conn, region) = (keys.leases[5].conn, keys.leases[5].region.unwrap().id);
            let ask = RequestHeader { kind: kind::PUT, region, ..RequestHeader::default() };
            peers.send_header(
                conn,
                &[&[kind::INDICES], stride.as_bytes(), index.as_bytes()].concat(),
            );
            static BYTE: u8 = 7;
            let payload = [HostSpan { address: &raw const BYTE as usize, len: 1 }];
            let header = [ask.as_bytes(), Piece::new(0, 1).as_bytes()].concat();
            peers.send_packet(conn, &header, &payload, || Sent::NOTHING);
        }
        // Nobody here has asked for the reply, so it ends the connection.
        while imports.endpoint.status().is_ok() {
            thread::yield_now();
        }
        let changed =
            before.iter().zip(imports.pool.to_vec().unwrap()).filter(|(old, new)| *old != new);
        assert_eq!(changed.count(), usize::from(is_inside), "{stride}, {index}");
    }
}

#[test]
fn a_finished_mapping_wakes_only_its_own_tasks() {
    let imports = Imports::new();
    let (puts, release) = imports.park_puts();
    drop(release);
    puts.into_iter().for_each(|put| put.wait().unwrap());
    assert_eq!(imports.pool.to_vec().unwrap(), [1; REGIONS]);
    let engine = engine(&imports.importer);
    assert_eq!(engine.io.tasks.steps.take(), 2 * REGIONS);
    assert!(!engine.io.tasks.any_parked());
}

#[test]
fn revocations_that_come_together_take_one_pass_over_the_tasks() {
    let mut imports = Imports::new();
    let (puts, release) = imports.park_puts();
    let busy = engine(&imports.importer);
    imports.regions.clear();
    drop(busy);
    for put in puts {
        assert_eq!(put.wait().unwrap_err().kind(), ErrorKind::StaleKey);
    }
    drop(release);
    assert!(engine(&imports.importer).io.tasks.steps.take() <= 5 * REGIONS);
}

#[test]
fn the_regions_of_one_allocation_share_a_descriptor() {
    let imports = Imports::new();
    let engine = engine(&imports.importer);
    let fds = (0..REGIONS).flat_map(|lease| engine.io.keys.leases[lease].descriptors());
    let fds = Vec::from_iter(fds.map(Arc::as_ptr));
    assert_eq!((fds.len(), HashSet::<_>::from_iter(fds).len()), (REGIONS, 1));
}

#[test]
fn the_regions_of_one_peer_share_a_table() {
    let imports = Imports::new();
    let (puts, release) = imports.park_puts();
    drop(release);
    puts.into_iter().for_each(|put| put.wait().unwrap());
    let io = &mut engine(&imports.importer).io;
    let (conn, job) =
        (io.keys.leases[0].conn, Job::new(Purpose::Put, MemoryType::Host, MemoryType::Host));
    let table = io.peers.connections[conn].table(&io.domains, job);
    assert_eq!(Arc::strong_count(&table), 2 + REGIONS);
}

#[test]
fn a_refusal_closes_the_fast_path_of_its_own_lease_alone() {
    let imports = Imports::new();
    let one = imports.importer.context().adopt(vec![1]);
    for remote in &imports.remotes[..2] {
        imports.endpoint.put(&one, remote).unwrap().wait().unwrap();
    }
    let mut engine = engine(&imports.importer);
    let is_fast = |engine: &Locked<'_>| {
        [0, 1].map(|id| {
            engine.io.keys.leases[id].routes.proven(Purpose::Put, Some(&one.0), (1, 1)).is_some()
        })
    };
    assert_eq!(is_fast(&engine), [true, true]);
    let transport = engine.io.domains.transport_named("shm").unwrap() as u8;
    let route = Route { staged: false, way: Way::Direct, transport };
    let query =
        RouteQuery { lease: 0, purpose: Purpose::Put, local: Some(&one.0), may_give_way: false };
    engine.io.keys.refuse_route(query, route, Refusal::new(Reason::Failed, "no"));
    assert_eq!(is_fast(&engine), [false, true]);
}

/// A worker, its peer, and many connections between them.
fn crowd() -> (Worker, Worker, Vec<Endpoint>) {
    let (hub, peer) = (worker(), worker());
    let endpoints = (0..CONNECTIONS).map(|_| peer.connect(&hub.address()).unwrap()).collect();
    (hub, peer, endpoints)
}

#[test]
fn a_revocation_visits_only_the_holders() {
    let (hub, _, endpoints) = crowd();
    let region = hub.expose(&bytes(&hub, 1), Access::ReadWrite).unwrap();
    let _remote = endpoints[CONNECTIONS - 1].import(&region.key()).unwrap();
    let Io { keys, peers, .. } = &mut engine(&hub).io;
    // Its handle must not revoke it a second time.
    let (id, _) = (1, std::mem::ManuallyDrop::new(region));
    peers.connections.steps.take();
    keys.regions.revoke(peers, id, None);
    assert!(keys.regions.describe_holders(&peers.connections, id).starts_with("peer "));
    assert_eq!(peers.connections.steps.take(), 0);
}

#[test]
fn a_failure_visits_no_other_connection() {
    let (hub, peer, _endpoints) = crowd();
    let mut engine = engine(&hub);
    for id in engine.io.peers.connections.ids() {
        assert!(engine.io.peers.connections.reach(peer.id()));
        engine.io.peers.connections.steps.take();
        engine.io.peers.break_connection(id, Error::new(ErrorKind::Io, "broken"));
        engine.settle();
        assert_eq!(engine.io.peers.connections.steps.take(), 0);
    }
    assert!(!engine.io.peers.connections.reach(peer.id()));
}

#[test]
fn closes_that_wait_for_their_peers_cost_a_poll_nothing() {
    let (hub, peer, endpoints) = crowd();
    let (stopped, mut engine) = (engine(&peer), engine(&hub));
    engine.close_all();
    engine.poll();
    engine.io.peers.connections.steps.take();
    (0..10).for_each(|_| _ = engine.poll());
    assert_eq!(engine.io.peers.connections.steps.take(), 0);
    drop((stopped, engine));
    endpoints.iter().for_each(|endpoint| endpoint.closed().wait().unwrap());
}

#[test]
fn a_dropped_wait_for_the_end_of_a_connection_is_forgotten() {
    let (ours, theirs) = (worker(), worker());
    let endpoint = ours.connect(&theirs.address()).unwrap();
    let first = engine(&ours).io.requests.next_id();
    (0..100).for_each(|_| assert!(endpoint.closed().test().is_none()));
    assert_eq!(engine(&ours).io.requests.next_id(), first);
}

#[test]
fn a_late_timer_event_during_a_callers_sleep_does_not_end_takeovers() {
    let (ours, theirs) = (worker(), worker());
    let endpoint = theirs.connect(&ours.address()).unwrap();
    let receive = ours.recv(1, Slice::EMPTY).unwrap();
    let mut engine = engine(&ours);
    while engine.poll() || engine.arm_for_caller(&mut WakeFds::default()) != Armed::Idle {}
    assert!(engine.driver.watch().is_some());
    assert!(!engine.on_event(FdKind::Takeover, 0));
    engine.poll();
    drop(engine);
    endpoint.send(1, Slice::EMPTY).unwrap().wait().unwrap();
    let pause = || thread::sleep(Duration::from_millis(1));
    assert!((0..20_000).inspect(|_| pause()).any(|_| receive.is_done()));
}
