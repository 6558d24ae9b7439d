//! Ends the operations that a provider will not, by replacing their port.

use std::time::{Duration, Instant};

use ferrolane_uct::{Error, ErrorKind};

use super::{Destination, Initiator, Operation, Owner, stalls::close_stalled};

/// How long a dropped endpoint's operations may show no progress before they are cut off.
pub(super) const GRACE: Duration = Duration::from_millis(200);

impl Initiator {
    pub(super) fn drop_link(&mut self, link: usize) {
        self.end_rests(|to| to.link == link, &abandoned());
        match self.links[link].operations {
            0 => drop(self.links.remove(link)),
            _ => self.dropped.push((link, Instant::now())),
        }
    }

    /// Takes senders with stuck operations out of use, and closes them once they have no other.
    #[cold]
    pub(super) fn cut_off(&mut self) {
        let stuck = self.dropped.iter().filter(|(_, since)| since.elapsed() > GRACE);
        let stuck: Vec<_> = stuck.map(|&(link, _)| link).collect();
        for at in 0..self.senders.capacity() {
            let its = self.operations.iter().map(|(_, it)| it).filter(|it| it.to.sender == at);
            let is_stuck = |it: &Operation| it.is_stalled || stuck.contains(&it.to.link);
            let (has_stuck, has_stalled) =
                (its.clone().any(is_stuck), its.clone().any(|it| it.is_stalled));
            // A proof over a dead link would keep the stalled ones waiting.
            let is_over = its
                .clone()
                .all(|it| is_stuck(it) || has_stalled && matches!(it.owner, Owner::Proof));
            if has_stuck {
                self.retire(at);
            }
            if is_over && self.senders.contains(at) && !self.current.contains(&Some(at)) {
                match has_stalled {
                    true => close_stalled(self, at),
                    false => self.close(at, &abandoned()),
                }
            }
        }
        let finished = self.dropped.extract_if(.., |(link, _)| self.links[*link].operations == 0);
        for (link, _) in finished.collect::<Vec<_>>() {
            self.links.remove(link);
        }
    }

    /// It takes no new operation.
    #[cold]
    pub(super) fn retire(&mut self, sender: usize) {
        self.current.iter_mut().for_each(|current| _ = current.take_if(|it| *it == sender));
    }

    /// Fails all that it has.
    #[cold]
    pub(super) fn close(&mut self, sender: usize, error: &Error) {
        self.retire(sender);
        self.end_rests(|to| to.sender == sender, error);
        for id in Vec::from_iter(self.senders[sender].pool.notes().copied()) {
            self.path(self.operations[id].to).in_flight -= 1;
            self.end_part(id, Err(error.clone()));
        }
        // Nobody hears of those ends before this.
        self.senders.remove(sender);
    }

    fn end_rests(&mut self, which: impl Fn(Destination) -> bool, error: &Error) {
        let rests = self.rests.extract_if(.., |rest| which(self.operations[rest.operation].to));
        for rest in Vec::from_iter(rests) {
            self.end_rest(&rest, Err(error.clone()));
        }
    }
}

pub(super) fn abandoned() -> Error {
    Error::new(ErrorKind::Closed, "the endpoint was dropped before the transfer ended")
}
