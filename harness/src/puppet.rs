//! A peer that allocates, exposes, fills, checks and revokes on request, and is passive otherwise.

use std::{
    collections::HashMap,
    ops::{Deref, DerefMut},
};

use ferrolane::{
    Access, Address, Buffer, Context, Endpoint, Key, Listener, Region, RemoteRegion, Worker,
};

use crate::{ByteBuf, GUARD, Kind, Launch, Outcome, PATIENCE, Peer, Shadow};

/// A context and a worker, and room for what a peer must keep between calls.
pub struct Node {
    /// The exposed regions, by the index of their buffer.
    pub regions: HashMap<usize, Region>,
    /// The buffers, guards included, by [`Lent::index`].
    pub buffers: HashMap<usize, Buffer>,
    /// For the case's own use.
    pub imports: Vec<RemoteRegion>,
    /// For the case's own use.
    pub endpoints: Vec<Endpoint>,
    /// For the case's own use.
    pub listeners: Vec<Listener>,
    /// Its worker.
    pub worker: Worker,
    /// Its context.
    pub context: Context,
}

impl Node {
    /// A node with the environment's settings.
    pub fn new() -> Outcome<Self> {
        Self::of(Context::new()?)
    }

    /// A node of this context.
    pub fn of(context: Context) -> Outcome<Self> {
        let (regions, buffers, imports, endpoints, listeners) = Default::default();
        Ok(Self {
            regions,
            buffers,
            imports,
            endpoints,
            listeners,
            worker: context.worker()?,
            context,
        })
    }
}

/// A range that a [`Puppet`] has exposed. Its guards lie outside the region.
pub struct Lent {
    /// Finds it in the puppet's [`Node`].
    pub index: usize,
    /// Its key.
    pub key: Key,
    /// What it should hold.
    pub shadow: Shadow,
}

/// A [`Peer`] that holds a [`Node`]. It never progresses its worker unless a call does.
pub struct Puppet {
    peer: Peer<Node>,
    lent: usize,
}

impl From<Peer<Node>> for Puppet {
    fn from(peer: Peer<Node>) -> Self {
        Self { peer, lent: 0 }
    }
}

impl Puppet {
    /// Starts one with its environment's settings. For any other context, convert a [`Peer`].
    pub fn spawn(launch: &Launch) -> Outcome<Self> {
        launch.spawn((), |()| Node::new()).map(Self::from)
    }

    /// Its worker's address.
    pub fn address(&mut self) -> Outcome<Address> {
        self.call((), |node, ()| Ok(node.worker.address()))
    }

    /// Allocates a range, fills it with a pattern, and exposes it.
    #[track_caller]
    pub fn lend(&mut self, kind: Kind, len: usize, access: Access) -> Outcome<Lent> {
        self.lent += 1;
        let index = self.lent;
        let key = self.call((index, kind, len, access), |node, (index, kind, len, access)| {
            let buffer = kind.allocate(&node.context, len + 2 * GUARD)?;
            let region = node.worker.expose(buffer.slice(GUARD, len), access)?;
            let key = region.key();
            node.buffers.insert(index, buffer);
            node.regions.insert(index, region);
            Ok(key)
        })?;
        let mut lent = Lent { index, key, shadow: Shadow::new(len) };
        self.refill(&mut lent)?;
        Ok(lent)
    }

    /// Fills a range with a new pattern.
    #[track_caller]
    pub fn refill(&mut self, lent: &mut Lent) -> Outcome {
        lent.shadow = Shadow::new(lent.shadow.bytes().len());
        let bytes = ByteBuf::from(lent.shadow.with_guards());
        self.call((lent.index, bytes), |node, (index, bytes)| {
            Ok(node.buffers[&index].write(0, &bytes)?)
        })
    }

    /// Compares every byte of a range and its guards with the shadow.
    #[track_caller]
    pub fn check(&mut self, lent: &Lent) -> Outcome {
        let bytes =
            self.call(lent.index, |node, index| Ok(ByteBuf::from(node.buffers[&index].to_vec()?)))?;
        lent.shadow.check("the remote range", &bytes)
    }

    /// Revokes a range's key, and waits until that is done. The memory stays, to be checked.
    #[track_caller]
    pub fn revoke(&mut self, lent: &Lent) -> Outcome {
        self.call(lent.index, |node, index| {
            let region = node.regions.remove(&index).expect("a region is revoked once");
            Ok(region.revoke().wait_timeout(PATIENCE)?)
        })
    }

    /// Drops a range's region and buffer.
    #[track_caller]
    pub fn free(&mut self, lent: Lent) -> Outcome {
        self.call(lent.index, |node, index| {
            node.regions.remove(&index);
            node.buffers.remove(&index);
            Ok(())
        })
    }
}

impl Deref for Puppet {
    type Target = Peer<Node>;

    fn deref(&self) -> &Peer<Node> {
        &self.peer
    }
}

impl DerefMut for Puppet {
    fn deref_mut(&mut self) -> &mut Peer<Node> {
        &mut self.peer
    }
}
