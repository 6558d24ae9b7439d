//! Gives active messages to the client's handlers.

use std::{cell::RefCell, ptr};

use ferrolane::Message;
use foldhash::HashMap;
use smallvec::SmallVec;

use crate::{
    abi::*,
    datatype::Data,
    endpoint::Ep,
    inbox::Prefix,
    request::{Call, Outcome},
    status::{Failure, Result, status_of, warn_once},
    worker::Worker,
};

#[derive(Clone, Copy)]
pub(crate) enum Handler {
    /// It may be given a descriptor in place of the data.
    Recv(AmRecvCallback),
    /// Of UCP's older call, which knows neither headers nor descriptors.
    Whole(AmCallback),
}

/// The data of a message that the client may still read or receive.
enum Held {
    Message(Message),
    /// From this offset on.
    Bytes(Vec<u8>, usize),
}

type Header = SmallVec<[u8; 128]>;

pub(crate) struct Handlers {
    by_id: RefCell<HashMap<u16, (Handler, Pointer)>>,
    /// By the pointer that the handler was given.
    held: RefCell<HashMap<Pointer, Held>>,
    alignment: usize,
}

impl Handlers {
    pub(crate) fn new(alignment: usize) -> Self {
        Self { by_id: RefCell::default(), held: RefCell::default(), alignment: alignment.max(1) }
    }

    pub(crate) fn set(&self, id: u16, handler: Option<Handler>, arg: Pointer) {
        match handler {
            Some(handler) => self.by_id.borrow_mut().insert(id, (handler, arg)),
            None => self.by_id.borrow_mut().remove(&id),
        };
    }

    fn get(&self, id: u16) -> Option<(Handler, Pointer)> {
        let handler = self.by_id.borrow().get(&id).copied();
        if handler.is_none() {
            warn_once(format_args!(
                "an active message is dropped, since its id {id} has no handler"
            ));
        }
        handler
    }

    pub(crate) fn release(&self, data: Pointer) {
        self.held.borrow_mut().remove(&data);
    }

    /// Moves the data of a message that a handler was given to `target`.
    pub(crate) fn receive(
        &self,
        worker: &Worker,
        call: Call,
        data: Pointer,
        target: Data,
    ) -> Result<ucs_status_ptr_t> {
        let held = self.held.borrow_mut().remove(&data);
        match held.ok_or_else(|| Failure::invalid("this active message's data is not held"))? {
            Held::Message(message) => {
                let receive = target.span.lend(worker, |slice| message.recv(slice))?;
                // UCXX ends its request twice if this one ends within the handler.
                Ok(call.follow_later(worker, receive, |worker, result| {
                    Outcome::of_receive(worker, result, target.staging)
                }))
            }
            Held::Bytes(bytes, offset) => {
                let bytes = &bytes[offset..];
                let status = if bytes.len() > target.span.len() {
                    UCS_ERR_MESSAGE_TRUNCATED
                } else {
                    target.span.write(worker, bytes)?;
                    status_of(target.unpack(worker, bytes.len()))
                };
                Ok(call.end(worker, Outcome::new(status, 0, bytes.len())))
            }
        }
    }

    pub(crate) fn on_message(&self, ep: &Ep, prefix: Prefix, message: Message) {
        let Some((handler, _)) = self.get(prefix.id) else { return };
        // The handler may read its header after it has received the data.
        let header = Header::from_slice(&message.header()[size_of::<Prefix>()..]);
        let flags = u32::from(prefix.flags);
        let needs_data =
            matches!(handler, Handler::Whole(_)) || flags & UCP_AM_SEND_FLAG_EAGER != 0;
        let wants_descriptor = message.data().is_none() || flags & UCP_AM_SEND_FLAG_RNDV != 0;
        let len = message.len();
        if wants_descriptor && !needs_data {
            let descriptor = message.header().as_ptr();
            return self.call(ep, prefix, &header, (descriptor, len, true), Held::Message(message));
        }
        let data = message.data().map(<[u8]>::as_ptr);
        match data.filter(|data| data.addr().is_multiple_of(self.alignment)) {
            Some(data) => {
                self.call(ep, prefix, &header, (data, len, false), Held::Message(message))
            }
            None => ep.fetch_bytes(message, self.alignment, move |ep, fetched| {
                // Otherwise the sender has failed, which the endpoint reports.
                if let Ok((bytes, offset)) = fetched {
                    let data = (bytes[offset..].as_ptr(), len, false);
                    ep.worker().handlers.call(
                        ep,
                        prefix,
                        &header,
                        data,
                        Held::Bytes(bytes, offset),
                    );
                }
            }),
        }
    }

    fn call(
        &self,
        ep: &Ep,
        prefix: Prefix,
        header: &[u8],
        (data, len, is_descriptor): (*const u8, usize, bool),
        held: Held,
    ) {
        let data: Pointer = data.cast_mut().cast();
        let Some((handler, arg)) = self.get(prefix.id) else { return };
        let mut param = ucp_am_recv_param_t {
            recv_attr: if is_descriptor {
                UCP_AM_RECV_ATTR_FLAG_RNDV
            } else {
                UCP_AM_RECV_ATTR_FLAG_DATA
            },
            reply_ep: ptr::null_mut(),
        };
        if u32::from(prefix.flags) & UCP_AM_SEND_FLAG_REPLY != 0 {
            if ep.is_closed.get() {
                return;
            }
            param.recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
            param.reply_ep = ep.handle();
        }
        self.held.borrow_mut().insert(data, held);
        // SAFETY: the client has given this handler and argument, and we hold the data.
        let status = unsafe {
            match handler {
                Handler::Recv(it) => it(arg, header.as_ptr(), header.len(), data, len, &param),
                Handler::Whole(it) => it(arg, data, len, param.reply_ep, UCP_CB_PARAM_FLAG_DATA),
            }
        };
        if status != UCS_INPROGRESS
            && let Some(Held::Message(message)) = self.held.borrow_mut().remove(&data)
            && status != UCS_OK
        {
            message.reject();
        }
    }
}
