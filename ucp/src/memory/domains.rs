//! A context's open transports, and what they say about memory.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize},
    },
    time::Duration,
};

use foldhash::HashSet;
use parking_lot::Mutex;

use super::{
    files::FileDomains,
    hook::Hook,
    overlap::Origins,
    providers::Providers,
    storage::{Class, ClassId},
};
use crate::{
    Error, ErrorKind, MemoryType, Reason, Refusal, Result,
    config::{Config, Named, Usage, tls},
    select::{Copier, Copiers, Job, Purpose, UsedPath, Verdict, mem_type},
    sys::Background,
    uct::{
        Attachment, Backing, Caps, CopyPool, Device, DeviceAccess, Environment, FileBackend,
        Identity, Iface, Keys, Md, Memory, MemoryTypes, Operation, Peer, Query, Scope, Transport,
        fork::Generation, gate,
    },
};

/// Transports are numbered in one byte on the wire.
pub(crate) const MAX_TRANSPORTS: usize = 64;

/// One transport in one context.
pub(crate) struct Domain {
    pub name: Arc<str>,
    pub caps: Arc<Caps>,
    pub usage: Usage,
    pub md: Result<Arc<dyn Md>, Refusal>,
    /// An iface that belongs to no worker. It answers whether the transport can reach its own
    /// process.
    own_iface: OnceLock<Result<Mutex<Box<dyn Iface>>, Refusal>>,
}

impl Domain {
    pub(crate) fn md(&self) -> Result<&dyn Md, Refusal> {
        self.md.as_deref().map_err(Refusal::clone)
    }

    /// `None` unless it exports this memory.
    pub(crate) fn keys_for(&self, memory: &Memory) -> Option<&dyn Keys> {
        let exports = self.usage.payload && self.caps.export.has(memory.memory_type);
        self.md().ok()?.keys().filter(|_| exports && memory.len > 0)
    }

    pub(crate) fn may_carry_payload(&self) -> Result<(), Refusal> {
        match self.usage {
            Usage { payload: true, .. } => Ok(()),
            Usage { control: true, .. } => Err(self.disabled("allows it only as an auxiliary")),
            _ => Err(self.disabled("leaves it out")),
        }
    }

    pub(crate) fn disabled(&self, how: &str) -> Refusal {
        Refusal::new(Reason::Disabled, format!("FERROLANE_TLS {how}"))
            .with_remedy(format!("allow {} there", self.name))
    }

    fn reaches_itself(&self, identity: Identity, needs: MemoryTypes) -> Result<(), Refusal> {
        let iface = self.own_iface.get_or_init(|| Ok(Mutex::new(self.md()?.open_iface()?)));
        let iface = iface.as_ref().map_err(Refusal::clone)?.lock();
        iface.reach(&Query::new(&own_peer(identity, &**iface), Scope::Device, needs))
    }
}

/// Describes an iface as a peer of itself, for copies within this process.
pub(crate) fn own_peer(identity: Identity, iface: &dyn Iface) -> Peer {
    Peer::new(identity, iface.address()).over_unix_socket(Some(std::process::id()))
}

/// What the buffers and the workers of a context share.
pub(crate) struct Domains {
    /// Sorted by name. A transport's index here is its id.
    pub transports: Vec<Domain>,
    pub files: FileDomains,
    pub config: Config,
    pub identity: Identity,
    pub generation: Generation,
    pub background: Background,
    pub hook: Option<Hook>,
    pub copy_pool: Arc<CopyPool>,
    /// Counts the polls that have copied megabytes. A spinning wait checks its time-out after each
    /// of them.
    pub long_polls: AtomicUsize,
    pub origins: Origins,
    /// The transports and reasons of the fallbacks that have been warned of.
    pub fallbacks: Mutex<HashSet<(u8, Reason)>>,
    /// A connection has had no RDMA, and any adapter of this host has been warned of.
    pub has_looked_for_adapters: AtomicBool,
    classes: Mutex<Vec<Class>>,
    providers: Providers,
    /// The mem_type endpoint's transport for each memory type, chosen when the type is first used
    /// or asked about.
    copiers: [OnceLock<Verdict<Copier>>; MemoryType::ALL.len()],
}

impl Domains {
    pub(crate) fn open(
        mut transports: Vec<Arc<dyn Transport>>,
        file_backends: &[Arc<dyn FileBackend>],
        config: Config,
        identity: Identity,
        background: Background,
    ) -> Result<Self> {
        let added = Vec::from_iter(transports.iter().map(|it| it.name().to_owned()));
        transports.sort_by(|a, b| a.name().cmp(b.name()));
        let wrong = |message| Err(Error::new(ErrorKind::Config, message));
        if let Some(twins) = transports.windows(2).find(|pair| pair[0].name() == pair[1].name()) {
            return wrong(format!("two transports are named `{}`", twins[0].name()));
        }
        if transports.len() > MAX_TRANSPORTS {
            return wrong(format!("a context takes at most {MAX_TRANSPORTS} transports"));
        }
        let mut environment = Environment::new(identity, config.values.clone());
        environment.copy_pool = Arc::new(CopyPool::new(config.copy_threads()?));
        let mds: Vec<_> = transports.iter().map(|transport| transport.open(&environment)).collect();
        let caps_of = |md: &Arc<dyn Md>| md.caps().clone();
        let caps =
            Vec::from_iter(mds.iter().map(|md| md.as_ref().map(caps_of).unwrap_or_default()));
        let named = transports.iter().zip(&mds).zip(&caps).map(|((transport, md), caps)| Named {
            name: transport.name(),
            aliases: transport.aliases(),
            channels: caps.messages.map(|messages| messages.needs_socket),
            moves_host_memory: caps.messages.is_some()
                || caps.link(Operation::Put, MemoryType::Host, MemoryType::Host).is_some(),
            refusal: md.as_ref().err(),
        });
        let usages = tls::parse(config.text("tls"), &named.collect::<Vec<_>>())
            .map_err(|why| config.wrong("tls", why))?;
        let transports = transports.iter().zip(mds).zip(caps).zip(usages);
        let transports = transports.map(|(((transport, md), caps), usage)| Domain {
            name: transport.name().into(),
            caps: Arc::new(caps),
            usage,
            md,
            own_iface: OnceLock::new(),
        });

        let (fallbacks, copiers) = Default::default();
        let transports: Vec<_> = transports.collect();
        Ok(Self {
            hook: Hook::start(&transports, &background),
            providers: Providers::rank(&transports, &added),
            transports,
            files: FileDomains::open(file_backends, &config, &environment)?,
            config,
            identity,
            generation: Generation::current(),
            background,
            copy_pool: environment.copy_pool,
            long_polls: AtomicUsize::new(0),
            origins: Origins::new()?,
            fallbacks,
            has_looked_for_adapters: AtomicBool::new(false),
            classes: Mutex::new(vec![Class::OPERANDS]),
            copiers,
        })
    }

    /// The number of this class, which is quicker to compare than the class.
    pub(crate) fn number_of(&self, class: Class) -> ClassId {
        let mut classes = self.classes.lock();
        let known = classes.iter().position(|known| *known == class);
        known.unwrap_or_else(|| {
            classes.push(class);
            classes.len() - 1
        }) as ClassId
    }

    /// Whether background work seems to be waiting for a stream, which may be waiting for that work.
    /// It finds out by being asked repeatedly.
    pub(crate) fn is_background_blocked(&self) -> bool {
        /// Some calls wait for the streams without keeping other threads out of the driver.
        const PATIENCE: Duration = Duration::from_millis(500);
        let mds = self.transports.iter().filter_map(|domain| domain.md.as_deref().ok());
        gate::is_closed()
            && (mds.filter_map(Md::streams).any(|streams| streams.is_driver_blocked())
                || self.background.has_been_in_a_job_for(PATIENCE))
    }

    /// Such as "direct over X".
    pub(crate) fn name_path(&self, UsedPath { transport, protocol }: UsedPath) -> String {
        format!("{protocol} over {}", self.transports[usize::from(transport)].name)
    }

    pub(crate) fn transport_named(&self, name: &str) -> Option<usize> {
        self.transports.iter().position(|domain| *domain.name == *name)
    }

    /// Every transport as a candidate for the mem_type endpoint. Probing initialises drivers.
    pub(crate) fn copier_candidates(
        &self,
        memory: MemoryType,
        probe: bool,
    ) -> Vec<Result<Copier, Refusal>> {
        let judge = |(transport, domain): (usize, &Domain)| {
            let md = domain.md()?;
            domain.may_carry_payload()?;
            let copier = mem_type::candidate(transport, &domain.caps, memory)?;
            if probe {
                md.probe()?;
            }
            domain.reaches_itself(self.identity, MemoryTypes::HOST | memory.into())?;
            Ok(copier)
        };
        self.transports.iter().enumerate().map(judge).collect()
    }

    /// The mem_type endpoint's transport. The first call for a type initialises its driver.
    pub(crate) fn copier(&self, memory: MemoryType) -> Verdict<&Copier> {
        let copier = self.copiers[memory as usize].get_or_init(|| self.choose_copier(memory, true));
        copier.as_ref().map_err(Arc::clone)
    }

    /// Whether the choice for this type is final, so that [`Self::copiers`] will not change for it.
    pub(crate) fn knows_copier(&self, memory: MemoryType) -> bool {
        memory.is_host() || self.copiers[memory as usize].get().is_some()
    }

    /// The mem_type endpoints as far as they are known without initialising a driver.
    pub(crate) fn copiers(&self, types: MemoryTypes) -> Copiers {
        let known = |memory: MemoryType| {
            let fixed = self.copiers[memory as usize].get().cloned();
            (memory, fixed.unwrap_or_else(|| self.choose_copier(memory, false)))
        };
        Copiers((types - MemoryTypes::HOST).types().map(known).collect())
    }

    fn choose_copier(&self, memory: MemoryType, probe: bool) -> Verdict<Copier> {
        let candidates = self.copier_candidates(memory, probe);
        mem_type::choose(&candidates).cloned().ok_or_else(|| {
            let near_misses =
                self.transports.iter().zip(&candidates).filter_map(|(domain, verdict)| {
                    let refusal =
                        verdict.as_ref().err().filter(|_| domain.caps.access.has(memory))?;
                    Some(format!("\n  {}: {refusal}", domain.name))
                });
            Arc::new(mem_type::no_copier(memory, &near_misses.collect::<String>()))
        })
    }

    /// Initialises the drivers of the allowed transports that access these device types.
    pub(crate) fn probe(&self, types: MemoryTypes) {
        let types = types - MemoryTypes::HOST;
        for domain in &self.transports {
            if domain.usage.payload && domain.caps.access.intersects(types) {
                // The result is not needed here: the transport's address and reach reflect it from
                // now on.
                let _ = domain.md().and_then(Md::probe);
            }
        }
        types.types().for_each(|memory| drop(self.copier(memory)));
    }

    /// Refuses a memory type that nothing could move to or from the host.
    pub(crate) fn require_copier(&self, memory: MemoryType) -> Result<()> {
        if !memory.is_host() {
            self.copier(memory)
                .map_err(|refusal| Error::new(ErrorKind::NoPath, &refusal.message))?;
        }
        Ok(())
    }

    /// The memory domains, the most suitable for this type first. Transports that the settings
    /// leave out are included, since they may still allocate and detect memory.
    fn mds(&self, best_for: MemoryType) -> impl Iterator<Item = &dyn Md> {
        let ranked = self.providers.of(best_for).iter();
        ranked.filter_map(|&transport| self.transports[transport].md.as_deref().ok())
    }

    pub(crate) fn allocate(
        &self,
        memory: MemoryType,
        len: usize,
        ordinal: Option<u32>,
    ) -> Result<Attachment> {
        self.generation.require_current()?;
        self.require_copier(memory)?;
        let mut able = self.mds(memory).filter(|md| md.caps().allocate.has(memory));
        match able.find_map(Md::allocator) {
            Some(allocator) => allocator.allocate(memory, len, ordinal),
            None if memory.is_host() => {
                let mut pages = memmap2::MmapMut::map_anon(len)
                    .map_err(|cause| Error::os(format!("allocate {len} bytes"), cause))?;
                let memory = Memory::host(pages.as_mut_ptr() as usize, len, Backing::Owned);
                Ok(Attachment::new(memory, pages))
            }
            None => {
                let message = format!("no transport allocates {memory} memory");
                Err(Error::new(ErrorKind::NoPath, message))
            }
        }
    }

    pub(crate) fn detect(&self, address: usize, len: usize) -> Result<Memory> {
        self.generation.require_current()?;
        for access in self.mds(MemoryType::Cuda).filter_map(Md::device_access) {
            if let Some(memory) = access.detect(address, len)? {
                self.require_copier(memory.memory_type)?;
                return Ok(memory);
            }
        }
        Ok(Memory::host(address, len, Backing::Foreign))
    }

    pub(crate) fn device_access(&self, memory: MemoryType) -> Result<&dyn DeviceAccess> {
        self.generation.require_current()?;
        let mut able = self.mds(memory).filter(|md| md.caps().access.has(memory));
        able.find_map(Md::device_access).ok_or_else(|| {
            Error::new(ErrorKind::NoPath, format!("no transport reads or writes {memory} memory"))
        })
    }

    /// A job between these types, priced by the link of our `device`, or of any that is in use.
    pub(crate) fn job(
        &self,
        purpose: Purpose,
        [local, remote]: [MemoryType; 2],
        device: Option<Device>,
    ) -> Job {
        let job = Job::new(purpose, local, remote);
        let on_device = [local, remote].into_iter().find(|it| !it.is_host());
        let percent =
            on_device.and_then(|it| self.device_access(it).ok()?.host_link_percent(device));
        Job { host_link_percent: percent.unwrap_or(job.host_link_percent), ..job }
    }
}
