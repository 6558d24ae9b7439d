//! The calls behind `nixl_agent`.

use std::sync::{Arc, Weak};

use ferrolane::{Context, Source};
use parking_lot::Mutex;
use pyo3::{
    prelude::*,
    pybacked::PyBackedBytes,
    types::{PyBytes, PyString},
};

use super::{
    directory::Directory,
    dlist::{Dlist, Rows},
    error::{Failure, Result, Status, raised},
    handles::{DlistHandle, Prepared, XferHandle},
    listener::{self, Call, MetadataListener},
    notes::{self, Inbox, MAX_NAME},
    peer::Peer,
    plan::{LocalList, Plan, RemoteList},
    registry::Ending,
    transfer::{Telemetry, Transfer},
    waiting::{Stop, interruptible, reaching, require_reached, until_sent},
};
use crate::{context, error::Error, integers, interpreter::Detached};

/// A name or a notification, which programs give as `bytes` or as `str`.
struct Text(Vec<u8>);

impl FromPyObject<'_, '_> for Text {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        if let Ok(bytes) = object.cast::<PyBytes>() {
            Ok(Self(bytes.as_bytes().into()))
        } else if let Ok(text) = object.cast::<PyString>() {
            Ok(Self(text.to_str()?.into()))
        } else {
            Ok(Self(object.extract::<PyBackedBytes>()?.to_vec()))
        }
    }
}

impl Text {
    fn name(&self) -> Result<&str> {
        str::from_utf8(&self.0).map_err(|_| Status::NotFound.because("an agent's name is UTF-8"))
    }
}

/// Whether it is of VRAM, whether its rows are of 5, and their numbers side by side.
type List<'py> = (bool, bool, Bound<'py, PyAny>);

struct Parts {
    listener: Option<MetadataListener>,
    inbox: Mutex<Inbox>,
    directory: Arc<Directory>,
}

/// The state of a `nixl_agent`, whose methods document these.
#[pyclass(frozen, module = "ferrolane._native.nixl")]
pub(super) struct Agent(Detached<Parts>);

/// It is locked only with the GIL held, so no fork can find it locked.
static AGENTS: Mutex<Vec<Weak<Directory>>> = Mutex::new(Vec::new());

/// An exiting interpreter frees the registered arrays, in no order with their agents.
pub(crate) fn finish_agents(py: Python<'_>) -> PyResult<()> {
    let agents = std::mem::take(&mut *AGENTS.lock());
    if agents.is_empty() {
        return Ok(());
    }
    interruptible(py, move || {
        agents.iter().filter_map(Weak::upgrade).for_each(|it| it.end_registrations());
        Ok(())
    })
}

/// An agent asks for the network, unless the settings say which interfaces it may have.
fn context_on_the_network(py: Python<'_>) -> Result<Context, Error> {
    const SETTING: &str = "net_devices";
    let plain = context::build(py, Context::builder())?;
    if plain.settings().iter().any(|it| it.name == SETTING && it.source != Source::Default) {
        return Ok(plain);
    }
    drop(Detached::from(plain));
    context::build(py, Context::builder().set(SETTING, "all"))
}

impl Agent {
    fn directory(&self) -> &Directory {
        &self.0.directory
    }

    fn rows(&self, (is_vram, is_strided, words): List<'_>) -> PyResult<Rows> {
        let words = integers::list(&self.directory().context, "descriptors", &words);
        Ok(Rows { is_vram, is_strided, words: words.map_err(raised)? })
    }

    fn local_list(&self, rows: &Rows) -> Result<LocalList> {
        let registry = self.directory().registry.read();
        Dlist::resolve(rows, &registry.table, "are not within one registration of this agent")
    }

    fn remote_list(&self, agent: &Text, rows: &Rows) -> Result<(Arc<Peer>, RemoteList), Stop> {
        let peer = self.directory().peer(agent.name()?)?;
        let targets = peer.resolve(rows)?;
        require_reached(&peer, &targets.memory)?;
        let list = targets.try_map(|target| peer.import(target))?;
        Ok((peer, list))
    }

    fn metadata_of(&self, part: Option<&Rows>) -> Result<Vec<u8>> {
        let directory = self.directory();
        let partial = |rows: &Rows| directory.partial_metadata(&rows.descs());
        Ok(part.map_or_else(|| Ok(directory.metadata()), partial)?.to_bytes())
    }

    fn connected(&self, agent: &Text) -> Result<Arc<Peer>, Stop> {
        let peer = self.directory().peer(agent.name()?)?;
        require_reached(&peer, &[])?;
        Ok(peer)
    }

    /// `None` if nobody answers. Programs call in a loop until the listener has started, so that
    /// is only a warning.
    fn call(
        &self,
        py: Python<'_>,
        address: &str,
        call: Call,
        data: Vec<u8>,
    ) -> PyResult<Option<Vec<u8>>> {
        let (context, to) = (self.directory().context.clone(), address.to_owned());
        let reply = interruptible(py, move || listener::call(&context, &to, call, data))?;
        let warn = |error: &_| tracing::warn!("no metadata was exchanged with {address}: {error}");
        Ok(reply.inspect_err(warn).ok())
    }
}

#[pymethods]
impl Agent {
    #[new]
    fn new(py: Python<'_>, name: Text, listen_port: Option<u16>) -> PyResult<Self> {
        let name = name.name()?;
        if name.len() > MAX_NAME {
            let why = format!("a name of {} bytes is over the limit of {MAX_NAME}", name.len());
            return Err(Status::InvalidParam.because(why).into());
        }
        let context = context_on_the_network(py).map_err(raised)?;
        let parts = py.detach(|| -> PyResult<_> {
            let directory = Arc::new(Directory::new(name.into(), context)?);
            let listener = listen_port.map(|port| MetadataListener::start(&directory, port));
            let listener = listener.transpose().map_err(|error| {
                pyo3::exceptions::PyRuntimeError::new_err(format!("metadata listener: {error}"))
            })?;
            Ok(Parts { listener, inbox: Mutex::new(Inbox::new(&directory.worker)), directory })
        })?;
        let mut agents = AGENTS.lock();
        agents.retain(|it| it.strong_count() > 0);
        agents.push(Arc::downgrade(&parts.directory));
        Ok(Self(parts.into()))
    }

    #[getter]
    fn listener_address(&self) -> Option<&str> {
        self.0.listener.as_ref().map(MetadataListener::address)
    }

    fn register(&self, py: Python<'_>, list: List<'_>) -> PyResult<()> {
        let descs = self.rows(list)?.descs();
        // SAFETY: NIXL's API takes bare addresses, and has the program keep the memory allocated
        // until it is deregistered.
        Ok(py.detach(|| unsafe { self.directory().register(&descs) })?)
    }

    fn deregister(&self, py: Python<'_>, list: List<'_>) -> PyResult<()> {
        let descs = self.rows(list)?.descs();
        let (endings, outcome) = py.detach(|| self.directory().deregister(&descs));
        if !endings.is_empty() {
            interruptible(py, || endings.into_iter().try_for_each(Ending::wait))?;
        }
        Ok(outcome?)
    }

    fn metadata(&self, py: Python<'_>, part: Option<List<'_>>) -> PyResult<Vec<u8>> {
        let part = part.map(|list| self.rows(list)).transpose()?;
        Ok(py.detach(|| self.metadata_of(part.as_ref()))?)
    }

    fn add_peer(&self, py: Python<'_>, metadata: Text) -> Result<Vec<u8>> {
        py.detach(|| self.directory().add_peer(&metadata.0)).map(String::into_bytes)
    }

    fn remove_peer(&self, py: Python<'_>, agent: Text) -> Result<()> {
        py.detach(|| agent.name().map(|name| self.directory().remove_peer(name)))
    }

    fn knows(&self, py: Python<'_>, agent: Text, list: Option<List<'_>>) -> PyResult<bool> {
        let rows = list.map(|list| self.rows(list)).transpose()?.filter(|it| !it.words.is_empty());
        Ok(py.detach(|| {
            let peer = agent.name().and_then(|name| self.directory().peer(name));
            peer.is_ok_and(|peer| rows.is_none_or(|rows| peer.resolve(&rows).is_ok()))
        }))
    }

    fn connect(&self, py: Python<'_>, agent: Text) -> PyResult<()> {
        reaching(py, || Ok(self.connected(&agent)?.endpoint().map(drop)?))
    }

    fn publish(&self, py: Python<'_>, address: &str, metadata: Text) -> PyResult<()> {
        self.call(py, address, Call::Publish, metadata.0).map(drop)
    }

    fn fetch(&self, py: Python<'_>, address: &str) -> PyResult<Option<Vec<u8>>> {
        self.call(py, address, Call::Fetch, Vec::new())
    }

    fn invalidate(&self, py: Python<'_>, address: &str) -> PyResult<()> {
        self.call(py, address, Call::Invalidate, self.directory().name().into()).map(drop)
    }

    fn prepare(
        &self,
        py: Python<'_>,
        agent: Option<Text>,
        list: List<'_>,
    ) -> PyResult<DlistHandle> {
        let rows = self.rows(list)?;
        let prepared = reaching(py, || match &agent {
            None => Ok(Prepared::Local(self.local_list(&rows)?)),
            Some(agent) => {
                self.remote_list(agent, &rows).map(|(peer, list)| Prepared::Remote(peer, list))
            }
        });
        Ok(DlistHandle::new(prepared?))
    }

    fn select(
        &self,
        is_write: bool,
        local: &DlistHandle,
        local_indices: &Bound<'_, PyAny>,
        remote: &DlistHandle,
        remote_indices: &Bound<'_, PyAny>,
        note: Text,
    ) -> PyResult<XferHandle> {
        let read = |what, it| integers::list(&self.directory().context, what, it).map_err(raised);
        let ours = read("local indices", local_indices)?;
        let theirs = read("remote indices", remote_indices)?;
        let transfer = local_indices.py().detach(|| match (&*local.list()?, &*remote.list()?) {
            (Prepared::Local(local), Prepared::Remote(peer, remote)) => {
                peer.endpoint()?;
                let plan = Plan::new((local, &ours), (remote, &theirs))?;
                Ok(Transfer::new(peer.clone(), plan, is_write, note.0))
            }
            _ => Err(Status::InvalidParam.because(
                "prepare the local side for \"NIXL_INIT_AGENT\", and the remote side for an agent",
            )),
        });
        Ok(XferHandle::new(transfer?))
    }

    fn pair(
        &self,
        py: Python<'_>,
        is_write: bool,
        local: List<'_>,
        remote: List<'_>,
        agent: Text,
        note: Text,
    ) -> PyResult<XferHandle> {
        let (local, remote) = (self.rows(local)?, self.rows(remote)?);
        let transfer = reaching(py, || {
            let (local, (peer, remote)) =
                (self.local_list(&local)?, self.remote_list(&agent, &remote)?);
            let all: Vec<_> = (0..local.len.max(remote.len)).collect();
            let (ours, theirs) = (&all[..local.len as usize], &all[..remote.len as usize]);
            let plan = Plan::new((&local, ours), (&remote, theirs))?;
            Ok(Transfer::new(peer, plan, is_write, note.0.clone()))
        });
        Ok(XferHandle::new(transfer?))
    }

    fn post(&self, py: Python<'_>, handle: &XferHandle, note: Text) -> Result<bool> {
        py.detach(|| handle.with(|transfer| transfer.post(self.directory().name(), note.0)))
    }

    fn poll(&self, py: Python<'_>, handle: &XferHandle) -> Result<bool> {
        py.detach(|| handle.with(Transfer::poll))
    }

    fn telemetry(&self, py: Python<'_>, handle: &XferHandle) -> Result<Telemetry> {
        py.detach(|| handle.with(Transfer::telemetry))
    }

    fn notify(&self, py: Python<'_>, agent: Text, note: Text) -> PyResult<()> {
        let unsent = reaching(py, || {
            let peer = self.connected(&agent)?;
            peer.unsent.lock().require_room(&peer.name)?;
            let blame = |error| Failure::from(peer.blame(error));
            let sending = notes::send(peer.endpoint()?, self.directory().name(), &note.0, None);
            let mut sending = sending.map_err(blame)?;
            let is_sent = sending.request.test().transpose().map_err(blame)?.is_some();
            Ok((!is_sent).then_some((peer, sending)))
        })?;
        unsent.map_or(Ok(()), |(peer, sending)| until_sent(py, &peer, sending))
    }

    fn notifications(&self, py: Python<'_>) -> Result<Vec<(String, Vec<u8>)>> {
        Ok(py.detach(|| self.0.inbox.lock().drain())?)
    }
}
