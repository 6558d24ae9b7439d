//! Routes what the user does with a request to the part that the request is waiting for.

use super::engine::Engine;
use crate::{
    Result,
    base::{RequestId, Space},
    request::{Follower, Outcome, QueueId, StreamPosition, Subject, cancelled},
    transfer::Io,
};

impl Engine {
    /// The result, if there is one. The id is then free.
    #[inline(always)]
    pub(crate) fn take_result(&mut self, id: RequestId) -> Option<Result<Outcome>> {
        let mut result = self.io.requests.take_result(id)?;
        self.free_request(id);
        match &mut result {
            Ok(Outcome::Message(arrival)) => {
                self.receiver.mailboxes.hand_out(&mut self.io, arrival)
            }
            Ok(_) => {}
            Err(_) => self.note_error_read(id),
        }
        Some(result)
    }

    #[cold]
    fn note_error_read(&mut self, id: RequestId) {
        if let Subject::Report(failure) = self.io.requests.subject(id) {
            failure.mark_read();
        }
        if let Some((operation, _)) = self.io.requests.take_ordering(id) {
            self.io.peers.forget_error(operation);
        }
    }

    #[inline(always)]
    pub(super) fn free_request(&mut self, id: RequestId) {
        if self.io.requests.is_recorded(id) {
            self.forget_record(id);
        }
        self.io.requests.free(id);
    }

    /// The request can no longer be given up.
    #[inline(never)]
    fn forget_record(&mut self, id: RequestId) {
        self.receiver.forget_record(&mut self.io, id);
        self.watches.take_returnable(id);
    }

    /// The user's handle is gone, and `follower` takes the result. The operation goes on, unless all it
    /// does is to hand something over, which would then be lost.
    pub(crate) fn abandon(&mut self, id: RequestId, follower: Follower) {
        if self.io.requests.is_recorded(id) {
            self.forget_record(id);
        }
        if self.io.requests.is_complete(id) {
            if let Some((operation, error)) = self.io.requests.take_ordering(id) {
                self.io.peers.orphan_error(operation, error);
            }
            self.put_back_outcome(id);
            return self.io.requests.set_follower(id, follower);
        }
        self.io.requests.set_follower(id, follower);
        match (self.io.requests.subject(id), follower) {
            (
                Subject::Posted(Space::Active(_) | Space::Notifications, _)
                | Subject::Accept(_)
                | Subject::Dial
                | Subject::Import(_),
                _,
            ) => self.cancel(id),
            (&Subject::End(conn), Follower::Nobody) => {
                self.io.peers.withdraw_wait_for_end(conn, id);
                self.io.requests.complete(id, Err(cancelled()));
            }
            _ => {}
        }
    }

    /// If the request has ended with a message, a connection or leases, it ends as cancelled instead,
    /// and those go back to where they came from.
    fn put_back_outcome(&mut self, id: RequestId) {
        match self.io.requests.take_returnable(id) {
            Some(Outcome::Message(arrival)) => self.receiver.deliver(&mut self.io, arrival),
            Some(Outcome::Connected(Some(listener), link)) => {
                self.connector.offer_connection(&mut self.io.requests, listener, link, true);
            }
            Some(Outcome::Connected(None, link)) => self.close(link.id),
            Some(Outcome::Imported(imported)) => {
                imported
                    .leases
                    .into_iter()
                    .flatten()
                    .for_each(|(lease, ..)| self.io.keys.leases.drop_handle(lease));
            }
            Some(Outcome::Word(_) | Outcome::Received(_)) | None => {}
        }
    }

    /// Ends a wait for a message or a connection as cancelled, and puts back what it had taken. If that
    /// takes a copy out of its buffer, this gives the position that is reached at the end of the copy.
    pub(crate) fn give_up(&mut self, id: RequestId) -> Option<StreamPosition> {
        match self.io.requests.subject(id) {
            Subject::Matched(_) => return self.receiver.give_up(&mut self.io, id),
            Subject::Dial | Subject::Import(_) => {}
            _ if self.io.requests.is_complete(id) => self.put_back_outcome(id),
            Subject::Accept(_) => self.cancel(id),
            _ => return self.receiver.give_up(&mut self.io, id),
        }
        None
    }

    /// Forgets a receive that a queue owns. It goes on only if a message has matched it.
    pub(crate) fn disown(&mut self, id: RequestId) {
        let has_ended = self.io.requests.is_complete(id);
        self.abandon(id, Follower::Nobody);
        if !has_ended {
            self.cancel(id);
        }
    }

    pub(crate) fn disown_all(&mut self, queue: QueueId) {
        let requests = &mut self.io.requests;
        let mut owned = Vec::from_iter(requests.watched_by(queue));
        owned.retain(|&id| requests.owner(id).is_some());
        requests.reported(queue).retain(|(_, id)| id.inspect(|&id| owned.push(id)).is_none());
        owned.into_iter().for_each(|id| self.disown(id));
    }

    /// Opens a request that ends when all of these have.
    pub(crate) fn group(&mut self, members: Vec<RequestId>) -> RequestId {
        let signal_waits =
            members.iter().flat_map(|&id| self.watches.take_returnable(id)).collect();
        let group = self.io.requests.open_group(members.clone());
        self.watches.set_returnable(&mut self.io.requests, group, signal_waits);
        members.into_iter().for_each(|member| self.abandon(member, Follower::Group(group)));
        group
    }

    pub(crate) fn cancel(&mut self, id: RequestId) {
        let Io { requests, tasks, peers, keys, .. } = &mut self.io;
        match *requests.subject(id) {
            _ if requests.is_complete(id) => return,
            Subject::Task(task) => return tasks.stop(task, cancelled()),
            Subject::After(earlier, _) => return self.cancel(earlier),
            Subject::Group(_) => return self.cancel_members(id),
            Subject::Dial => return self.connector.end_dial(peers, requests, id, Err(cancelled())),
            Subject::Posted(space, posted) => self.receiver.mailboxes.withdraw(space, posted),
            Subject::Accept(listener) => self.connector.withdraw_accept(listener, id),
            Subject::Import(conn) => keys.leases.withdraw_import(conn, id),
            _ => return,
        }
        requests.complete(id, Err(cancelled()));
    }

    fn cancel_members(&mut self, group: RequestId) {
        for member in self.io.requests.unfinished_members(group) {
            if self.io.requests.is_member(member, group) {
                self.cancel(member);
            }
        }
    }
}
