//! Routes a connection's control frames, and carries out the steps of its opening and its end.

use std::{fmt, time::Instant};

use super::{engine::Engine, idle_adapters};
use crate::{
    Error, ErrorKind, Result, WorkerCounters,
    base::{ConnId, LeaseId},
    keys::{Keys, stale_key},
    peer::{Activity, CloseStep, Closing, Connection, Leaving},
    request::{Link, Wakeups},
    sys::Topic,
    transfer::Io,
    wire::{Delivery, Frame, RegionInfo, kind, out_of_turn},
};

/// How many frames of one peer are handled before the other peers are served.
const FRAMES_PER_ROUND: usize = 256;

fn worker_dropped() -> Error {
    Error::new(ErrorKind::Closed, "our worker was dropped")
}

/// Logs a frame that concerns keys. The keys themselves are secrets, and stay out of the log.
fn log_keys(wakeups: &mut Wakeups, Link { peer, name, .. }: &Link, frame: &Frame) {
    let mut log = |text: fmt::Arguments<'_>| {
        wakeups.log(Topic::Key, Some(*peer), || format!("{name} {text}"));
    };
    match frame {
        Frame::Import { .. } => log(format_args!("asks to import a key")),
        Frame::Granted { grant: Ok(grant), .. } => {
            let RegionInfo { id, len, memory_type, .. } = grant.region;
            log(format_args!("grants its region {id}: {len} bytes of {memory_type} memory"));
        }
        Frame::Granted { grant: Err(error), .. } => log(format_args!("refuses a key: {error}")),
        Frame::Revoke(region) => log(format_args!("revokes its region {region}")),
        Frame::Release(region) => log(format_args!("releases our region {region}")),
        _ => {}
    }
}

impl Engine {
    pub(crate) fn counters(&self) -> WorkerCounters {
        let connections = self.io.peers.connections.iter().filter(|conn| !conn.has_ended()).count();
        WorkerCounters {
            connections: connections as u64,
            dropped_connections: self.connector.dropped,
        }
    }

    pub(super) fn on_opened(&mut self, id: ConnId) {
        let Connection { link, topology, .. } = &self.io.peers.connections[id];
        self.io.requests.wakeups.log(Topic::Connection, Some(link.peer), || {
            let carrier = &topology.transports[topology.carrier].name;
            format!("connected with {}; messages go over {carrier}", link.name)
        });
        if let Some(text) = idle_adapters::warning(&self.io.domains, &self.io.peers.connections[id])
        {
            self.io.requests.wakeups.warn(text);
        }
        self.io.keys.add_connection(id);
        self.transfers.add_connection(id);
        self.server.add_connection(id);
        self.sender.add_connection(&self.io, id);
        self.receiver.add_connection(&mut self.io, id);
        // The handshake may have read frames past its own.
        self.on_control(id);
    }

    fn forget(&mut self, id: ConnId) {
        self.receiver.forget_connection(id);
        self.sender.forget_connection(id);
        self.server.forget_connection(id);
        self.transfers.forget_connection(id);
        self.io.keys.forget_connection(id);
        self.io.peers.forget(id);
        self.io.requests.wakeups.wake_waiters();
    }

    /// The control socket is ready.
    pub(super) fn on_control(&mut self, id: ConnId) {
        // A revocation then waits for those operations, and does not fail them.
        self.transfers.start_bundle(&mut self.io);
        self.io.peers.flush_control(id);
        self.read_control(id).unwrap_or_else(|error| self.io.peers.break_control(id, error));
        self.io.peers.keep_polling(id);
        self.io.requests.wakeups.wake_waiters();
    }

    pub(super) fn on_lane_timer(&mut self) {
        for id in self.io.peers.tick_controls() {
            self.on_control(id);
        }
    }

    fn read_control(&mut self, id: ConnId) -> Result<()> {
        let (mut revoked, mut handled) = (Vec::new(), 0);
        let result = loop {
            // What is left in the socket raises another event; what has been read would not.
            match self.io.peers.connections[id].next_frame(handled < FRAMES_PER_ROUND) {
                Ok(Some(delivery)) => match self.on_frame(id, delivery, &mut revoked) {
                    Ok(()) => handled += 1,
                    failed => break failed,
                },
                end => break end.map(drop),
            }
        };
        let Io { tasks, keys, requests, peers, .. } = &mut self.io;
        peers.flush_control(id);
        tasks.stop_on_leases(revoked, stale_key, false);
        keys.leases.finish_imports(requests, &peers.connections[id].link);
        result
    }

    /// `revoked` gets the leases that have ended while in use.
    fn on_frame(
        &mut self,
        id: ConnId,
        (frame, fds): Delivery,
        revoked: &mut Vec<LeaseId>,
    ) -> Result<()> {
        let Io { peers, requests, keys: Keys { regions, leases, .. }, .. } = &mut self.io;
        log_keys(&mut requests.wakeups, &peers.connections[id].link, &frame);
        match frame {
            Frame::Opened(answer) => {
                answer?;
                peers.connections[id].link.opened.set(()).map_err(|()| out_of_turn())?;
                self.connector.on_answer(peers, requests, id, Instant::now());
            }
            Frame::Describe(types) => peers.on_describe(id, types)?,
            Frame::Described(description) => peers.on_described(id, description),
            Frame::Import { .. } | Frame::Granted { .. } | Frame::Export(_)
                if peers.connections[id].has_ended() => {}
            Frame::Import { lease, key } => regions.on_import(peers, id, lease, key),
            Frame::Granted { lease, grant } => leases.on_granted(id, lease as usize, grant, fds)?,
            Frame::Export(grant) => leases.on_exported(id, grant, fds)?,
            Frame::Revoke(region) => leases.on_revoke(id, region, revoked),
            Frame::Release(region) => regions.on_release(id, region),
            Frame::Closed => {
                peers.connections[id].closing.on_closed()?;
                regions.on_closed(id);
            }
            Frame::Lane => fds.into_iter().for_each(|socket| peers.on_lane(id, socket)),
            Frame::Confirmed => peers.connections[id].on_confirmed()?,
            Frame::Broken => {
                peers.break_connection(id, Error::new(ErrorKind::PeerFailed, "it hung up"))
            }
            _ => return Err(out_of_turn()),
        }
        Ok(())
    }

    /// Refuses new operations, and closes when the earlier ones have ended.
    pub(crate) fn close(&mut self, id: ConnId) {
        let Some(conn) = self.io.peers.connections.get_mut(id) else { return };
        conn.closing.close(&conn.link.name);
        self.on_refusing(id);
        self.receiver.mailboxes.decline_unmatched(&mut self.io, id);
        self.io.peers.waive_credit(id);
    }

    /// The connection takes no more operations, so no stream may go on waiting for its peer.
    pub(super) fn on_refusing(&mut self, id: ConnId) {
        self.io.peers.connections[id]
            .closing
            .refusal()
            .inspect(|why| self.watches.release_signals(id, why));
        self.receiver.release_streams(&mut self.io, id);
        self.io.peers.keep_polling(id);
    }

    /// Sends queued packets and carries closes on. Says whether any connection got further.
    pub(super) fn poll_connections(&mut self) -> bool {
        let (mut worked, mut at) = (false, 0);
        while let Some(&id) = self.io.peers.polled().get(at) {
            self.io.peers.connections.steps.step();
            worked |= self.io.peers.send_queued(id) | self.take_close_steps(id, Closing::next_step);
            at += usize::from(!self.io.peers.stop_polling_if_idle(at));
        }
        worked
    }

    pub(super) fn on_broken(&mut self, id: ConnId) {
        self.take_close_steps(id, Closing::next_failure_step);
        self.io.peers.keep_polling(id);
    }

    /// The peer's pidfd is ready.
    pub(super) fn on_exit(&mut self, id: ConnId) {
        if self.io.peers.check_exit(id) {
            self.settle();
            self.io.keys.regions.on_exit(id);
            self.io.peers.keep_polling(id);
        }
    }

    fn activity(&self, id: ConnId) -> Activity {
        self.io.peers.connections[id].activity(Activity {
            has_sends: !self.sender.is_idle(id),
            we_hold_leases: self.io.keys.leases.is_any_unreleased(id),
            peer_holds_leases: self.io.keys.regions.is_any_held_by(id),
            ..Activity::default()
        })
    }

    /// Says whether `next` gave any step.
    fn take_close_steps(
        &mut self,
        id: ConnId,
        next: fn(&mut Closing, Activity) -> Option<CloseStep>,
    ) -> bool {
        let is_ending =
            |conn: &Connection| conn.closing.refusal().is_some() || conn.closing.is_broken();
        let mut any = false;
        while self.io.peers.connections.get(id).is_some_and(is_ending)
            && let activity = self.activity(id)
            && let Some(step) = next(&mut self.io.peers.connections[id].closing, activity)
        {
            self.take_close_step(id, step);
            any = true;
        }
        any
    }

    fn take_close_step(&mut self, id: ConnId, step: CloseStep) {
        let Io { peers, keys, .. } = &mut self.io;
        match step {
            CloseStep::Drain(cause) => self.drain(id, cause),
            CloseStep::SendBye => {
                peers.ask_confirmation(id);
                peers.send_header(id, &[kind::BYE]);
            }
            CloseStep::End(end) => self.end_connection(id, &end),
            CloseStep::SendBroken => peers.send_control(id, &Frame::Broken, &[]),
            CloseStep::SendClosed => peers.send_control(id, &Frame::Closed, &[]),
            CloseStep::DropControl { peer_hung_up } => {
                peers.connections[id].drop_control();
                match (peer_hung_up, peers.connections[id].awaits_exit()) {
                    (false, _) => {}
                    // With no pidfd to wait for, this is the best sign of the peer's exit.
                    (true, false) => keys.regions.on_exit(id),
                    // After `exec` no exit follows. A GPU's work ends a moment after the socket does.
                    (true, true) => keys.regions.release_soon(id),
                }
            }
            CloseStep::Forget => self.forget(id),
        }
    }

    /// Takes in what the peer sent before the connection failed, and then ends the connection.
    fn drain(&mut self, id: ConnId, mut cause: Error) {
        if cause.kind() == ErrorKind::Protocol {
            self.connector.dropped += 1;
        } else {
            if let Err(error) = self.read_control(id) {
                self.io.peers.connections[id].closing.on_control_failure(error.clone());
                // The peer's refusal of the channel is the better explanation.
                cause = if error.refusal().is_some() { error } else { cause };
            }
            self.drain_channel(id);
        }
        let (activity, conn) = (self.activity(id), &mut self.io.peers.connections[id]);
        if conn.link.opened.get().is_some() {
            cause =
                Error::new(ErrorKind::PeerFailed, format!("{} failed: {cause}", conn.link.name));
        }
        conn.lane.close();
        let end = conn.closing.end_after(cause, activity);
        self.end_connection(id, &end);
        self.io.keys.regions.on_broken(id);
    }

    /// Ends everything that uses the connection.
    fn end_connection(&mut self, id: ConnId, end: &Error) {
        if !self.io.peers.end(&mut self.io.requests, id, end) {
            return;
        }
        self.on_refusing(id);
        let Io { keys, tasks, requests, peers, .. } = &mut self.io;
        tasks.stop_on_leases(keys.leases.end_connection(id, end), || end.clone(), true);
        keys.leases.finish_imports(requests, &peers.connections[id].link);
        self.end_payload(id, Err(end.clone()));

        let io = &mut self.io;
        self.transfers.end_connection(&mut io.tasks, id, end);
        self.sender.end_connection(io, id, end);
        self.receiver.mailboxes.end_connection(io, id, end);
        io.keys.exports.end_connection(&mut io.keys.regions, &mut io.peers, id);
        self.connector.on_answer(&mut io.peers, &mut io.requests, id, Instant::now());
        io.requests.wakeups.announce();
        io.requests.wakeups.wake_waiters();
    }

    /// The first step of shutting down, which asks every peer to finish.
    pub(crate) fn close_all(&mut self) {
        self.connector.close(&mut self.io.peers, &mut self.io.requests, &worker_dropped());
        self.io.peers.connections.ids().into_iter().for_each(|id| self.close(id));
    }

    /// The second step. A connection then stays only for as long as its sides share memory.
    pub(crate) fn break_all(&mut self) {
        for id in self.io.peers.connections.ids() {
            self.io.peers.break_connection(id, worker_dropped());
        }
        self.settle();
        while self.watches.fail_next_queue(&mut self.io.requests, &worker_dropped()) {
            self.settle();
        }
        self.io.requests.release_all_streams();
        self.watches.outlive_worker(self.io.domains.clone());
        self.receiver.mailboxes.discard_messages();
    }
}

impl Leaving for Engine {
    fn has_connections(&self) -> bool {
        !self.io.peers.connections.is_empty()
    }

    fn ask_confirmations(&mut self) {
        self.io.peers.ask_confirmations();
    }

    fn undelivered_to(&mut self, all: bool) -> Option<String> {
        self.io.peers.connections.ids().into_iter().find_map(|id| {
            self.io.peers.connections.get(id).filter(|conn| conn.awaits_confirmation())?;
            // The caller may be the service thread itself.
            self.read_control(id).unwrap_or_else(|error| self.io.peers.break_control(id, error));
            let conn = &mut self.io.peers.connections[id];
            conn.may_lack_messages(all).then(|| conn.link.name.clone())
        })
    }
}
