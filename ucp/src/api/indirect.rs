//! Starts puts and gets of blocks whose indices are in a buffer.
//!
//! A stream runs one itself if it can. Otherwise it copies the indices at its place, so that its
//! later work may change them, and the host runs the transfer from there.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    indices::Indices,
    opened_stream::{OpenedStream, not_capturable},
    request::UNIT,
    rma::Move,
    stream::When,
};
use crate::{
    Blocks, Endpoint, Error, ErrorKind, MemoryType, OnStream, RemoteBlocks, RemoteRegion, Request,
    Result, Stream, WaitsFor,
    base::check_counts,
    keys::CannotStart,
    memory::{BufferRef, DeviceTickets, IndexCheck, Storage},
    request::{About, Continuation, Done, StreamPosition, Subject},
    select::Purpose,
    stream::{StreamCopy, plan_stream_copy},
    transfer::{IndexSource, Indirect, Remote},
    uct::{Device, IndexList, IndirectSide, IndirectTransfer, KeepAlive},
    worker::Engine,
};

/// A transfer that has been checked, but for its indices in buffers.
struct Prepared<'a> {
    endpoint: &'a Endpoint,
    purpose: Purpose,
    region: &'a RemoteRegion,
    work: Box<Indirect>,
}

/// Unless `holds` is set, a stream's later work waits only until the indices have been read.
pub(super) fn start(
    (endpoint, when, holds): (&Endpoint, When<'_>, bool),
    purpose: Purpose,
    (ours, local): (&Blocks, Indices<'_>),
    (theirs, remote): (&RemoteBlocks, Indices<'_>),
) -> Result<Request> {
    if let Some((local, remote)) = local.on_host().zip(remote.on_host()) {
        let transfer = endpoint.blocks(purpose, (ours, local), (theirs, remote))?;
        return match when {
            When::Now => endpoint.start_list(transfer),
            _ => OnStream { of: endpoint, when }.start_move(transfer),
        };
    }
    let (domains, region) = (endpoint.shared.domains(), &theirs.region);
    let storage = ours.buffer.usable(domains, purpose == Purpose::Get)?;
    let (local, count) = local.check(domains, "local", ours.stride)?;
    let (remote, remote_count) = remote.check(domains, "remote", theirs.stride)?;
    check_counts(count, remote_count)?;
    if ours.stride.bytes_with(theirs.stride, "remote", count)? == 0 {
        return endpoint.start_move(Move { purpose, region, operand: None });
    } else if count > IndirectTransfer::MAX_COUNT {
        let most = IndirectTransfer::MAX_COUNT;
        let message = format!("{count} indices in a buffer are over the limit of {most}");
        return Err(Error::new(ErrorKind::InvalidArgument, message));
    }
    endpoint.check_region(purpose, region)?;
    let work = Box::new(Indirect {
        local: BufferRef::new(storage),
        size: ours.stride.block_size,
        count,
        lists: [local, remote],
        check: None,
        snapshots: None,
    });
    let transfer = Prepared { endpoint, purpose, region, work };
    match when {
        When::On(stream) => transfer.on_stream(stream, holds),
        When::After(_) => transfer.by_task(&when.position(&endpoint.shared)?),
        When::Now => {
            let operation = if purpose == Purpose::Get { "get" } else { "put" };
            transfer
                .index_buffers()
                .chain([&transfer.work.local])
                .try_for_each(|it| it.admit(operation))?;
            transfer.by_task(&StreamPosition::default())
        }
    }
}

/// The devices that have the lists.
fn devices_of(sides: [IndirectSide<'_>; 2]) -> impl Iterator<Item = Device> {
    sides.into_iter().filter_map(|side| match side.indices {
        IndexList::Device(list) => Some(list.device),
        IndexList::Host(_) => None,
    })
}

impl Prepared<'_> {
    fn remote(&self) -> Remote<'_> {
        (self.region.info(), self.region.placement())
    }

    fn index_buffers(&self) -> impl Iterator<Item = &BufferRef> {
        self.work.lists.iter().filter_map(|list| match &list.indices {
            IndexSource::Buffer(storage, ..) => Some(storage),
            IndexSource::Host(_) => None,
        })
    }

    fn is_fenced(&self) -> Result<bool> {
        let engine = self.endpoint.shared.lock()?;
        let conn = engine.io.peers.connections.get(self.endpoint.link.id);
        Ok(conn.is_some_and(|conn| conn.order.is_fenced()))
    }

    fn new_check(&self, device: Device) -> Result<Arc<IndexCheck>> {
        let take =
            |Engine { io, stream_words, .. }: &mut Engine| stream_words.take_cell(io, device);
        let (cell, direction) = (self.endpoint.shared.block_on(take)?, self.purpose.direction());
        let blocks = self.work.lists.each_ref().map(|list| list.blocks);
        Ok(Arc::new(IndexCheck { cell, direction, blocks }))
    }

    fn by_task(mut self, position: &StreamPosition) -> Result<Request> {
        let device = self.work.sides(self.remote()).ok().and_then(|it| devices_of(it).next());
        // Where nothing can be pinned for the report, the host reads the indices.
        self.work.check = device.and_then(|device| self.new_check(device).ok());
        if position.holds_stream() {
            position.keep(DeviceTickets::unless_blocked(&self.work.local));
        }
        let (Endpoint { shared, link, .. }, lease) = (self.endpoint, self.region.lease());
        let engine = &mut *shared.lock()?;
        let io = &mut engine.io;
        io.peers.connections.open(link)?;
        io.keys.leases[lease].require_live()?;
        let (task, request) = io.spawn_indirect((lease, self.purpose), self.work);
        position.then(&mut io.requests, Continuation::StartTask(io.tasks.defer(task)));
        io.requests.hold_stream(request, position);
        Ok(Request::new(shared, engine, request, UNIT))
    }

    fn on_stream(mut self, stream: Stream, holds: bool) -> Result<Request> {
        let opened = OpenedStream::new(&self.endpoint.shared, stream)?;
        let is_capturing = opened.queue.is_capturing();
        let planned = self.endpoint.shared.block_on(|engine| self.plan(engine, &opened))?;
        // Such a copy takes the whole GPU, so the stream's later work would gain nothing by going on.
        let is_within_gpu = self.work.local.memory.memory_type == MemoryType::Cuda
            && self.region.memory_type() == MemoryType::Cuda
            && self.region.info().device == Some(opened.device.uuid);
        match planned {
            Err(why) if is_capturing => return Err(not_capturable(why)),
            Ok(ref copy) if holds || is_capturing || is_within_gpu => {
                if let Some(request) = self.by_stream(&opened, copy)? {
                    return Ok(request);
                }
            }
            _ => {}
        }
        // What is before a fence may write the indices, so then they are read only behind it.
        // Otherwise a waiting stream should leave the host nothing more to fetch from the GPU.
        let has_all =
            !(holds && self.is_fenced()?) && self.snapshot(&opened, holds || planned.is_err())?;
        self.by_task(&opened.position(holds || !has_all)?)
    }

    /// The inner error says why the stream cannot make the copy.
    fn plan(
        &self,
        Engine { io, .. }: &mut Engine,
        opened: &OpenedStream<'_>,
    ) -> Result<Result<StreamCopy>, CannotStart> {
        io.peers.connections.open(&self.endpoint.link)?;
        let Indirect { local, size, count, .. } = &*self.work;
        let (route, size) = ((self.region.lease(), self.purpose), (size * count, *count));
        let why = match self.work.sides(self.remote()) {
            Err(why) => why,
            Ok(sides) if devices_of(sides).any(|device| device != opened.device) => {
                "its indices are not of the stream's context"
            }
            Ok(_) if !opened.queue.indirect().copies() => {
                "the settings allow no kernel, so the host must read its indices"
            }
            Ok(_) => return plan_stream_copy(io, route, local, size, opened.target()),
        };
        Ok(Err(Error::new(ErrorKind::NoPath, why)))
    }

    /// Gives `None` behind a fence, where the host must start the transfer.
    fn by_stream(&self, opened: &OpenedStream<'_>, copy: &StreamCopy) -> Result<Option<Request>> {
        let Endpoint { shared, link, .. } = self.endpoint;
        let Ok(sides) = self.work.sides(self.remote()) else { return Ok(None) };
        let check = self.new_check(opened.device)?;
        let cell = (!opened.queue.is_capturing()).then(|| opened.take_cell()).transpose()?;
        let tracked = {
            let io = &mut shared.lock()?.io;
            io.peers.connections.open(link)?;
            let conn = &mut io.peers.connections[link.id];
            match cell {
                Some(_) if conn.order.is_fenced() => return Ok(None),
                Some(cell) => {
                    let about =
                        About::transfer(self.purpose, link.peer, self.work.size * self.work.count);
                    let about = About { waits_for: WaitsFor::Stream, ..about };
                    Some((
                        conn.admit(&mut io.requests, about, Subject::Other),
                        Some(copy.path),
                        cell,
                    ))
                }
                None => {
                    conn.order.watch_replays(check.clone());
                    None
                }
            }
        };
        let used = Vec::from_iter(copy.keep.iter().chain(self.index_buffers()).cloned());
        let mut keep: Vec<KeepAlive> = vec![Box::new((used, check.clone()))];
        let transfer = self.work.transfer((sides, &check), [copy.local, copy.remote], 0);
        // SAFETY: the plan found both sides and the lists reachable, the blocks lie inside their
        // memory, and `keep` goes to the graph or to the watch of the report behind the copy.
        let copied = unsafe { opened.queue.indirect().copy(&transfer, &mut keep) };
        let Some(tracked) = tracked else { return opened.end_captured(copied, keep).map(Some) };
        let done = Done { value: 0, bytes: transfer.size * transfer.count, path: Some(copy.path) };
        let copied = (copied.map(|()| done), Some(check));
        // SAFETY: there are no steps.
        unsafe { opened.end_eager(tracked, copied, (&[], None, None), keep) }.map(Some)
    }

    /// Has the stream copy the lists that it reaches, and puts the copies in their place. Says
    /// whether it reaches all that are in buffers.
    fn snapshot(&mut self, opened: &OpenedStream<'_>, to_host: bool) -> Result<bool> {
        let (cell, count) = (opened.take_cell()?, self.work.count);
        let (mut originals, mut copies, mut has_all) = (Vec::new(), Vec::new(), true);
        let enqueued = self.work.lists.iter_mut().try_for_each(|list| {
            let on_device = list.on_device(count).filter(|it| it.device == opened.device);
            let IndexSource::Buffer(storage, offset, _) = &mut list.indices else { return Ok(()) };
            has_all &= on_device.is_some();
            let Some(on_device) = on_device else { return Ok(()) };
            originals.push(storage.clone());
            // SAFETY: the list and its copy are kept until the stream's report, below.
            let memory = unsafe {
                opened.queue.indirect().snapshot((on_device, count), to_host, &mut copies)
            }?;
            // The task keeps this memory. As the storage's owner it would count as a free, which
            // waits while any stream does.
            (*storage, *offset) = (Storage::new(&storage.domains, memory, ()).into(), 0);
            Result::Ok(())
        });
        let copies = self.work.snapshots.insert(Arc::new(Mutex::new(copies))).clone();
        let kept = opened.abandon(cell, vec![Box::new((originals, copies))], None);
        enqueued.and(kept).map(|()| has_all)
    }
}
