//! Gets ready what a stream needs to do an operation by itself.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;

use super::signal::Numbering;
use crate::{
    Error, ErrorKind, MemoryType, Result,
    base::{LeaseId, TransportId, prune},
    keys::{CannotStart, Picked, RouteQuery},
    lane::DirectPath,
    memory::{BufferRef, Cell, Cells, Domains, Storage},
    select::{Purpose, UsedPath},
    transfer::Io,
    uct::{Device, Memory, Streams, Uuid},
};

/// The transport that enqueues on the program's streams. Like allocation, this does not depend on
/// the settings' choice of paths.
pub(crate) fn stream_transport(domains: &Domains) -> Result<(TransportId, &dyn Streams)> {
    domains.generation.require_current()?;
    let mut transports = domains.transports.iter().enumerate();
    transports
        .find_map(|(transport, domain)| Some((transport, domain.md.as_deref().ok()?.streams()?)))
        .ok_or_else(|| Error::new(ErrorKind::NoPath, "no transport works with streams"))
}

/// Host memory as the streams of `device` reach it.
pub(crate) fn pin_for_streams(
    io: &mut Io,
    storage: &Arc<Storage>,
    device: Device,
) -> Result<Memory, CannotStart> {
    let (transport, _) = stream_transport(&io.domains)?;
    Ok(io.peers.ifaces.register(transport, storage, Some(device))?.unwrap_or(storage.memory))
}

/// A copy that a stream can make.
pub(crate) struct StreamCopy {
    pub local: Memory,
    pub remote: Memory,
    pub path: UsedPath,
    /// Both sides. A mapping also keeps its owner's revocation waiting.
    pub keep: Vec<BufferRef>,
}

/// Readies a transfer's route. The inner error says why a stream of `device` cannot take it alone.
pub(crate) fn plan_stream_copy(
    io: &mut Io,
    (lease, purpose): (LeaseId, Purpose),
    local: &Arc<Storage>,
    size: (usize, usize),
    (device, is_capturing): (Device, bool),
) -> Result<Result<StreamCopy>, CannotStart> {
    let query = RouteQuery { lease, purpose, local: Some(local), may_give_way: false };
    let cheapest = io.keys.pick_cheapest(&mut io.peers, query, size)?;
    if let Some(copy) = stream_copy(io, query, &cheapest, device) {
        return Ok(Ok(copy));
    }
    // A graph runs without the host, so a dearer route that it can take is the only one it has.
    if is_capturing {
        for route in io.keys.one_sided_routes(&mut io.peers, query, size)? {
            let picked = match io.keys.pick_route(&mut io.peers, query, route, size.0) {
                Err(CannotStart::Failed(_)) => continue,
                picked => picked?,
            };
            if let Some(copy) = stream_copy(io, query, &picked, device) {
                return Ok(Ok(copy));
            }
        }
    }
    let UsedPath { transport, protocol } = cheapest.path;
    let name = &io.domains.transports[usize::from(transport)].name;
    let why = match local.memory.device {
        Some(owner) if owner != device => "its buffer is not of the stream's context".into(),
        _ => format!("its path, {protocol} over {name}, needs the host"),
    };
    Ok(Err(Error::new(ErrorKind::NoPath, why)))
}

/// The copy on this route, if a stream of `device` reaches both sides.
fn stream_copy(
    io: &Io,
    query: RouteQuery<'_>,
    picked: &Picked,
    device: Device,
) -> Option<StreamCopy> {
    let (DirectPath { transport, registers, remote, .. }, local) = (picked.direct?, query.local?);
    let (of_streams, _) = stream_transport(&io.domains).ok()?;
    let ours = match registers {
        true => *local.registrations[transport].get()?.as_ref().ok()?.memory(),
        false => local.memory,
    };
    let is_mapped = io.domains.transports[transport].caps.map.has(remote.memory_type);
    let is_reached = |memory: &Memory| match memory.device {
        Some(owner) => owner == device && (is_mapped || transport == of_streams),
        None => transport == of_streams,
    };
    (is_reached(&ours) && is_reached(&remote)).then(|| {
        let keep = io.keys.leases[query.lease].mappings().chain([BufferRef::new(local)]).collect();
        StreamCopy { local: ours, remote, path: picked.path, keep }
    })
}

/// The pinned words that a worker shares with streams, and the counts of the signals that it raises.
#[derive(Default)]
pub(crate) struct StreamWords {
    cells: Arc<Cells>,
    /// The next page of cells, while it is being pinned.
    next_page: Option<BufferRef>,
    /// By key, so that all imports of one signal share their numbers. One outlives its imports
    /// while it has signals on their way, which the slot does not show yet.
    numberings: HashMap<Uuid, Arc<Mutex<Numbering>>>,
}

impl StreamWords {
    pub(crate) fn numbering(&mut self, key: Uuid) -> Arc<Mutex<Numbering>> {
        let numberings = &mut self.numberings;
        let lives = |it: &mut Arc<Mutex<Numbering>>| {
            Arc::get_mut(it).is_none_or(|it| !it.get_mut().is_idle())
        };
        if numberings.get_mut(&key).is_some_and(|it| !lives(it)) {
            numberings.remove(&key);
        }
        prune(numberings, lives);
        numberings.entry(key).or_default().clone()
    }

    pub(crate) fn take_cell(&mut self, io: &mut Io, device: Device) -> Result<Cell, CannotStart> {
        loop {
            if let Some(cell) = self.cells.take() {
                return Ok(cell);
            }
            let page = match self.next_page.take() {
                Some(page) => page,
                None => Storage::allocate(&io.domains, MemoryType::Host, Cells::PAGE, None)?.into(),
            };
            match pin_for_streams(io, &page, device) {
                Ok(registered) => self.cells.grow(page, registered),
                Err(stop) => {
                    self.next_page = matches!(stop, CannotStart::Wait(_)).then_some(page);
                    return Err(stop);
                }
            }
        }
    }
}
