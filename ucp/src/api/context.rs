//! The root object: settings, transports and memory.

use std::{any::Any, fmt, path::PathBuf, sync::Arc};

use serde::Serialize;

use super::{borrowed::Borrowing, prometheus};
use crate::{
    Buffer, Element, Error, ErrorKind, FileBackendInfo, MemTypeChoice, MemoryType, PluginInfo,
    Reason, Refusal, Result, SettingValue, builtin_transports,
    config::{Config, Typed},
    memory::{
        Domain, Domains, Storage, builtin_file_backends, deferred_free::Deferral, files, plugins,
    },
    sys::{Background, Interfaces},
    uct::{Backing, Caps, DeviceInfo, FileBackend, Identity, Memory, Transport},
    worker::Service,
};

/// Settings, transports and memory. One serves a whole process; clones share it.
///
/// It has two threads that sleep until they are needed. It loads no GPU driver until GPU memory
/// is used or asked about.
#[derive(Clone)]
pub struct Context {
    pub(crate) domains: Arc<Domains>,
    pub(crate) interfaces: Arc<Interfaces>,
    pub(super) borrowing: Arc<Borrowing>,
    /// Dropping it joins the context's threads, so it comes after the fields that use them.
    pub(crate) service: Arc<Service>,
    plugins: Arc<[PluginInfo]>,
}

/// A transport as [`Context::transports`] lists it.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct TransportInfo {
    /// Its name in `FERROLANE_TLS`.
    pub name: String,
    /// What it can do where it works.
    pub caps: Caps,
    /// The devices that it sees.
    pub devices: Vec<DeviceInfo>,
    /// Why it moves no data here, if it does not.
    pub refusal: Option<Refusal>,
}

impl Context {
    /// A context with the built-in transports and the environment's settings.
    pub fn new() -> Result<Self> {
        Self::builder().build()
    }

    /// Starts describing a context.
    pub fn builder() -> ContextBuilder {
        ContextBuilder::default()
    }

    /// Allocates `len` zeroed bytes that the fastest paths can reach.
    ///
    /// GPU memory comes from the GPU that the program is using, or else from the first. Each host
    /// allocation holds a file descriptor, so prefer slices of one buffer to thousands of buffers.
    pub fn alloc(&self, memory_type: MemoryType, len: usize) -> Result<Buffer> {
        Storage::allocate(&self.domains, memory_type, len, None).map(Buffer::new)
    }

    /// Like [`alloc`](Self::alloc), on the GPU with this ordinal.
    pub fn alloc_on(&self, memory_type: MemoryType, len: usize, ordinal: u32) -> Result<Buffer> {
        Storage::allocate(&self.domains, memory_type, len, Some(ordinal)).map(Buffer::new)
    }

    /// Like [`alloc`](Self::alloc), but the buffer is a copy of `elements`.
    pub fn alloc_from<T: Element>(
        &self,
        memory_type: MemoryType,
        elements: &[T],
    ) -> Result<Buffer> {
        let buffer = self.alloc(memory_type, size_of_val(elements))?;
        buffer.write_elements(0, elements).map(|()| buffer)
    }

    /// Makes a buffer of heap memory, without copying it.
    pub fn adopt(&self, bytes: Vec<u8>) -> Buffer {
        Buffer::new(Storage::adopt(&self.domains, bytes))
    }

    /// Makes a buffer of memory that somebody else allocated. Its type is detected.
    ///
    /// `owner` is dropped, on any thread, once no buffer, operation or peer can touch the memory.
    /// That may be a second after the last use, and never if a peer cannot be shown to have let go.
    /// For memory that one operation uses, [`borrow`](Self::borrow) is much cheaper.
    ///
    /// # Safety
    /// The `len` bytes at `ptr` are host or GPU memory, and stay allocated, with the protection
    /// that they have, until `owner` is dropped. Those that this process's own calls read are
    /// readable, and those that they write are writable; [`Worker::expose`](crate::Worker::expose)
    /// checks that for peers. No Rust reference to them is alive while an operation or a peer may
    /// write them.
    pub unsafe fn register(
        &self,
        ptr: *mut u8,
        len: usize,
        owner: impl Any + Send + Sync,
    ) -> Result<Buffer> {
        let mut memory = if len == 0 {
            Memory::host(std::ptr::dangling_mut::<u8>() as usize, 0, Backing::Foreign)
        } else {
            check_addresses(ptr, len)?;
            self.domains.detect(ptr as usize, len)?
        };
        let origins = &self.domains.origins;
        let origin = origins.trace_to_mapping(&mut memory).unwrap_or(origins.own(memory.address));
        // SAFETY: a tuple drops its fields in order, so the owner goes last.
        let owner = (unsafe { self.domains.files.register(&memory) }?, owner);
        Ok(Buffer::new(Storage::with_origin(&self.domains, memory, origin, owner)))
    }

    /// Every setting, with the value in force.
    pub fn settings(&self) -> &[SettingValue] {
        &self.domains.config.listed
    }

    /// The settings as checked values, for the crates that are built on this one.
    #[doc(hidden)]
    pub fn setting_values(&self) -> &crate::uct::Settings {
        &self.domains.config.values
    }

    /// Every transport, and whether it works here. This initialises their drivers.
    pub fn transports(&self) -> Vec<TransportInfo> {
        let describe = |domain: &Domain| {
            let devices = domain.may_carry_payload().and_then(|()| domain.md()?.probe());
            TransportInfo {
                name: domain.name.to_string(),
                caps: Caps::clone(&domain.caps),
                refusal: devices.as_ref().err().cloned(),
                devices: devices.unwrap_or_default(),
            }
        };
        self.domains.transports.iter().map(describe).collect()
    }

    /// Every file backend, and whether it can take any file here. This loads their libraries.
    pub fn file_backends(&self) -> Vec<FileBackendInfo> {
        self.domains.files.describe()
    }

    /// Every file that was tried as a plugin, with the reason if it was left out.
    pub fn plugins(&self) -> &[PluginInfo] {
        &self.plugins
    }

    /// The [`Metrics`](crate::Metrics) of all its workers, in Prometheus's text format. Each sample
    /// gets these labels, which are pairs of a name and any text.
    pub fn prometheus(&self, labels: &[(&str, &str)]) -> Result<String> {
        prometheus::check_names(labels)?;
        self.domains.generation.require_current()?;
        Ok(prometheus::render(&self.service.metrics(), labels))
    }

    /// Gives no warning of the fallbacks that follow when this transport refuses for this reason.
    /// It is for a library whose users cannot apply the remedy. They are still counted and logged.
    pub fn expect_fallbacks(&self, transport: &str, reason: Reason) {
        let cause = self.domains.transport_named(transport).map(|it| (it as u8, reason));
        self.domains.fallbacks.lock().extend(cause);
    }

    /// Defers the library's frees, unpins and unmaps of GPU memory until the result is dropped. They
    /// wait for every stream, and keep all other threads out of the driver meanwhile.
    #[doc(hidden)]
    pub fn defer_frees(&self) -> Box<dyn Send> {
        Box::new(Deferral::begin(&self.domains.background))
    }

    /// Which transport copies between this device type and host memory, and why not the others.
    pub fn explain_mem_type(&self, memory_type: MemoryType) -> MemTypeChoice {
        MemTypeChoice::new(&self.domains, memory_type)
    }
}

/// Refuses a null pointer, and a range that ends beyond the address space.
#[inline]
pub(super) fn check_addresses(ptr: *mut u8, len: usize) -> Result<()> {
    if ptr.is_null() || isize::try_from(ptr.addr().saturating_add(len)).is_err() {
        return Err(no_range(ptr, len));
    }
    Ok(())
}

#[cold]
fn no_range(ptr: *mut u8, len: usize) -> Error {
    Error::new(ErrorKind::InvalidArgument, format!("{len} bytes at {ptr:p} are no range of memory"))
}

/// Clones are equal.
impl PartialEq for Context {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.domains, &other.domains)
    }
}

impl Eq for Context {}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("identity", &self.domains.identity).finish_non_exhaustive()
    }
}

/// Describes a [`Context`].
#[derive(Default)]
#[must_use]
pub struct ContextBuilder {
    settings: Vec<(String, String)>,
    defaults: Vec<(String, String)>,
    transports: Vec<Arc<dyn Transport>>,
    plugins: Vec<PathBuf>,
    file_backends: Vec<Arc<dyn FileBackend>>,
    without_builtins: bool,
    ignore_environment: bool,
    identity: Option<Identity>,
}

/// Leaves out the settings' values, since one may be a secret.
impl fmt::Debug for ContextBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ContextBuilder")
            .field("settings", &Vec::from_iter(self.settings.iter().map(|(name, _)| name)))
            .field("transports", &Vec::from_iter(self.transports.iter().map(|it| it.name())))
            .field("plugins", &self.plugins)
            .finish_non_exhaustive()
    }
}

impl ContextBuilder {
    /// Sets a setting, which overrides the environment and the file. [`build`](Self::build) checks
    /// it.
    pub fn set(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.settings.push((name.into(), value.to_string()));
        self
    }

    /// Replaces a setting's default. The file, the environment and [`set`](Self::set) override it.
    pub fn set_default(mut self, name: impl Into<String>, value: impl ToString) -> Self {
        self.defaults.push((name.into(), value.to_string()));
        self
    }

    /// Adds a transport, which is then ranked and explained like the built-in ones.
    pub fn transport(self, transport: impl Transport + 'static) -> Self {
        self.shared_transport(Arc::new(transport))
    }

    /// Adds a transport that others hold too.
    pub fn shared_transport(mut self, transport: Arc<dyn Transport>) -> Self {
        self.transports.push(transport);
        self
    }

    /// Adds a file backend, which is offered files before the built-in ones, and replaces one of the
    /// same name.
    pub fn file_backend(mut self, backend: impl FileBackend + 'static) -> Self {
        self.file_backends.retain(|known| known.name() != backend.name());
        self.file_backends.push(Arc::new(backend));
        self
    }

    /// Loads the plugin at this absolute path, or each `*.so` of this folder, and runs its code.
    ///
    /// One that does not load is warned of and left out; [`Context::plugins`] has the reason.
    pub fn plugin(mut self, path: impl Into<PathBuf>) -> Self {
        self.plugins.push(path.into());
        self
    }

    /// Leaves out the built-in transports. Those that are added here, and the plugins, remain.
    pub fn without_builtin_transports(self) -> Self {
        Self { without_builtins: true, ..self }
    }

    /// Reads no `FERROLANE_*` variable, and so no file.
    pub fn ignore_environment(self) -> Self {
        Self { ignore_environment: true, ..self }
    }

    /// Lets a test pose as another host or process.
    #[doc(hidden)]
    pub fn identity(self, identity: Identity) -> Self {
        Self { identity: Some(identity), ..self }
    }

    /// Checks the settings and opens the transports.
    pub fn build(self) -> Result<Context> {
        let mut transports = if self.without_builtins { Vec::new() } else { builtin_transports() };
        transports.extend(self.transports);
        let variables = std::env::vars_os().filter(|_| !self.ignore_environment);
        let typed = Typed::gather(variables, &self.settings)?.with_defaults(&self.defaults);
        let plugins = plugins::load(&self.plugins, &typed, &mut transports).into();
        let (mut backends, mut builtin) = (self.file_backends, builtin_file_backends());
        builtin.retain(|it| backends.iter().all(|added| added.name() != it.name()));
        backends.extend(builtin);
        let of_files = files::SETTINGS.iter().chain(backends.iter().flat_map(|it| it.settings()));
        let settings = transports.iter().flat_map(|it| it.settings()).chain(of_files);
        let config = Config::load(settings, typed)?;
        let interfaces = Arc::new(Interfaces::pick(&config)?);
        let identity = self.identity.map_or_else(Identity::current, Ok)?;
        let (background, thread) = Background::start("ferrolane-background")?;
        let domains = Domains::open(transports, &backends, config, identity, background.clone())?;
        let (domains, service) = (Arc::new(domains), Service::start(background, thread)?.into());
        let borrowing = Borrowing::new(&domains).into();
        Ok(Context { domains, interfaces, service, borrowing, plugins })
    }
}
