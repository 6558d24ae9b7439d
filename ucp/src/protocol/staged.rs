//! The staging pipeline.
//!
//! A transfer is cut into fragments, each of which has a slot and two legs: a local copy between
//! the user's buffer and the slot, and a transfer between the slot and the target by any other
//! route. Several fragments are in flight, so that the two legs overlap.

use super::{
    Done, FRAGMENT, Then,
    shape::pack,
    task::{Errand, Operand, Queue, Target, TaskId},
};
use crate::{
    Piece, Result,
    engine::{ConnId, Engine, Pool, Slot},
    select::Route,
    storage::Held,
    uct::{Direction, Layout},
};

/// Below this, the fixed costs of a fragment outweigh the overlap.
const MIN_FRAGMENT: usize = 256 << 10;
/// Even a short transfer is cut into this many, so that its legs overlap.
const MIN_FRAGMENTS: usize = 4;
const MAX_PIECES: usize = 2048;

pub(super) struct Fragment {
    parent: TaskId,
    /// Whose pool the slot is from; `None` for the pool that unpacks messages.
    conn: Option<ConnId>,
    slot: Slot,
    buffer: Held,
    /// The leg between the slot and the target.
    onward: Errand,
    bytes: usize,
    in_buffer: Vec<Piece>,
    in_slot: Vec<Piece>,
    in_target: Vec<Piece>,
}

impl Engine {
    /// `None` for a connection that has been forgotten.
    fn pool(&mut self, conn: Option<ConnId>) -> Option<&mut Pool> {
        match conn {
            Some(conn) => self.connections.get_mut(conn).map(|conn| &mut conn.staging),
            None => Some(&mut self.unpacking_pool),
        }
    }

    /// `via` is `None` if the target is device memory of our own.
    pub(super) fn step_staged(
        &mut self,
        id: TaskId,
        operand: Operand<'_>,
        via: Option<(ConnId, Route)>,
    ) -> Result<()> {
        let Operand::Move { local, layout, bytes } = operand else { return Ok(()) };
        let (conn, route) =
            via.map(|(conn, route)| (conn, Route { staged: false, ..route })).unzip();
        // The connection's slots may all be waiting for the peer, whose request waits for this.
        let conn = conn.filter(|_| !matches!(self.tasks.all[id].then, Then::Answer(..)));
        let size = (bytes / MIN_FRAGMENTS).next_multiple_of(4096).clamp(MIN_FRAGMENT, FRAGMENT);
        self.schedule_housekeeping();
        while let task = &mut self.tasks.all[id]
            && task.cursor.bytes < task.bytes
        {
            let pool =
                conn.map_or(&mut self.unpacking_pool, |conn| &mut self.connections[conn].staging);
            let Some(slot) = pool.take(&self.domains)? else {
                pool.waiting.extend(task.enters(Queue::Staging).then_some(id));
                break;
            };
            let [mut in_buffer, mut in_slot, mut in_target] =
                [(); 3].map(|()| self.spares.pieces.take());
            let bytes = task.cursor.cut(layout, (size, MAX_PIECES), |span| {
                in_buffer.push(Piece::new(span.local, span.len));
                in_target.push(Piece::new(span.remote, span.len));
            });
            pack(&in_buffer, slot.offset, &mut in_slot);
            task.in_flight += 1;
            let (buffer, onward) = (Held::new(local), Errand { route, ..task.errand.clone() });
            let fragment = Fragment {
                parent: id,
                conn,
                slot,
                buffer,
                onward,
                bytes,
                in_buffer,
                in_slot,
                in_target,
            };
            self.start_leg(fragment, false);
        }
        Ok(())
    }

    fn start_leg(&mut self, fragment: Fragment, last: bool) {
        let then = Then::Leg { fragment: self.tasks.fragments.vacant_key(), last };
        let Fragment { slot, buffer, onward, bytes, in_buffer, in_slot, in_target, .. } = &fragment;
        let direction = onward.purpose.direction();
        let leg = |remote| Operand::Move {
            local: &slot.chunk,
            layout: Layout::Pieces { local: in_slot, remote },
            bytes: *bytes,
        };
        if last == (direction == Direction::Put) {
            self.spawn(onward.clone(), leg(in_target), then);
        } else if !buffer.is_host() {
            let errand = Errand::new(Target::Device(buffer.clone()), direction.flipped().into());
            self.spawn(errand, leg(in_buffer), then);
        } else {
            copy_on_cpu(&fragment, direction);
            self.finish(then, Ok(Done::default()));
        }
        self.tasks.fragments.insert(fragment);
    }

    pub(super) fn end_leg(&mut self, id: usize, last: bool, result: Result<()>) {
        let fragment = self.tasks.fragments.remove(id);
        if !last && result.is_ok() && self.tasks.all[fragment.parent].error.is_none() {
            return self.start_leg(fragment, true);
        }
        let Fragment { parent, conn, slot, in_buffer, in_slot, in_target, .. } = fragment;
        [in_target, in_slot, in_buffer]
            .into_iter()
            .for_each(|pieces| self.spares.pieces.give(pieces));
        self.end_part(parent, result.map(|()| 0));
        if let Some(pool) = self.pool(conn) {
            pool.put_back(slot);
        }
        while let Some(waiting) = self.pool(conn).and_then(Pool::next_waiting) {
            self.advance_from(Queue::Staging, waiting);
        }
        self.advance(parent);
    }
}

fn copy_on_cpu(fragment: &Fragment, direction: Direction) {
    for (in_buffer, in_slot) in fragment.in_buffer.iter().zip(&fragment.in_slot) {
        let buffer = fragment.buffer.host_span(in_buffer.offset, in_buffer.len).address;
        let slot = fragment.slot.chunk.host_span(in_slot.offset, in_slot.len).address;
        let (from, to) = if direction == Direction::Put { (buffer, slot) } else { (slot, buffer) };
        // SAFETY: the buffer's piece was checked with its transfer, the slot's lies inside the
        // slot, which nothing else uses, and the fragment keeps both alive.
        unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, in_slot.len) };
    }
}
