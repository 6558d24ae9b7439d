//! A worker's iface of each transport: polling and arming them, and getting them ready for memory.
//!
//! Preparing a device or registering memory may block, so it runs on the background thread and
//! the caller is told to wait.

use std::{os::fd::BorrowedFd, sync::Arc, time::Duration};

use foldhash::HashSet;

use super::post::DirectPath;
use crate::{
    Access, MemoryType, Reason, Refusal, Result,
    base::{TransportId, WaitFor},
    memory::{
        BufferRef, DeviceTickets, Domain, Domains, KeptTicket, Storage, not_for_borrowed, own_peer,
    },
    select::Verdict,
    sys::EventSender,
    uct::{
        Attachment, Device, DeviceRates, Endpoint, Event, Iface, Memory, Readiness, Uuid,
        start_thread,
    },
};

/// Why a path cannot be used now.
pub(crate) enum NotReady {
    Wait(WaitFor),
    Refused(Arc<Refusal>),
}

impl<T: Into<Arc<Refusal>>> From<T> for NotReady {
    fn from(refusal: T) -> Self {
        Self::Refused(refusal.into())
    }
}

pub(crate) fn unsupported(message: &str) -> Refusal {
    Refusal::new(Reason::Unsupported, message)
}

/// Background work that has ended.
pub(crate) enum IfaceEvent {
    /// The event keeps the storage, so that no other one gets its id meanwhile.
    Registered(BufferRef, TransportId),
    DevicePrepared(TransportId, Device, Result<(), Refusal>),
    Surveyed,
}

/// One transport in one worker.
pub(crate) struct LocalTransport {
    /// Its endpoint to itself, if it is a mem_type endpoint.
    to_self: Option<Box<dyn Endpoint>>,
    iface: Result<Box<dyn Iface>, Refusal>,
    /// The devices that it was prepared for; `None` while that is under way.
    devices: Vec<(Device, Option<Verdict>)>,
}

impl LocalTransport {
    fn open(domain: &Domain) -> Self {
        let iface = match domain.usage.payload || domain.usage.control {
            true => domain.md().and_then(|md| md.open_iface()),
            false => Err(domain.disabled("leaves it out")),
        };
        Self { iface, to_self: None, devices: Vec::new() }
    }

    pub(crate) fn has_device(&self) -> bool {
        !self.devices.is_empty()
    }
}

pub(crate) struct Ifaces {
    domains: Arc<Domains>,
    transports: Vec<LocalTransport>,
    /// The transports that have an endpoint or a channel, and so must be polled.
    active: Vec<TransportId>,
    is_armed: bool,
    /// There is new work that the armed ifaces would not report.
    needs_progress: bool,
    under_way: HashSet<WaitFor>,
    events: EventSender<IfaceEvent>,
}

impl Ifaces {
    pub(crate) fn open(domains: &Arc<Domains>, events: EventSender<IfaceEvent>) -> Self {
        Self {
            transports: domains.transports.iter().map(LocalTransport::open).collect(),
            domains: domains.clone(),
            active: Vec::new(),
            is_armed: true,
            needs_progress: false,
            under_way: HashSet::default(),
            events,
        }
    }

    /// The caller drops the transports outside the lock.
    pub(crate) fn close(&mut self) -> Vec<LocalTransport> {
        self.active.clear();
        std::mem::take(&mut self.transports)
    }

    pub(crate) fn get(&self, transport: TransportId) -> Result<&dyn Iface, Refusal> {
        self.transports[transport].iface.as_deref().map_err(Refusal::clone)
    }

    pub(crate) fn get_mut(
        &mut self,
        transport: TransportId,
    ) -> Result<&mut Box<dyn Iface>, Refusal> {
        self.transports[transport].iface.as_mut().map_err(|refusal| refusal.clone())
    }

    #[inline(always)]
    pub(crate) fn endpoint_to_self(
        &mut self,
        transport: TransportId,
    ) -> Option<&mut Box<dyn Endpoint>> {
        self.transports[transport].to_self.as_mut()
    }

    /// Has each poll from now on include this transport.
    pub(crate) fn activate(&mut self, transport: TransportId) {
        if !self.active.contains(&transport) {
            self.active.push(transport);
        }
        self.mark_needs_progress();
    }

    #[inline(always)]
    pub(crate) fn progress(&mut self, events: &mut Vec<Event>) {
        for &transport in &self.active {
            if let Ok(iface) = &mut self.transports[transport].iface {
                iface.progress(events);
            }
        }
    }

    /// Notes that something has been started which only a poll will finish.
    #[inline(always)]
    pub(crate) fn mark_needs_progress(&mut self) {
        self.needs_progress |= self.is_armed;
    }

    #[inline(always)]
    pub(crate) fn needs_progress(&self) -> bool {
        self.needs_progress
    }

    /// Asks the ifaces for wake-ups, and says whether all were idle. `watch` says whether it could
    /// watch a descriptor, and `poll_after` is called for each iface that none speaks for.
    pub(crate) fn arm(
        &mut self,
        mut watch: impl FnMut(BorrowedFd<'_>) -> bool,
        mut poll_after: impl FnMut(Option<Duration>),
    ) -> bool {
        for &transport in &self.active {
            let Ok(iface) = &mut self.transports[transport].iface else { continue };
            match iface.arm() {
                Readiness::Busy => {
                    self.disarm();
                    return false;
                }
                Readiness::PollAfter(time) => poll_after(Some(time)),
                Readiness::Idle => {}
            }
            if iface.wake_fd().is_some_and(|fd| !watch(fd)) {
                poll_after(None);
            }
        }
        self.is_armed = true;
        true
    }

    pub(crate) fn disarm(&mut self) {
        (self.is_armed, self.needs_progress) = (false, false);
        for &transport in &self.active {
            self.transports[transport].iface.iter_mut().for_each(|iface| iface.disarm());
        }
    }

    /// Returns what the tasks that may now go on are waiting for.
    pub(crate) fn on_event(&mut self, event: IfaceEvent) -> WaitFor {
        match event {
            IfaceEvent::Registered(storage, transport) => {
                let registration = WaitFor::Registration(storage.id(), transport);
                self.under_way.remove(&registration);
                registration
            }
            IfaceEvent::DevicePrepared(transport, device, result) => {
                let mut devices = self.transports[transport].devices.iter_mut();
                if let Some((_, verdict)) = devices.find(|(known, _)| *known == device) {
                    *verdict = Some(result.map_err(Arc::new));
                }
                WaitFor::Device(transport)
            }
            IfaceEvent::Surveyed => {
                self.under_way.remove(&WaitFor::Survey);
                WaitFor::Survey
            }
        }
    }

    /// The mem_type endpoint's path to `other`. One of it and `local` is device memory.
    pub(crate) fn mem_type_path(
        &mut self,
        local: Option<&Arc<Storage>>,
        other: &Arc<Storage>,
    ) -> Result<DirectPath, NotReady> {
        let on_device = local.filter(|local| !local.is_host());
        let Memory { memory_type, device, .. } = on_device.unwrap_or(other).memory;
        let transport = self.domains.copier(memory_type)?.transport;
        if self.transports[transport].to_self.is_none() {
            let peer = own_peer(self.domains.identity, self.get(transport)?);
            self.transports[transport].to_self = Some(self.get_mut(transport)?.connect(&peer)?);
            self.activate(transport);
        }
        if let Some(device) = device {
            self.prepare_device(transport, device)?;
        }
        let registers = self.register_local(transport, local, device)?;
        let remote = self.register(transport, other, device)?.unwrap_or(other.memory);
        Ok(DirectPath { transport, to_self: true, flipped: on_device.is_some(), registers, remote })
    }

    /// Says whether the transport needed the registration.
    pub(crate) fn register_local(
        &mut self,
        transport: TransportId,
        local: Option<&Arc<Storage>>,
        device: Option<Device>,
    ) -> Result<bool, NotReady> {
        local.map_or(Ok(false), |local| Ok(self.register(transport, local, device)?.is_some()))
    }

    /// The storage as this transport has registered it, or `None` if it needs no registration.
    pub(crate) fn register(
        &mut self,
        transport: TransportId,
        storage: &Arc<Storage>,
        device: Option<Device>,
    ) -> Result<Option<Memory>, NotReady> {
        if !self.domains.transports[transport].caps.register.has(storage.memory.memory_type) {
            return Ok(None);
        }
        if let Some(registration) = storage.registrations[transport].get() {
            return Ok(Some(*registration.as_ref().map_err(Arc::clone)?.memory()));
        }
        if let Some((_, why)) =
            storage.failed_registrations.lock().extract_if(.., |it| it.0 == transport).next()
        {
            return Err(why.into());
        }
        let registration = WaitFor::Registration(storage.id(), transport);
        if self.under_way.insert(registration) {
            let storage = BufferRef::new(storage);
            self.events.send_after(move || {
                register_once(&storage, transport, device);
                IfaceEvent::Registered(storage, transport)
            });
        }
        Err(NotReady::Wait(registration))
    }

    pub(crate) fn prepare_device(
        &mut self,
        transport: TransportId,
        device: Device,
    ) -> Result<(), NotReady> {
        let wait = NotReady::Wait(WaitFor::Device(transport));
        let devices = &mut self.transports[transport].devices;
        if let Some(at) = devices.iter().position(|(known, _)| *known == device) {
            let verdict = devices[at].1.clone().ok_or(wait)?;
            // A failure may pass, as a lack of memory does, so the next key tries again.
            return Ok(verdict.inspect_err(|_| drop(devices.remove(at)))?);
        }
        let setup = self.get_mut(transport)?.prepare(device);
        self.transports[transport].devices.push((device, setup.is_none().then_some(Ok(()))));
        let Some(setup) = setup else { return Ok(()) };
        self.events.send_after(move || IfaceEvent::DevicePrepared(transport, device, setup()));
        Err(wait)
    }

    /// The rates between two devices, where the machine tells them. Reading it can take a second,
    /// so it gets a thread of its own: on the background thread it would pass for a blocked driver.
    pub(crate) fn device_rates(
        &mut self,
        memory: MemoryType,
        (ours, theirs): (Device, Uuid),
    ) -> Result<Option<DeviceRates>, NotReady> {
        let rates =
            move |domains: &Domains| domains.device_access(memory).ok()?.rates(ours, theirs);
        let is_slow = self.domains.device_access(memory).is_ok_and(|it| !it.is_surveyed(ours));
        if !is_slow {
            return Ok(rates(&self.domains));
        }
        if !self.under_way.contains(&WaitFor::Survey) {
            let (domains, events) = (self.domains.clone(), self.events.clone());
            let survey = move || {
                rates(&domains);
                events.send(IfaceEvent::Surveyed);
            };
            if start_thread("ferrolane-survey", survey).is_err() {
                return Ok(rates(&self.domains));
            }
            self.under_way.insert(WaitFor::Survey);
        }
        Err(NotReady::Wait(WaitFor::Survey))
    }

    /// Makes a transport's ticket for a region. A network adapter also gives a remote key, which the
    /// caller must drop before it lets go of the memory. Other tickets of device memory are in `made`.
    pub(crate) fn export(
        &mut self,
        transport: TransportId,
        (memory, is_borrowed): (&Memory, bool),
        access: Access,
        made: Option<&DeviceTickets>,
    ) -> Option<Result<(KeptTicket, Option<Attachment>), Refusal>> {
        let keys = self.domains.transports[transport].keys_for(memory)?;
        let iface = self.transports[transport].iface.as_mut().map_err(|refusal| refusal.clone());
        Some(iface.and_then(|iface| match iface.exporter() {
            _ if is_borrowed && !keys.has_coarse_tickets() => Err(not_for_borrowed()),
            None => {
                let export = || keys.export(memory, access).map(KeptTicket::new);
                Ok((made.and_then(|it| it.get(transport)).unwrap_or_else(export)?, None))
            }
            Some(exporter) => {
                // SAFETY: the caller keeps the memory for longer than the key.
                let (ticket, key) = unsafe { exporter.export(memory, access) }?;
                Ok((KeptTicket::new(ticket), Some(key)))
            }
        }))
    }
}

/// Only the background thread calls this, so no two registrations race.
fn register_once(storage: &Storage, transport: TransportId, device: Option<Device>) {
    if storage.registrations[transport].get().is_none() {
        match register_now(storage, transport, device) {
            // A shortage of pinned memory may pass.
            Err(why) if why.reason == Reason::Failed => {
                storage.failed_registrations.lock().push((transport, why))
            }
            verdict => drop(storage.registrations[transport].set(verdict)),
        }
    }
}

fn register_now(
    storage: &Storage,
    transport: TransportId,
    device: Option<Device>,
) -> Verdict<Attachment> {
    let registrar = storage.domains.transports[transport].md()?.registrar();
    let registrar = registrar.ok_or_else(|| unsupported("it cannot register memory"))?;
    // SAFETY: the attachment goes into the storage, which drops it before the memory's owner.
    Ok(unsafe { registrar.register(&storage.memory, device) }?)
}
