//! Descriptors that are held for long and seldom used, as those of memory are.
//!
//! Only its descriptor lets a peer map an allocation, and allocations that shared a file would be
//! open to each other's peers. So there is one for each, while a program may often have only 1,024
//! for all that it does. All but a few therefore wait with a [`Keeper`].

mod keeper;

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, AsRawFd, OwnedFd, RawFd},
    sync::{Arc, Weak},
};

use keeper::{Keeper, Slot};
use nix::sys::resource::{Resource, getrlimit};

use crate::{
    Error, Result,
    fork::{Generation, registry},
};

/// One part in this many of the program's descriptors may be kept ones.
const SHARE_OF_LIMIT: u64 = 16;

/// What the process knows of all of them.
pub(crate) struct KeptFds {
    /// The descriptors in the program's table that stand for one, by number. Some have been closed.
    copies: BTreeMap<RawFd, (Weak<OwnedFd>, Weak<KeptFd>)>,
    at_hand: u64,
    keepers: Vec<Weak<Keeper>>,
}

impl KeptFds {
    pub(crate) const fn new() -> Self {
        Self { copies: BTreeMap::new(), at_hand: 0, keepers: Vec::new() }
    }

    pub(crate) fn open_here(&self) -> impl Iterator<Item = RawFd> {
        let open = self.copies.iter().filter(|(_, (fd, _))| fd.strong_count() > 0);
        open.filter(|(_, (_, kept))| kept.strong_count() > 0).map(|(&number, _)| number)
    }

    fn original_of(&self, copy: &Arc<OwnedFd>) -> Option<Arc<KeptFd>> {
        let (fd, kept) = self.copies.get(&copy.as_raw_fd())?;
        (fd.as_ptr() == Arc::as_ptr(copy)).then(|| kept.upgrade())?
    }

    fn note(&mut self, copy: &Arc<OwnedFd>, kept: &Arc<KeptFd>) {
        self.copies.insert(copy.as_raw_fd(), (Arc::downgrade(copy), Arc::downgrade(kept)));
    }
}

/// An open file that need not take one of the program's descriptors. No forked child inherits it.
pub struct KeptFd {
    place: Place,
    generation: Generation,
}

enum Place {
    AtHand(Arc<OwnedFd>),
    Away(Arc<Keeper>, Slot),
}

impl KeptFd {
    /// Keeps a file open. A descriptor that is kept already, or came from [`Self::get`], gives the
    /// same one again.
    pub fn new(fd: Arc<OwnedFd>) -> Arc<Self> {
        let (generation, known) = (Generation::current(), registry());
        if let Some(kept) = known.kept.original_of(&fd) {
            return kept;
        }
        let at_hand = known.kept.at_hand;
        drop(known);
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft, _)| soft);
        let away = (at_hand >= limit / SHARE_OF_LIMIT).then(|| give_away(&fd)).flatten();
        let place = away.unwrap_or_else(|| Place::AtHand(fd.clone()));
        let (kept, mut known) = (Arc::new(Self { place, generation }), registry());
        known.kept.at_hand += u64::from(matches!(kept.place, Place::AtHand(_)));
        known.kept.note(&fd, &kept);
        kept
    }

    /// A descriptor of the file, to be dropped soon.
    pub fn get(self: &Arc<Self>) -> Result<Arc<OwnedFd>> {
        self.generation.require_current()?;
        match &self.place {
            Place::AtHand(fd) => Ok(fd.clone()),
            Place::Away(keeper, slot) => {
                let fetched = keeper.fetch(*slot).map(Arc::new);
                let fd = fetched.map_err(|cause| Error::os("open the memory's file", cause))?;
                registry().kept.note(&fd, self);
                Ok(fd)
            }
        }
    }
}

/// `None` if no keeper has room and none can start.
fn give_away(fd: &OwnedFd) -> Option<Place> {
    let living = {
        let keepers = &mut registry().kept.keepers;
        keepers.retain(|keeper| keeper.strong_count() > 0);
        keepers.clone()
    };
    let fresh = std::iter::once_with(|| {
        let keeper = Arc::new(Keeper::start().ok()?);
        registry().kept.keepers.push(Arc::downgrade(&keeper));
        Some(keeper)
    });
    let mut keepers = living.iter().map(Weak::upgrade).chain(fresh).flatten();
    keepers.find_map(|keeper| keeper.store(fd.as_fd()).map(|slot| Place::Away(keeper, slot)))
}

impl Drop for KeptFd {
    fn drop(&mut self) {
        match &self.place {
            _ if !self.generation.is_current() => {}
            Place::AtHand(_) => registry().kept.at_hand -= 1,
            Place::Away(keeper, slot) => keeper.close(*slot),
        }
    }
}
