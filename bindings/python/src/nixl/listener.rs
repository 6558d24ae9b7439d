//! The metadata listener, and the calls that are made to one.
//!
//! Both ends use workers of their own, so whoever passes the listener's token gets metadata and
//! nothing else. Each call is one active message, and has one in reply.

use std::sync::Arc;

use ferrolane::{Context, ErrorKind, Listener, Message, Worker};

use super::{
    TIMEOUT,
    directory::Directory,
    error::{Result, Status},
};

/// Room for about a million registrations.
const MAX_METADATA: usize = 64 << 20;

#[derive(Clone, Copy)]
pub(super) enum Call {
    /// Its data is the caller's metadata.
    Publish,
    /// The reply's data is the listener's metadata.
    Fetch,
    /// Its data is the name of the agent to remove.
    Invalidate,
}

/// The id of a reply. Its header is empty, or else says why the call failed.
const REPLY: u16 = Call::Invalidate as u16 + 1;

pub(super) struct MetadataListener {
    listener: Listener,
    _worker: Worker,
}

impl MetadataListener {
    /// Listens on every interface where the token rule allows that, and else on loopback.
    pub(super) fn start(directory: &Arc<Directory>, port: u16) -> ferrolane::Result<Self> {
        let worker = directory.context.worker()?;
        for call in [Call::Publish, Call::Fetch, Call::Invalidate] {
            let directory = Arc::downgrade(directory);
            worker.am_set_handler(call as u16, move |message| {
                if let Some(directory) = directory.upgrade() {
                    serve(&directory, call, message);
                }
            })?;
        }
        let listener = match worker.listen(&format!("*:{port}")) {
            Err(refusal) if refusal.kind() == ErrorKind::Config => {
                let listener = worker.listen(&format!("localhost:{port}"))?;
                let address = listener.address();
                tracing::warn!("the metadata listener is only at {address}: {refusal}");
                listener
            }
            listener => listener?,
        };
        Ok(Self { listener, _worker: worker })
    }

    pub(super) fn address(&self) -> &str {
        self.listener.address()
    }
}

fn serve(directory: &Directory, call: Call, message: Message) {
    let caller = message.endpoint();
    let outcome = data_of(&directory.context, message).and_then(|data| match call {
        Call::Publish => directory.add_peer(&data).map(|_| Vec::new()),
        Call::Fetch => Ok(directory.metadata()?.to_bytes()),
        Call::Invalidate => {
            directory.remove_peer(&String::from_utf8_lossy(&data));
            Ok(Vec::new())
        }
    });
    let (why, data) = match outcome {
        Ok(data) => (String::new(), data),
        Err(failure) => (failure.to_string(), Vec::new()),
    };
    // A caller that has gone needs no reply.
    drop(caller.am_send(REPLY, why.as_bytes(), &directory.context.adopt(data)));
}

fn data_of(context: &Context, message: Message) -> Result<Vec<u8>> {
    if let Some(data) = message.data() {
        return Ok(data.to_vec());
    }
    let len = message.len();
    if len > MAX_METADATA {
        let why = format!("{len} bytes of metadata are over the limit of {MAX_METADATA}");
        return Err(Status::InvalidParam.because(why));
    }
    let buffer = context.adopt(vec![0; len]);
    message.recv(&buffer)?.wait_timeout(TIMEOUT)?;
    Ok(buffer.to_vec()?)
}

/// Returns the reply's data, or else why nobody has answered.
pub(super) fn call(
    context: &Context,
    address: &str,
    call: Call,
    data: Vec<u8>,
) -> Result<ferrolane::Result<Vec<u8>>> {
    let worker = context.worker()?;
    let exchange = worker.dial(address).and_then(|endpoint| {
        endpoint.am_send(call as u16, &[], &context.adopt(data))?;
        Ok((worker.am_recv(REPLY).wait_timeout(TIMEOUT)?, endpoint))
    });
    match exchange {
        Ok((reply, _open)) if reply.header().is_empty() => data_of(context, reply).map(Ok),
        Ok((reply, _)) => {
            let why = String::from_utf8_lossy(reply.header());
            Err(Status::NotAllowed.because(format!("the listener at {address} refuses: {why}")))
        }
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::Unreachable | ErrorKind::PeerFailed | ErrorKind::Timeout
            ) =>
        {
            Ok(Err(error))
        }
        Err(error) => Err(error.into()),
    }
}
