//! The handle to one [`Link`].

use std::sync::Arc;

use ferrolane_uct::{
    Atomic, Atomics, Endpoint, LinkCount, Memory, Posted, Result, Rma, Token, Transfer,
};
use parking_lot::Mutex;

use super::{
    Ends, Link, Operation, Owner, Transfers,
    path::Path,
    stalls::add_link,
    stripes::{LIGHT, Striped, pick},
};
use crate::{
    fabric::Port,
    keys::Import,
    lanes::Lanes,
    routes::{IfaceAddress, RemoteByte, Route},
};

pub(crate) struct OfiEndpoint {
    transfers: Arc<Mutex<Transfers>>,
    link: usize,
    lanes: Lanes,
}

impl OfiEndpoint {
    pub(crate) fn new(
        transfers: &Arc<Mutex<Transfers>>,
        peer: &IfaceAddress,
        routes: Vec<Route>,
    ) -> Self {
        let paths = routes.iter().map(|&route| Path::new(route, &peer.rails[route.theirs]));
        let link = Link { paths: paths.collect(), operations: 0, has_warned: false };
        let link = add_link(&mut transfers.lock().initiator, link);
        Self { transfers: transfers.clone(), link, lanes: Lanes::new(routes) }
    }
}

impl Endpoint for OfiEndpoint {
    fn rma(&mut self) -> Option<&mut dyn Rma> {
        Some(self)
    }

    fn atomics(&mut self) -> Option<&mut dyn Atomics> {
        Some(self)
    }

    fn links(&self) -> Vec<LinkCount> {
        let initiator = &self.transfers.lock().initiator;
        let used = initiator.links[self.link].paths.iter().filter(|path| path.known.is_some());
        used.map(|path| path.count(&initiator.shared.nics[path.route.ours])).collect()
    }
}

impl Rma for OfiEndpoint {
    unsafe fn post(&mut self, transfer: &Transfer<'_>) -> Result<Posted> {
        let &Transfer { direction, local, remote, layout, token } = transfer;
        let (Transfers { initiator, stripes }, link) = (&mut *self.transfers.lock(), self.link);
        let is_registered = initiator.shared.caps.register.has(local.memory_type);
        let ends = Ends { direction, local: *local, is_registered, remote: *remote };
        // SAFETY: the caller passes our import, and our registration where we ask for one.
        let (registration, import) = unsafe { ends.attachments() };
        let ours = registration.map_or(&initiator.shared.host_rates, |it| &it.located.rates);
        let lanes = self.lanes.between(ours, &import.rates);
        let spans = (0..layout.count()).map(|n| layout.span(n));

        // Only a striped transfer keeps its spans, and so can be repeated.
        let is_started = if lanes.len() < 2 && !initiator.shared.nics[0].may_repeat {
            let Some(to) = pick(initiator, link, lanes, (0, 0))? else { return Ok(Posted::Full) };
            let spans = (layout.count(), |n| layout.span(n));
            // SAFETY: the caller vouches for the spans, and keeps the memory until the completion.
            unsafe { initiator.start(Owner::Caller(token, ends), to, &ends, spans) }?
        } else {
            // A list that must wait is offered again at each poll, so it is not read to its end.
            let add = |sum, len| Some(sum + len).filter(|&sum| sum <= LIGHT);
            let len = spans.clone().map(|span| span.len).try_fold(0, add).unwrap_or(LIGHT + 1);
            if (len > LIGHT && stripes.is_waiting(link))
                || pick(initiator, link, lanes, (len, len))?.is_none()
            {
                return Ok(Posted::Full);
            }
            let striped = Striped::new((token, link), ends, lanes.clone(), spans.collect());
            // SAFETY: as above.
            unsafe { stripes.start(initiator, striped) }?
        };
        Ok(if is_started { Posted::Pending } else { Posted::Full })
    }
}

impl Atomics for OfiEndpoint {
    unsafe fn post(
        &mut self,
        atomic: &Atomic,
        remote: &Memory,
        token: Token,
    ) -> Result<Posted<u64>> {
        let initiator = &mut self.transfers.lock().initiator;
        // SAFETY: the caller passes our import.
        let import = unsafe { Import::of(remote) };
        let lanes = self.lanes.between(&initiator.shared.host_rates, &import.rates);
        let Some(to) = pick(initiator, self.link, lanes, (0, 0))? else { return Ok(Posted::Full) };
        let rkey = import.rkey(initiator.path(to).route.theirs)?;
        let address = rkey.base.wrapping_add((remote.address + atomic.offset) as u64);
        let word = to.word(RemoteByte { address, key: rkey.key });
        // SAFETY: a sender's slots have room for the operands, and `offer` notes the slot as lent.
        let post = |port: &Port, slot| unsafe { port.atomic(atomic, word, slot) };
        if !initiator.offer((initiator.operations.vacant_key(), to), post)? {
            return Ok(Posted::Full);
        }
        initiator.admit(Operation::new(Owner::Atomic(token), to));
        Ok(Posted::Pending)
    }
}

impl Drop for OfiEndpoint {
    fn drop(&mut self) {
        self.transfers.lock().drop_link(self.link);
    }
}
