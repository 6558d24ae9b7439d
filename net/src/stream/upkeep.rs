//! Decides which lanes a stream has, and moves its work off those that fail.
//!
//! A lane that stalls is not closed, since it may recover and there may be no other. Only the side
//! that made the connection closes lanes, and only beside one that both sides have. So when the last
//! lane is closed from the other end, the peer has gone.

use std::{
    io::ErrorKind::{BrokenPipe, ConnectionReset, InvalidData, TimedOut, UnexpectedEof},
    time::{Duration, Instant},
};

use ferrolane_uct::{Error, ErrorKind, LaneEvent};
use nix::libc::{EFAULT, ENOBUFS, ENOMEM};

use super::{Spread, Stream, sending::HEAVY};
use crate::{
    Socket,
    lane::Lane,
    segment::{ACKNOWLEDGE, MOVED, RESEND},
};

/// How long a new lane may take to be answered, and to join.
const JOIN_LIMITS: [Duration; 2] = [Duration::from_millis(900), Duration::from_secs(3)];
/// The further lanes are closed after this long with no long transfer.
pub(super) const IDLE: Duration = Duration::from_secs(3);
/// The time for a new lane, once the kernel has waited out the time-out on an idle one.
const LAST_CHANCE: Duration = Duration::from_secs(1);
/// The most sockets that are opened for the sake of threads.
const MOST_SOCKETS: usize = 8;
/// An idle stream asks for an acknowledgement if it keeps more bytes than this.
const MOST_KEPT: u64 = 4 << 10;
/// Links are compared by their time for this many bytes. Short segments leave a link that takes
/// twice as long as another, and this many seconds more.
const TYPICAL: (u64, f64) = (16 << 10, 200e-6);

impl<S: Socket> Stream<S> {
    /// Does what is due at every poll, beside reading and writing.
    #[inline]
    pub fn poll(&mut self) {
        if self.lanes.iter().any(|lane| lane.join.is_some()) {
            self.advance_joins();
        }
        if self.is_measuring() {
            self.measure_links(S::now());
        }
    }

    fn advance_joins(&mut self) {
        let mut has_changed = false;
        for at in 0..self.lanes.len() {
            let lane = &mut self.lanes[at];
            let Some(join) = &mut lane.join else { continue };
            match join.advance(&mut lane.wire) {
                Ok(false) => continue,
                Ok(true) => {
                    let accepted_on = join.accepted_on.take();
                    if join.started.is_some() {
                        // This tells the peer that we have the lane.
                        lane.queue(0..0, 0, self.reorder.next);
                    }
                    (lane.join, self.has_hung_up) = (None, false);
                    if let Some(name) = accepted_on {
                        self.lanes[at].link = self.link_named(&name);
                    }
                    self.links[self.lanes[at].link].on_joined();
                }
                Err(cause) => lane.end(cause),
            }
            has_changed = true;
        }
        if has_changed {
            self.repair();
        }
    }

    /// Whether anything is going on that only time can settle.
    #[inline]
    pub fn needs_tick(&self) -> bool {
        let is_open = |lane: &Lane<S>| lane.is_unsettled() || !lane.is_usable();
        self.failure.is_none()
            && (self.lanes.iter().any(is_open)
                || self.deadline.is_some()
                || self.ticked.is_none_or(|(_, assigned)| assigned != self.assigned)
                || (self.session.is_dialer && self.lanes.len() > self.lanes_when_idle()))
    }

    fn lanes_when_idle(&self) -> usize {
        1 + usize::from(self.session.needs_standby)
    }

    /// Finds the lanes that have stalled or recovered, and those that are missing or not needed.
    pub fn tick(&mut self) {
        // If this process was stopped, a lane may have joined in time and be carrying bytes.
        self.advance_joins();
        if self.failure.is_some() {
            return;
        }
        let (now, mut has_stalled) = (S::now(), false);
        for lane in &mut self.lanes {
            match lane.join.as_ref().and_then(|join| Some((join.started?, join.is_answered))) {
                Some((at, is_answered)) if now - at >= JOIN_LIMITS[usize::from(is_answered)] => {
                    lane.wire.socket.abort();
                    lane.end(TimedOut.into());
                }
                None if lane.is_unsettled() && lane.fault.is_none() => {
                    let was_stalled = lane.is_stalled;
                    self.links[lane.link].round_trip = lane.check(now);
                    has_stalled |= lane.is_stalled && !was_stalled;
                }
                _ => {}
            }
        }
        if has_stalled {
            self.on_lane_lost();
        }
        let state = (self.log.acknowledged, self.assigned);
        match self.ticked.replace(state) {
            // The peer is not reading, as when it is stopped. Its kernel has these bytes.
            Some((acknowledged, assigned))
                if acknowledged == state.0 && assigned > acknowledged =>
            {
                self.log.release(assigned.min(self.assigned));
                if assigned != self.assigned && self.unacknowledged() > MOST_KEPT {
                    *self.due.get_or_insert(0) |= ACKNOWLEDGE;
                }
            }
            Some((_, assigned)) if assigned != state.1 && self.unacknowledged() > MOST_KEPT => {
                *self.due.get_or_insert(0) |= ACKNOWLEDGE;
            }
            _ => {}
        }
        self.bulk.take_if(|bulk| now - bulk.latest >= IDLE);
        self.choose_home();
        self.repair();
        self.close_spare_lanes(now);
        self.dial_missing(now);
        self.flush();
    }

    /// Whatever was on its way over that lane may be lost, in both directions.
    fn on_lane_lost(&mut self) {
        *self.due.get_or_insert(0) |= MOVED | RESEND;
        self.test_other_lanes();
    }

    /// They may share the cause, and a lane that is idle would not show it.
    pub(super) fn test_other_lanes(&mut self) {
        for lane in self.lanes.iter_mut().filter(|lane| lane.is_usable()) {
            lane.queue(0..0, 0, self.reorder.next);
            lane.is_proven = false;
        }
    }

    /// Follows every change of a lane.
    #[cold]
    pub(super) fn repair(&mut self) {
        let now = S::now();
        while let Some(at) = self.lanes.iter().position(|lane| lane.has_ended || is_fatal(lane)) {
            let lane = self.lanes.remove(at);
            self.on_lane_ended(lane, now);
        }
        for at in 0..self.links.len() {
            let is_failing = |lane: &Lane<S>| lane.link == at && lane.is_stalled;
            match self.usable_on(at) {
                0 if self.lanes.iter().any(is_failing) => self.set_down(at, true),
                0 => {}
                _ => self.set_down(at, false),
            }
        }
        let is_home =
            |lane: &Lane<S>| self.session.is_dialer && lane.link == self.home && lane.is_proven;
        let usable = self.lanes.iter().enumerate().filter(|(_, lane)| lane.is_usable());
        if let Some((best, _)) = usable.min_by_key(|(_, lane)| !is_home(lane)) {
            if best != 0 {
                self.lanes.swap(0, best);
                *self.due.get_or_insert(0) |= MOVED;
            }
            self.resend_if_lost();
        }
        self.keep_deadline(now);
        self.flush();
    }

    fn on_lane_ended(&mut self, lane: Lane<S>, now: Instant) {
        let is_fatal = is_fatal(&lane);
        let Some(cause) = lane.fault.filter(|_| lane.is_confirmed || lane.join.is_none()) else {
            return;
        };
        let is_last = self.lanes.iter().all(|other| other.join.is_some());
        match cause.kind() {
            InvalidData => return self.fail(Error::new(ErrorKind::Protocol, cause.to_string())),
            _ if is_fatal => return self.fail(Error::os("use the TCP socket", cause)),
            UnexpectedEof | ConnectionReset | BrokenPipe => {
                self.has_hung_up |= is_last && lane.is_confirmed
            }
            kind => {
                if self.usable_on(lane.link) == 0 {
                    self.set_down(lane.link, true);
                }
                if is_last && kind != std::io::ErrorKind::ConnectionAborted {
                    self.deadline.get_or_insert(now + LAST_CHANCE);
                }
            }
        }
        self.must_resend |= lane.carried > self.log.acknowledged;
        self.on_lane_lost();
    }

    fn set_down(&mut self, at: usize, is_down: bool) {
        let link = &mut self.links[at];
        if std::mem::replace(&mut link.is_down, is_down) != is_down {
            link.count.failures += u64::from(is_down);
            let event = if is_down { LaneEvent::Down } else { LaneEvent::Up };
            self.events.push(event(link.count.link.clone()));
        }
    }

    /// Goes back to the first byte that is not acknowledged, if a lane may have swallowed any.
    fn resend_if_lost(&mut self) {
        let has_lost = |lane: &Lane<S>| !lane.is_usable() && lane.carried > self.log.acknowledged;
        if std::mem::take(&mut self.must_resend) || self.lanes.iter().any(has_lost) {
            for lane in &mut self.lanes {
                lane.unqueue();
                lane.carried = if lane.is_usable() { lane.carried } else { 0 };
            }
            (self.assigned, self.resent) = (self.log.acknowledged, self.highest);
        }
    }

    fn keep_deadline(&mut self, now: Instant) {
        // The first lane may be waiting for a stopped peer to take part in its handshake.
        let is_alive = |lane: &Lane<S>| {
            lane.is_usable() || (lane.is_confirmed && lane.join.is_some() && !lane.is_stalled)
        };
        if self.failure.is_some() || self.lanes.iter().any(is_alive) {
            self.deadline = None;
        } else if self.has_hung_up && self.lanes.is_empty() {
            self.fail(Error::new(ErrorKind::PeerFailed, "it hung up"));
        } else if now >= *self.deadline.get_or_insert(now + self.session.timeout) {
            let down = self.links.iter().filter(|link| link.is_down);
            let names = Vec::from_iter(down.map(|link| link.count.link.to_string())).join(", ");
            let message = format!(
                "no link has carried its bytes for FERROLANE_TIMEOUT ({names}): the host or the \
                 network is down, or drops packets as large as the interface's MTU"
            );
            self.fail(Error::new(ErrorKind::Io, message));
        } else {
            self.dial_missing(now);
        }
    }

    fn choose_home(&mut self) {
        let time = |at: usize| self.links[at].time_for(TYPICAL.0);
        let usable = self.lanes.iter().filter(|lane| lane.is_usable()).map(|lane| lane.link);
        if let Some(best) = usable.min_by(|&a, &b| time(a).total_cmp(&time(b)))
            && self.usable_on(self.home) > 0
            && time(self.home) > 2.0 * time(best) + TYPICAL.1
        {
            self.home = best;
        }
    }

    fn close_spare_lanes(&mut self, now: Instant) {
        let is_sure = |lane: &&Lane<S>| lane.is_usable() && lane.is_confirmed && lane.is_proven;
        let Some(primary) = self.lanes.first().filter(is_sure).map(|lane| lane.link) else {
            return;
        };
        let mut wants_standby = self.session.needs_standby;
        for lane in &mut self.lanes[1..] {
            let is_spare = match self.session.is_dialer {
                _ if lane.join.is_some() || lane.fault.is_some() => false,
                // The dialer has closed it long ago, but its word has not got through.
                false => {
                    lane.is_stalled
                        && lane.progress.is_some_and(|it| now - it.1 > self.session.timeout)
                }
                true if lane.is_stalled => true,
                true if self.bulk.is_some()
                    || lane.is_unsettled()
                    || lane.link == self.home && lane.link != primary =>
                {
                    false
                }
                true => !(lane.link != primary && std::mem::take(&mut wants_standby)),
            };
            if is_spare {
                lane.close();
            }
        }
        self.resend_if_lost();
    }

    /// Asks for the sockets that are missing.
    pub(super) fn dial_missing(&mut self, now: Instant) {
        let is_urgent = self.deadline.is_some();
        if self.failure.is_some() || self.has_hung_up || !(is_urgent || self.session.is_dialer) {
            return;
        }
        let working = (0..self.links.len()).filter(|&at| self.usable_on(at) > 0).count();
        let is_heavy = self.bulk.is_some_and(|bulk| bulk.bytes >= HEAVY);
        let wants_all = is_urgent || is_heavy || (self.session.needs_standby && working < 2);
        let sockets = match self.spread.as_ref().filter(|_| is_heavy && self.is_wide()) {
            Some(Spread { sockets: Some(sockets), .. }) => *sockets,
            // Within a host, the peer's threads need as many CPUs as ours, and others need a few.
            Some(spread) if self.session.first.peer.is_loopback() => {
                spread.pool.width().min(((spread.cpus * 7 + 8) / 16).clamp(2, MOST_SOCKETS))
            }
            Some(spread) => spread.pool.width().min(MOST_SOCKETS),
            None => 1,
        };
        for link in 0..self.session.dialable.len() {
            let wanted = match self.usable_on(link) {
                0 => usize::from(wants_all || link == self.home),
                _ => sockets.div_ceil(working),
            };
            let is_present = |it: &&Lane<S>| it.link == link && !it.is_stalled && !it.is_stranger();
            let present = self.lanes.iter().filter(is_present).count();
            if present < wanted
                && let Some(turn) = self.links[link].dial(is_urgent, now)
            {
                self.events.extend((present..wanted).map(|_| LaneEvent::Dial { link, turn }));
            }
        }
    }
}

/// Whether its fault is ours, so that another lane would have it too.
fn is_fatal<S>(lane: &Lane<S>) -> bool {
    matches!(lane.fault.as_ref().and_then(|it| it.raw_os_error()), Some(EFAULT | ENOMEM | ENOBUFS))
}
