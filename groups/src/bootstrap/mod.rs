//! How ranks find and connect to each other.
//!
//! One all-gather spreads their addresses, and each connects to those before it. A second one
//! spreads the outcomes, so that a connection that fails is an error on all ranks at once.

mod launcher;
mod root;

use std::{collections::HashMap, time::Duration};

use ferrolane::{
    Address, Context, Error, ErrorKind, PeerId, Result, Worker,
    uct::{Identity, Uuid},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub use self::launcher::{Launcher, LauncherKind};
use self::root::Star;
use crate::{
    deadline::Deadline,
    error::invalid,
    mesh::{Link, Mesh, encode},
};

/// What each rank gives to an all-gather. The longest address fits.
const SLOT: usize = 2048;
/// A slot starts with this, and then the oldest and the newest version that its rank speaks. The
/// group uses the newest that all speak.
const MAGIC: &[u8] = b"fl-group";
const VERSION: u8 = 1;

/// The workers of this process that are forming groups.
static FORMING: Mutex<Vec<PeerId>> = Mutex::new(Vec::new());

struct Forming(PeerId);

impl Drop for Forming {
    fn drop(&mut self) {
        FORMING.lock().retain(|&worker| worker != self.0);
    }
}

type AllGather<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Vec<u8>>;

#[derive(Serialize, Deserialize)]
pub(crate) struct RankAddress {
    pub worker: PeerId,
    pub host: Uuid,
    pub address: Address,
}

fn duration(context: &Context, setting: &str) -> Duration {
    context.setting_values().duration(setting).unwrap_or_default()
}

pub(crate) fn at_root(context: &Context, (rank, size): (usize, usize), root: &str) -> Result<Mesh> {
    if rank >= size {
        return Err(invalid(format!("there is no rank {rank} in a group of {size}")));
    }
    let star = Star::meet(context, (rank, size), root, duration(context, "group_join_timeout"))?;
    form(context, &mut |own| star.all_gather(own))
}

pub(crate) fn form(context: &Context, all_gather: AllGather<'_>) -> Result<Mesh> {
    let worker = context.worker();
    let _forming = worker.as_ref().map(|worker| Forming(*FORMING.lock().push_mut(worker.id())));
    let own_address = worker.clone().and_then(|worker| {
        Ok(RankAddress {
            worker: worker.id(),
            host: Identity::current()?.host,
            address: worker.address(),
        })
    });
    let addresses = gather(all_gather, own_address)?;
    let worker = worker?;
    let mut ranks: HashMap<_, _> = addresses
        .iter()
        .enumerate()
        .map(|(rank, own_address)| (own_address.worker, rank))
        .collect();
    let rank = ranks.remove(&worker.id()).filter(|_| ranks.len() + 1 == addresses.len());
    let rank = rank.ok_or_else(|| invalid("the all-gather must return each rank's bytes once"))?;

    // No rank ends this call before the second all-gather.
    let in_this_process = FORMING.lock().clone();
    let link = |peer: usize, endpoint| {
        let same_process = in_this_process.contains(&addresses[peer].worker);
        Some(Link {
            endpoint,
            same_host: addresses[peer].host == addresses[rank].host,
            same_process,
        })
    };
    let mut links: Vec<_> = addresses.iter().map(|_| None).collect();
    let connected = (0..rank).rev().try_for_each(|peer| {
        let endpoint = worker.connect(&addresses[peer].address);
        links[peer] = link(
            peer,
            endpoint.map_err(|error| error.context(format_args!("it cannot reach rank {peer}")))?,
        );
        Ok(())
    });
    gather(all_gather, connected)?;

    let deadline = Deadline::new(duration(context, "group_join_timeout"));
    ranks.retain(|_, peer| *peer > rank);
    while !ranks.is_empty() {
        let endpoint = accept(&worker, &deadline)?;
        if let Some(peer) = ranks.remove(&endpoint.peer()) {
            links[peer] = link(peer, endpoint);
        }
    }
    Ok(Mesh::new(context, worker, (rank, links), duration(context, "group_timeout")))
}

fn accept(worker: &Worker, deadline: &Deadline) -> Result<ferrolane::Endpoint> {
    let accepted = deadline.wait(worker.accept(), || Ok(()));
    accepted.map_err(|error| error.context("a rank has gone before its connection was taken"))
}

/// The values of all ranks, or the first one's error.
pub(crate) fn gather<T: Serialize + DeserializeOwned>(
    all_gather: AllGather<'_>,
    own: Result<T>,
) -> Result<Vec<T>> {
    let shorten = |error: Error| {
        let text = error.to_string();
        Error::new(error.kind(), &text[..text.floor_char_boundary(SLOT / 2)])
    };
    let mut slot = [MAGIC, &[VERSION; 2], &encode(&own.map_err(shorten))].concat();
    slot.resize(SLOT, 0);
    let all = all_gather(&slot)?;
    if all.is_empty() || !all.len().is_multiple_of(SLOT) {
        let len = all.len();
        return Err(invalid(format!(
            "the all-gather returned {len} bytes, and not {SLOT} for each rank"
        )));
    }
    all.chunks(SLOT).enumerate().map(|(rank, slot)| read_slot(rank, slot)).collect()
}

fn read_slot<T: DeserializeOwned>(rank: usize, slot: &[u8]) -> Result<T> {
    let wrong = |message| Error::new(ErrorKind::Protocol, message);
    let damaged = || wrong(format!("the all-gather damaged the bytes of rank {rank}"));
    let Some([oldest, newest, value @ ..]) = slot.strip_prefix(MAGIC) else {
        return Err(damaged());
    };
    if !(oldest..=newest).contains(&&VERSION) {
        return Err(wrong(format!(
            "rank {rank} speaks versions {oldest} to {newest} of the groups' protocol, and this \
             one only {VERSION}; upgrade Ferrolane here"
        )));
    }
    let value: Result<T> = postcard::from_bytes(value).map_err(|_| damaged())?;
    value.map_err(|error| error.context(format_args!("rank {rank}")))
}
