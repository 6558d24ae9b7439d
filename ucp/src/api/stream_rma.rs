//! Puts, gets and signals that are ordered with a stream. The stream runs them itself if it can.
//! Otherwise the host runs them when the stream gets there.

use std::sync::atomic::Ordering::Relaxed;

use parking_lot::MutexGuard;

use super::{
    opened_stream::{OpenedStream, not_capturable},
    request::UNIT,
    rma::Move,
    stream::When,
};
use crate::{
    Error, ErrorKind, OnStream, Protocol, RemoteSignal, Request, Result, WaitsFor,
    keys::CannotStart,
    lane::Operand,
    memory::{Cell, DeviceTickets},
    request::{About, Done, StreamPosition, Subject, UserOperation},
    select::{Purpose, UsedPath},
    stream::{
        Numbering, RaiseSpec, SignalSlotRef, StreamCopy, pin_for_streams, plan_stream_copy,
        start_at,
    },
    transfer::Views,
    uct::{KeepAlive, Layout, Memory, Step},
    worker::Engine,
};

/// A signal whose numbering is locked, so that no other thread raises it meanwhile.
struct Raising<'a> {
    signal: &'a RemoteSignal,
    numbering: MutexGuard<'a, Numbering>,
}

/// What a stream needs to run the operation without the host.
struct Direct {
    copy: Option<StreamCopy>,
    /// The signal's slot, and the slot's memory as the device addresses it.
    slot: Option<(SignalSlotRef, Memory)>,
    /// What the operation adds to the counters.
    done: Done,
    /// The operation's request, and the cell that reports its end. `None` while a graph is
    /// captured.
    tracked: Option<(UserOperation, Option<UsedPath>, Cell)>,
}

impl Move<'_> {
    #[inline]
    pub(super) fn require_allocated(&self) -> Result<()> {
        let Some(Operand::Move { local, .. }) = self.operand else { return Ok(()) };
        local.require_allocated()
    }
}

impl OnStream<'_> {
    pub(super) fn move_and_raise(
        &self,
        mut transfer: Option<Move<'_>>,
        signal: Option<&RemoteSignal>,
    ) -> Result<Request> {
        if let Some(empty) = transfer.take_if(|it| it.operand.is_none()) {
            let request = self.of.start_move(empty)?;
            if signal.is_none() {
                return Ok(request);
            }
        }
        if let Some(transfer) = transfer {
            self.of.check_region(transfer.purpose, transfer.region)?;
            transfer.require_allocated()?;
        }
        signal.map_or(Ok(()), |signal| signal.check_endpoint(self.of))?;
        let raising = signal.map(|signal| Raising { signal, numbering: signal.numbering.lock() });
        let When::On(stream) = self.when else {
            return self.by_host(&self.when.position(&self.of.shared)?, transfer, raising);
        };
        let opened = OpenedStream::new(&self.of.shared, stream)?;
        match self.of.shared.block_on(|engine| self.plan(engine, &opened, transfer, signal))? {
            Ok(direct) => by_stream(&opened, direct, transfer, raising),
            Err(why) if opened.queue.is_capturing() => Err(not_capturable(why)),
            // A signal with no transfer need not hold the stream, unless later work on the stream
            // may raise the next signal.
            Err(_) => {
                let hold = raising.as_ref().is_none_or(|it| it.numbering.on_device);
                self.by_host(&opened.position(hold || transfer.is_some())?, transfer, raising)
            }
        }
    }

    /// Prepares for the stream to run the operation itself. The inner error says why it cannot, and
    /// so why the host must.
    fn plan(
        &self,
        Engine { io, stream_words, .. }: &mut Engine,
        opened: &OpenedStream<'_>,
        transfer: Option<Move<'_>>,
        signal: Option<&RemoteSignal>,
    ) -> Result<Result<Direct>, CannotStart> {
        let needs_host = |why: String| Ok(Err(Error::new(ErrorKind::NoPath, why)));
        let mut direct = Direct { copy: None, slot: None, done: Done::default(), tracked: None };
        io.peers.connections.open(&self.of.link)?;
        if let Some(Move { purpose, region, operand }) = transfer
            && let Some(Operand::Move { local, layout, bytes }) = operand
        {
            let (lease, size) = (region.lease(), (bytes, layout.count()));
            match plan_stream_copy(io, (lease, purpose), local, size, opened.target())? {
                Ok(copy) => {
                    direct.done = Done { value: 0, bytes, path: Some(copy.path) };
                    direct.copy = Some(copy);
                }
                Err(why) => return Ok(Err(why)),
            }
        }
        if let Some(signal) = signal {
            let (storage, transport) = match io.keys.map_signal(&io.peers, signal.region.lease())? {
                Ok(mapped) => mapped,
                Err(why) => return needs_host(format!("the signal cannot be mapped: {why}")),
            };
            let slot = SignalSlotRef { storage, offset: signal.offset };
            if direct.copy.is_none() {
                let path = Some(UsedPath { transport, protocol: Protocol::Mapped });
                direct.done = Done { value: 0, bytes: size_of::<u64>(), path };
            }
            match pin_for_streams(io, &slot.storage, opened.device) {
                Ok(pinned) => direct.slot = Some((slot.clone(), slot.within(&pinned))),
                Err(CannotStart::Failed(why)) => return Ok(Err(why)),
                Err(wait) => return Err(wait),
            }
        }
        if !opened.queue.is_capturing() {
            if io.peers.connections[self.of.link.id].order.is_fenced() {
                return needs_host("it is behind a fence".into());
            }
            let cell = stream_words.take_cell(io, opened.device)?;
            let conn = &mut io.peers.connections[self.of.link.id];
            let purpose = transfer.map_or(Purpose::Atomic, |it| it.purpose);
            let about = About::transfer(purpose, conn.link.peer, direct.done.bytes);
            let about = About { waits_for: WaitsFor::Stream, ..about };
            direct.tracked =
                Some((conn.admit(&mut io.requests, about, Subject::Other), direct.done.path, cell));
        }
        Ok(Ok(direct))
    }

    fn by_host(
        &self,
        position: &StreamPosition,
        transfer: Option<Move<'_>>,
        raising: Option<Raising<'_>>,
    ) -> Result<Request> {
        let shared = &self.of.shared;
        let transfer = transfer.and_then(|it| Some((it.region.lease(), it.purpose, it.operand?)));
        if position.holds_stream() {
            position.keep(
                transfer.and_then(|(.., operand)| DeviceTickets::unless_blocked(operand.local()?)),
            );
        }
        let engine = &mut *shared.lock()?;
        engine.io.peers.connections.open(&self.of.link)?;
        transfer.map_or(Ok(()), |(lease, ..)| engine.io.keys.leases[lease].require_live())?;
        let id = match (transfer, raising) {
            (_, Some(Raising { signal, mut numbering })) => {
                let (lease, offset) = (signal.region.lease(), signal.offset);
                let mapped = match engine.io.keys.map_signal(&engine.io.peers, lease) {
                    Ok(mapping) => {
                        mapping.ok().map(|(storage, _)| SignalSlotRef { storage, offset })
                    }
                    Err(CannotStart::Failed(error)) => return Err(error),
                    // The signal is not mapped yet, so no stream can have raised it.
                    Err(CannotStart::Wait(_)) => None,
                };
                let follows = mapped.as_ref().is_some_and(|it| numbering.before_raising(it.get()));
                let after = (follows && !numbering.on_device).then_some(numbering.issued);
                (numbering.issued, numbering.last) = (numbering.next(), None);
                let (queue, user) = (numbering.by_host.clone(), numbering.user());
                let spec = RaiseSpec { lease, offset, mapped, after, queue, user };
                let (put, raise) = engine.raises.start(&mut engine.io, position, transfer, spec);
                let request = put.map_or(raise, |put| engine.group(vec![put, raise]));
                engine.io.requests.hold_stream(request, position);
                request
            }
            (Some(transfer), None) => start_at(&mut engine.io, position, transfer),
            (None, None) => return Ok(Request::ready(Ok(()))),
        };
        Ok(Request::new(shared, engine, id, UNIT))
    }
}

fn by_stream(
    opened: &OpenedStream<'_>,
    Direct { copy, slot, done, tracked }: Direct,
    transfer: Option<Move<'_>>,
    mut raising: Option<Raising<'_>>,
) -> Result<Request> {
    let mut keep: Vec<KeepAlive> = Vec::with_capacity(4);
    let mut copied = Ok(done);
    if let Some(StreamCopy { local, remote, keep: sides, .. }) = copy
        && let Some(Move { purpose, region, operand }) = transfer
        && let Some(Operand::Move { local: storage, layout, bytes }) = operand
    {
        keep.push(Box::new(sides));
        let direction = purpose.direction();
        // SAFETY: the plan found both sides reachable, the spans were checked with the transfer,
        // and `keep` goes to the graph or to the watch of the report behind the copy.
        let mut copy = |layout: Layout<'_>| unsafe {
            opened.queue.copy(direction, &local, &remote, layout, &mut keep)
        };
        copied = match Views::of(Some(storage), region.placement().as_ref()) {
            Some(views) => views.for_each_part(direction, (layout, bytes), copy),
            None => copy(layout),
        }
        .map(|()| done);
    }
    let (mut steps, mut waiting) = (smallvec::SmallVec::<[Step; 2]>::new(), None);
    let raised = slot.as_ref().map(|(slot, _)| slot.clone());
    if let (Some((slot, words)), Some(Raising { numbering, .. })) = (slot, &mut raising) {
        slot.get().peer_maps_device.store(1, Relaxed);
        let follows = numbering.before_raising(slot.get());
        numbering.on_device |= tracked.is_none();
        if numbering.on_device {
            steps.push(Step::RaiseSignal(words));
        } else {
            // Counts must be stored in order, so wait for the previous one if this stream did not
            // store it.
            if follows && numbering.last != Some(opened.key) {
                steps.push(Step::Await(words, numbering.issued));
                waiting = Some(opened.waiting());
            }
            steps.push(Step::SetSignal(words, numbering.next()));
        }
        keep.push(Box::new((slot, numbering.user())));
    }
    // SAFETY: `keep` has the slot's pinned mapping, and goes to the graph or to a watch.
    let request = unsafe {
        match tracked {
            Some(tracked) => {
                opened.end_eager(tracked, (copied, None), (&steps, raised, waiting), keep)
            }
            None => opened.end_captured(copied.and_then(|_| opened.queue.enqueue(&steps)), keep),
        }
    }?;
    if let Some(Raising { mut numbering, .. }) = raising {
        (numbering.issued, numbering.last) = (numbering.next(), Some(opened.key));
    }
    Ok(request)
}
