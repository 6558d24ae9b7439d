//! Endpoints and listeners.

use std::{collections::BTreeSet, net::SocketAddr, rc::Rc};

use nix::sys::socket::{SockaddrLike, SockaddrStorage};

use super::*;
use crate::{context::device_of, listener::Listener, worker::read_address};

unsafe fn socket_address(ucs_sock_addr_t { addr, addrlen }: ucs_sock_addr_t) -> Result<SocketAddr> {
    let address = SockaddrStorage::from_raw(addr, Some(addrlen)).and_then(|it| {
        let v4 = it.as_sockaddr_in().map(|it| SocketAddr::from(*it));
        v4.or(it.as_sockaddr_in6().map(|it| SocketAddr::from(*it)))
    });
    address.ok_or_else(|| Failure::invalid("a socket address is neither IPv4 nor IPv6"))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_create(
    worker: *const Worker,
    params: *const ucp_ep_params_t,
    handle: *mut Pointer,
) -> ucs_status_t {
    let worker = Worker::enter(worker);
    attempt(|| {
        let ep =
            if let Some(request) = given!(params.conn_request if UCP_EP_PARAM_FIELD_CONN_REQUEST) {
                let ep = worker.eps.borrow().get(&request).cloned();
                let ep =
                    ep.ok_or_else(|| Failure::unsupported("another worker's connection request"))?;
                ep.accept();
                ep
            } else if let Some(address) = given!(params.sockaddr if UCP_EP_PARAM_FIELD_SOCK_ADDR) {
                Ep::to_listener(&worker, socket_address(address)?)
            } else {
                let address = given!(params.address if UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
                let (peer, address) = read_address(required(address, "an endpoint's address")?)?;
                Ep::to_worker(&worker, peer, address)
            };
        let user_data = given!(params.user_data if UCP_EP_PARAM_FIELD_USER_DATA);
        ep.user_data.set(user_data.unwrap_or(ptr::null_mut()));
        let handler = given!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER);
        if let Some(handler) = handler.filter(|it| it.cb.is_some()) {
            // In UCX the two are one member.
            let arg = user_data.filter(|_| handler.arg.is_null()).unwrap_or(handler.arg);
            ep.error_handler.set(Some(ucp_err_handler_t { arg, ..handler }));
            // Only a connection shows that the peer has died.
            ep.connect();
        }
        *handle = ep.handle();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_close_nbx(ep: *const Ep, param: Param) -> ucs_status_ptr_t {
    let (worker, force) =
        (ptr::from_ref((*ep).worker()), flags(param) & UCP_EP_CLOSE_FLAG_FORCE != 0);
    operate(worker, param, Reports::Nothing, |_, call| Ok((*ep).rc().close(call, force)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_close_nb(ep: *const Ep, mode: c_uint) -> ucs_status_ptr_t {
    let flags = if mode == UCP_EP_CLOSE_MODE_FORCE { UCP_EP_CLOSE_FLAG_FORCE } else { 0 };
    ucp_ep_close_nbx(ep, &param(BYTES, None, flags))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_disconnect_nb(ep: *const Ep) -> ucs_status_ptr_t {
    ucp_ep_close_nbx(ep, &param(BYTES, None, 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_destroy(ep: *const Ep) {
    wait(ptr::from_ref((*ep).worker()), ucp_disconnect_nb(ep));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_flush_nbx(ep: *const Ep, param: Param) -> ucs_status_ptr_t {
    operate_on(ep, param, |ep, call| Ok(ep.flush(call)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_flush_nb(
    ep: *const Ep,
    _: c_uint,
    cb: AnyCallback,
) -> ucs_status_ptr_t {
    ucp_ep_flush_nbx(ep, &param(BYTES, cb, 0))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_flush(ep: *const Ep) -> ucs_status_t {
    wait((*ep).worker(), ucp_ep_flush_nb(ep, 0, None))
}

/// The transports that have carried its operations so far.
fn transports_of(ep: &Ep) -> BTreeSet<String> {
    let paths = ep.endpoint().into_iter().flat_map(|it| it.counters().paths);
    paths.map(|path| path.transport).collect()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_query(ep: *const Ep, attr: *mut ucp_ep_attr_t) -> ucs_status_t {
    let (_worker, ep, mask) = (enter(ep), &*ep, (*attr).field_mask);
    if mask & (UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR) != 0 {
        return Failure::unsupported("the socket addresses of ucp_ep_query").0;
    }
    answer!(attr.name = name(&format!("{:p}", ep.handle())), if UCP_EP_ATTR_FIELD_NAME);
    answer!(attr.user_data = ep.user_data.get(), if UCP_EP_ATTR_FIELD_USER_DATA);
    if mask & UCP_EP_ATTR_FIELD_TRANSPORTS != 0 {
        let ucp_transports_t { entries, num_entries, entry_size } = (*attr).transports;
        (*attr).transports.num_entries = 0;
        for (index, name) in transports_of(ep).iter().take(num_entries as usize).enumerate() {
            let (transport_name, device_name) = (lasting(name), device_of(name).as_ptr());
            let entry = ucp_transport_entry_t { transport_name, device_name };
            let (to, len) =
                (entries.byte_add(index * entry_size), entry_size.min(size_of_val(&entry)));
            ptr::copy_nonoverlapping((&raw const entry).cast::<u8>(), to.cast(), len);
            (*attr).transports.num_entries += 1;
        }
    }
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_print_info(ep: *const Ep, stream: *mut libc::FILE) {
    let _worker = enter(ep);
    let used = Vec::from_iter(transports_of(&*ep)).join(" ");
    print(stream, &format!("#\n# UCP endpoint {ep:p}\n#\n# transports used so far: {used}\n#\n"));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_create(
    worker: *const Worker,
    params: *const ucp_listener_params_t,
    listener: *mut *const Listener,
) -> ucs_status_t {
    let worker = Worker::enter(worker);
    attempt(|| {
        let address = given!(params.sockaddr if UCP_LISTENER_PARAM_FIELD_SOCK_ADDR);
        let address = socket_address(required(address, "a listener's address")?)?;
        let deciding = given!(params.conn_handler if UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
        let accepting = given!(params.accept_handler if UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
        let handler = required(deciding.or(accepting), "a listener's handler")?;
        *listener = Rc::into_raw(Listener::new(&worker, address, handler, deciding.is_none())?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_destroy(listener: *const Listener) {
    let worker = Worker::enter((*listener).worker);
    Rc::from_raw(listener).destroy(&worker);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_query(
    listener: *const Listener,
    attr: *mut ucp_listener_attr_t,
) -> ucs_status_t {
    if (*attr).field_mask & UCP_LISTENER_ATTR_FIELD_SOCKADDR != 0 {
        let (address, to) = (SockaddrStorage::from((*listener).address), &raw mut (*attr).sockaddr);
        ptr::copy_nonoverlapping(address.as_ptr().cast::<u8>(), to.cast(), address.len() as usize);
    }
    UCS_OK
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_listener_reject(_: *const Listener, request: *const Ep) -> ucs_status_t {
    let _worker = enter(request);
    (*request).rc().reject();
    UCS_OK
}
