//! Operations that a transport, or the mem_type endpoint, does with no help from the peer.

use super::{
    Carried, Then,
    task::{Errand, Operand, Queue, Target, Task, TaskId, Work},
};
use crate::{
    Reason, Refusal, Result,
    engine::{ConnId, Engine, LeaseId, Reach, RequestId, Subject},
    select::{Purpose, Route},
    storage::Held,
    uct::{Endpoint, Posted, Token, Transfer},
};

/// What became of a user's operation in the call that posted it.
pub(crate) enum Started {
    /// With an atomic's old word.
    Done(u64),
    Pending(RequestId),
}

/// `Full` also stands for local memory that has yet to be registered.
#[inline]
fn post(
    endpoint: Option<&mut Box<dyn Endpoint>>,
    reach: &Reach,
    purpose: Purpose,
    operand: Operand<'_>,
    task: TaskId,
) -> Result<Posted<u64>> {
    let lacking = || Refusal::new(Reason::Unsupported, "its endpoint lacks the operation");
    let (endpoint, token) = (endpoint.ok_or_else(lacking)?, Token(task as u64));
    let (storage, layout) = match operand {
        Operand::Move { local, layout, .. } => (local, layout),
        Operand::Atomic(atomic) => {
            let atomics = endpoint.atomics().ok_or_else(lacking)?;
            // SAFETY: the plan comes from a link, the word was checked when the operation was
            // made, and the task keeps the lease or the storage until it is complete.
            return unsafe { atomics.post(atomic, &reach.remote, token) };
        }
    };
    let local = match reach.registers.then(|| storage.registrations[reach.lane].get()) {
        None => &storage.memory,
        Some(Some(Ok(registration))) => registration.memory(),
        Some(_) => return Ok(Posted::Full),
    };
    let (direction, remote) = (purpose.direction(), &reach.remote);
    let transfer = match reach.flipped {
        false => Transfer { direction, local, remote, layout, token },
        true => {
            let (direction, layout) = (direction.flipped(), layout.flipped());
            Transfer { direction, local: remote, remote: local, layout, token }
        }
    };
    // SAFETY: the plan comes from a link, the spans were checked when the operation was made, and
    // the task keeps both ranges alive until it is complete.
    Ok(match unsafe { endpoint.rma().ok_or_else(lacking)?.post(&transfer) }? {
        Posted::Done(()) => Posted::Done(0),
        Posted::Pending => Posted::Pending,
        Posted::Full => Posted::Full,
    })
}

impl Engine {
    /// Posts a user's put, get or atomic, whose ranges and rights have been checked.
    #[inline]
    pub(crate) fn start_operation(
        &mut self,
        id: LeaseId,
        purpose: Purpose,
        operand: Operand<'_>,
    ) -> Result<Started> {
        let lease = &self.leases[id];
        lease.require_live()?;
        let conn = &mut self.connections[lease.conn];
        conn.require_open()?;
        let size = operand.size();
        let mut posted = None;
        if conn.order.is_open(conn.order.gate())
            && let Some((reach, route, protocol)) = lease.ready_plan(purpose, operand.local(), size)
        {
            let endpoint = match reach.to_self {
                true => self.lanes[reach.lane].to_self.as_mut(),
                false => conn.lanes[reach.lane].endpoint.as_mut(),
            };
            let carried = Carried { lane: route.lane, protocol };
            match post(endpoint, reach, purpose, operand, self.tasks.all.vacant_key()) {
                Ok(Posted::Done(value)) => {
                    conn.tally.count(Some(carried), size.0);
                    return Ok(Started::Done(value));
                }
                Ok(Posted::Pending) => posted = Some((route, carried)),
                Err(error) if error.refusal().is_none() => {
                    conn.tally.errors += 1;
                    return Err(error.context(&conn.link.name));
                }
                // The task meets the same answer, and knows what to do with it.
                Ok(Posted::Full) | Err(_) => {}
            }
        }
        Ok(Started::Pending(self.keep_operation(id, purpose, operand, posted)))
    }

    /// `posted` is its path if a transport has it already, under the next task's id.
    fn keep_operation(
        &mut self,
        lease: LeaseId,
        purpose: Purpose,
        operand: Operand<'_>,
        posted: Option<(Route, Carried)>,
    ) -> RequestId {
        let (id, conn) = (self.tasks.all.vacant_key(), self.leases[lease].conn);
        let request = self.open_request(Subject::Task(id));
        let order = &mut self.connections[conn].order;
        let (gate, then) =
            (order.gate(), Then::Operation { conn, epoch: order.admit(id), request });
        let errand = Errand::new(Target::Lease(lease), purpose);
        if posted.is_none() {
            self.spawn(errand, operand, then);
            self.tasks.all[id].gate = gate;
            return request;
        }
        let work = Work::Posted { _local: operand.local().map(Held::new) };
        let mut task = Task::new(errand, work, operand.size().0, then);
        (task.chosen, task.cursor.bytes, task.in_flight) = (posted, task.bytes, 1);
        self.tasks.all.insert(task);
        self.leases[lease].users += 1;
        self.stir();
        request
    }

    pub(super) fn step_one_sided(
        &mut self,
        id: TaskId,
        operand: Operand<'_>,
        reach: &Reach,
        conn: Option<ConnId>,
    ) -> Result<()> {
        let endpoint = match conn.filter(|_| !reach.to_self) {
            Some(conn) => self.connections[conn].lanes[reach.lane].endpoint.as_mut(),
            None => self.lanes[reach.lane].to_self.as_mut(),
        };
        let task = &mut self.tasks.all[id];
        match post(endpoint, reach, task.errand.purpose, operand, id)? {
            Posted::Done(value) => {
                (task.cursor.bytes, task.value) = (task.bytes, value);
                return Ok(());
            }
            Posted::Pending => (task.cursor.bytes, task.in_flight) = (task.bytes, 1),
            Posted::Full => self.tasks.stalled.extend(task.enters(Queue::Stalled).then_some(id)),
        }
        self.stir();
        Ok(())
    }
}
