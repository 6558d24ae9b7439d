//! The `cufile` backend: NVIDIA's GPUDirect Storage library.
//!
//! One range is one synchronous call, and a list is a batch. With `file_async`, both are stream
//! calls instead.
//!
//! cuFile allocates and waits on the calling thread, so each call is made beside captures.

mod api;
mod batch;
mod file;
mod log;
mod mode;
mod session;
mod status;
mod stream;

use std::{
    path::PathBuf,
    sync::{Arc, OnceLock},
};

use ferrolane_cuda::Driver;
use ferrolane_uct::{
    Attachment, Environment, Error, ErrorKind, FileBackend, FileDomain, FileIo, Memory, MemoryType,
    MemoryTypes, OpenFile, Reason, Refusal, Result, Setting, SettingKind,
};

use self::{api::Api, file::CufileFile, session::Session};

const REGISTER_BUFS: &str = "register_bufs";
const FILE_ASYNC: &str = "file_async";

const SETTINGS: &[Setting] = &[
    Setting {
        name: REGISTER_BUFS,
        kind: SettingKind::Flag,
        default: "n",
        help: "Registers each GPU buffer with cuFile for as long as it lives, which pays off for \
               buffers that are reused. It needs `file_backend=cufile`.",
    },
    Setting {
        name: FILE_ASYNC,
        kind: SettingKind::Flag,
        default: "n",
        help: "Makes cuFile's stream calls in place of its synchronous and batch calls, on the \
               caller's stream if there is one. It needs `file_backend=cufile`.",
    },
];

/// The `cufile` file backend.
///
/// Unless it is asked for by name, it takes only the files that it can move straight to and from
/// GPU memory, and starts the library only where the `nvidia-fs` module is loaded.
#[derive(Debug, Clone)]
pub struct Cufile {
    module: PathBuf,
}

impl Default for Cufile {
    fn default() -> Self {
        Self::with_module_at("/proc/driver/nvidia-fs/version".into())
    }
}

impl Cufile {
    /// Lets a test pose as a machine that has the module.
    #[doc(hidden)]
    pub fn with_module_at(module: PathBuf) -> Self {
        Self { module }
    }
}

// SAFETY: cuFile is given just the spans, and a transfer ends only when cuFile has finished with
// them.
unsafe impl FileBackend for Cufile {
    fn name(&self) -> &str {
        "cufile"
    }

    fn settings(&self) -> &[Setting] {
        SETTINGS
    }

    fn open(&self, environment: &Environment, named: bool) -> Result<Box<dyn FileDomain>> {
        let option = |name: &str| match environment.settings.flag(name) {
            Some(true) if !named => {
                let message = format!(
                    "`{name}` works only with the cufile backend: turn it off, or set \
                     FERROLANE_FILE_BACKEND=cufile"
                );
                Err(Error::new(ErrorKind::Config, message))
            }
            flag => Ok(flag == Some(true)),
        };
        Ok(Box::new(CufileDomain {
            registers: option(REGISTER_BUFS)?,
            on_streams: option(FILE_ASYNC)?,
            named,
            module: self.module.clone(),
            session: OnceLock::new(),
        }))
    }
}

struct CufileDomain {
    named: bool,
    registers: bool,
    on_streams: bool,
    module: PathBuf,
    session: OnceLock<Result<Arc<Session>, Refusal>>,
}

impl CufileDomain {
    /// What a session needs, if one is worth starting.
    fn libraries(&self) -> Result<(&'static Api, Driver), Refusal> {
        let api = Api::load()?;
        if self.on_streams {
            api.streams.as_ref().map_err(Refusal::clone)?;
        }
        // Starting the library is slow.
        if !self.named && !self.module.exists() {
            return Err(mode::refusal(mode::NO_MODULE));
        }
        api.require_startable()?;
        let driver =
            Driver::init().map_err(|cause| Refusal::new(Reason::NoDevice, cause.to_string()))?;
        Ok((api, driver))
    }

    fn session(&self) -> Result<&Arc<Session>, Refusal> {
        let start = || self.libraries().and_then(|(api, driver)| Session::shared(api, driver));
        self.session.get_or_init(start).as_ref().map_err(Refusal::clone)
    }
}

impl FileDomain for CufileDomain {
    fn access(&self) -> MemoryTypes {
        // Other memory never has a direct path.
        if self.named { MemoryTypes::all() } else { MemoryTypes::CUDA }
    }

    fn probe(&self) -> Result<(), Refusal> {
        self.libraries().map(drop)
    }

    fn attach(&self, file: &Arc<OpenFile>) -> Result<Arc<dyn FileIo>, Refusal> {
        let session = self.session()?;
        let obstacle = mode::obstacle(session, file);
        if let Some(obstacle) = obstacle.filter(|_| !self.named) {
            return Err(mode::refusal(obstacle));
        }
        let mode = mode::describe(session, obstacle, self.on_streams);
        Ok(Arc::new(CufileFile::register(session, file, mode, self.on_streams)?))
    }

    unsafe fn register(&self, memory: &Memory) -> Result<Option<Attachment>> {
        // cuFile cannot register managed memory.
        if !self.registers || memory.memory_type != MemoryType::Cuda || memory.len == 0 {
            return Ok(None);
        }
        // SAFETY: the caller keeps the memory for longer than the attachment.
        let registration = unsafe { self.session()?.register(memory) }?;
        Ok(registration.map(|registration| Attachment::new(*memory, registration)))
    }
}
