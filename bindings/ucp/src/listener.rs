//! A UCP listener. The core has accepted a connection by the time that the client is asked, so a
//! connection request is an endpoint whose messages still wait.

use std::{
    cell::{Cell, RefCell},
    net::SocketAddr,
    rc::Rc,
};

use ferrolane::Source;

use crate::{
    abi::*,
    endpoint::Ep,
    status::{Result, warn_once},
    watches::WatchId,
    worker::Worker,
};

pub(crate) struct Listener {
    pub worker: *const Worker,
    pub address: SocketAddr,
    /// `None` once it has been destroyed.
    core: RefCell<Option<ferrolane::Listener>>,
    handler: ucp_listener_conn_handler_t,
    /// The handler is given endpoints, and not requests for them.
    accepts_all: bool,
    next: Cell<Option<WatchId>>,
}

impl Listener {
    pub(crate) fn new(
        worker: &Worker,
        address: SocketAddr,
        handler: ucp_listener_conn_handler_t,
        accepts_all: bool,
    ) -> Result<Rc<Self>> {
        let core = worker.core.listen(&address.to_string())?;
        warn_if_open(worker, address);
        let address = core.address().parse().unwrap_or(address);
        let (core, next) = (RefCell::new(Some(core)), Cell::default());
        let this = Rc::new(Self { worker, address, core, handler, accepts_all, next });
        this.await_connection(worker);
        Ok(this)
    }

    fn await_connection(self: &Rc<Self>, worker: &Worker) {
        let Some(accept) = self.core.borrow().as_ref().map(|it| it.accept()) else { return };
        let this = self.clone();
        self.next.set(Some(worker.watches.add(accept, move |worker, connection| {
            this.next.set(None);
            let Ok(endpoint) = connection else { return };
            if this.core.borrow().is_none() {
                return endpoint.abort();
            }
            this.await_connection(worker);
            let ep = Ep::accepted(worker, endpoint);
            if this.accepts_all {
                ep.accept();
            }
            // SAFETY: the client has given this handler and argument for this listener.
            this.handler.cb.inspect(|handler| unsafe { handler(ep.handle(), this.handler.arg) });
        })));
    }

    /// Stops listening, and breaks the connections that the client has not been told of.
    pub(crate) fn destroy(&self, worker: &Worker) {
        let Some(core) = self.core.take() else { return };
        self.next.get().inspect(|&next| worker.watches.cancel(next));
        while let Some(Ok(endpoint)) = core.accept().test() {
            endpoint.abort();
        }
    }
}

/// A UCX program cannot ask for a token, and its user may not know that there can be one.
fn warn_if_open(worker: &Worker, address: SocketAddr) {
    let settings = worker.core.context().settings();
    let is_unset = |name| settings.iter().any(|it| it.name == name && it.source == Source::Default);
    let is_public = !address.ip().to_canonical().is_loopback();
    if is_public && is_unset("token") && is_unset("allow_unauthenticated") {
        warn_once(
            "as with UCX, anybody on another host can connect to this program's listener; set \
             FERROLANE_TOKEN to keep strangers out, or FERROLANE_ALLOW_UNAUTHENTICATED=y to \
             silence this",
        );
    }
}
