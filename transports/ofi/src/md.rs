//! The memory domain: a context's adapters, and what they can do together.

use std::sync::{Arc, OnceLock};

use ferrolane_topology::{Place, live};
use ferrolane_uct::{
    Access, Attachment, Caps, Cost, Device, Environment, Identity, Iface, Keys, Link, Md, Memory,
    MemoryType::{Cuda, Host},
    MemoryTypes, MessageCaps, Operation, Peer, Reason, Refusal, Registrar, Ticket,
};

use crate::{
    discovery,
    fabric::sys::{FI_ATOMIC, FI_HMEM, FI_MR_LOCAL},
    iface::OfiIface,
    keys::Import,
    lanes::Rates,
    messages::MAX_PAYLOAD,
    nic::Nic,
    registration::Registration,
    settings::{self, Config},
};

/// What a context's workers share.
pub(crate) struct Shared {
    pub identity: Identity,
    pub config: Config,
    pub nics: Vec<Nic>,
    pub caps: Caps,
    pub host_rates: Rates,
    gpus: OnceLock<Vec<Place>>,
}

impl Shared {
    /// All GPUs of the host, also those that this process does not see. The first call reads sysfs.
    pub(crate) fn gpus(&self) -> &[Place] {
        self.gpus
            .get_or_init(|| live::without_nvlinks().gpus.into_iter().map(|it| it.place).collect())
    }
}

pub(crate) struct OfiMd(Arc<Shared>);

impl OfiMd {
    pub(crate) fn open(environment: &Environment) -> Result<Self, Refusal> {
        if settings::is_left_out(&environment.settings) {
            return Err(Refusal::new(Reason::Disabled, "FERROLANE_TLS leaves it out")
                .with_remedy("allow ofi there"));
        }
        let config = Config::read(&environment.settings);
        let nics = discovery::find(&config)?;
        Ok(Self(Arc::new(Shared {
            identity: environment.identity,
            caps: caps(&nics, config.carries_messages),
            host_rates: Rates::new(nics.iter().map(|nic| Some(nic.put.gb_s)).collect(), false),
            config,
            nics,
            gpus: OnceLock::new(),
        })))
    }
}

/// Selection sees the best adapter's costs.
fn caps(nics: &[Nic], carries_messages: bool) -> Caps {
    let best = |cost: fn(&Nic) -> Cost| {
        nics.iter().map(cost).fold(cost(&nics[0]), |a, b| if b.gb_s > a.gb_s { b } else { a })
    };
    let all_have = |capability| nics.iter().all(|nic| nic.info.has(capability));
    let mut caps = Caps::default();
    caps.access = MemoryTypes::HOST;
    caps.access.set(Cuda.into(), all_have(FI_HMEM));
    caps.export = caps.access;
    caps.register = caps.access;
    caps.register.set(Host.into(), nics.iter().any(|nic| nic.info.limits().needs(FI_MR_LOCAL)));
    for (local, remote) in caps
        .access
        .types()
        .flat_map(|a| caps.access.types().map(move |b| (a, b)))
        .collect::<Vec<_>>()
    {
        caps.add_put_and_get(local, remote, best(|nic| nic.put));
    }
    // An atomic that an adapter has lost cannot be repeated, while one on `tcp` survives an outage.
    if carries_messages && all_have(FI_ATOMIC) {
        caps.links.push(Link::new(Operation::Atomic, Host, Host, best(|nic| nic.put)));
    }
    caps.messages =
        carries_messages.then(|| MessageCaps::new(MAX_PAYLOAD, best(|nic| nic.message)));
    caps.nics = nics.iter().map(Nic::describe).collect();
    caps
}

impl Md for OfiMd {
    fn caps(&self) -> &Caps {
        &self.0.caps
    }

    fn open_iface(&self) -> Result<Box<dyn Iface>, Refusal> {
        Ok(Box::new(OfiIface::open(&self.0)?))
    }

    fn registrar(&self) -> Option<&dyn Registrar> {
        (!self.0.caps.register.is_empty()).then_some(self)
    }

    fn keys(&self) -> Option<&dyn Keys> {
        Some(self)
    }
}

impl Registrar for OfiMd {
    unsafe fn register(&self, memory: &Memory, _: Option<Device>) -> Result<Attachment, Refusal> {
        // SAFETY: the caller keeps the memory for longer than the attachment.
        unsafe { Registration::attach(&self.0, memory) }
    }
}

impl Keys for OfiMd {
    fn export(&self, _: &Memory, _: Access) -> Result<Ticket, Refusal> {
        Err(Refusal::new(Reason::Unsupported, "its keys are made by an iface"))
    }

    fn import(&self, _: &Peer, ticket: &Ticket, _: Option<Device>) -> Result<Attachment, Refusal> {
        Import::attach(ticket)
    }
}
