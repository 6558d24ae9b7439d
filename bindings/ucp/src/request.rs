//! A client's requests. The pointer that it holds names its own bytes, and ours lie before them.

use std::{
    cell::{Cell, RefCell},
    mem::{MaybeUninit, transmute},
    ptr::{self, NonNull},
    sync::atomic::{AtomicI8, Ordering},
};

use ferrolane::{Error, Match, ReceiveId, Received, Receiving};

use crate::{
    abi::*,
    datatype::{Data, Staging},
    status::{Failure, Result, status_of},
    worker::Worker,
};

/// The alignment that `malloc` gives.
type Unit = u128;

/// How many bytes must lie before a request that the client allocates.
pub(crate) const HEADER_SIZE: usize = size_of::<Header>().next_multiple_of(size_of::<Unit>());

/// What a client has asked for in each request of the pool.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub size: usize,
    pub init: RequestHook,
    pub cleanup: RequestHook,
}

/// How an operation has ended.
#[derive(Clone, Copy)]
pub(crate) struct Outcome {
    pub status: ucs_status_t,
    pub info: ucp_tag_recv_info_t,
}

impl Outcome {
    pub(crate) const OK: Self = Self::new(UCS_OK, 0, 0);

    pub(crate) const fn new(status: ucs_status_t, sender_tag: u64, length: usize) -> Self {
        Self { status, info: ucp_tag_recv_info_t { sender_tag, length } }
    }

    /// Unpacks the message, if it has landed in `staging`.
    #[inline(always)]
    pub(crate) fn of_receive(
        worker: &Worker,
        result: ferrolane::Result<Received>,
        staging: Option<Box<Staging>>,
    ) -> Self {
        match result {
            Ok(Received { tag, len, .. }) => {
                Self::new(staging.map_or(UCS_OK, |it| status_of(it.unpack(worker, len))), tag, len)
            }
            Err(error) => Self::of_failed_receive(error),
        }
    }

    #[cold]
    fn of_failed_receive(error: Error) -> Self {
        match error.truncated() {
            // MPI takes the source's rank from this tag.
            Some(it) => Self::new(UCS_ERR_MESSAGE_TRUNCATED, it.tag, it.len),
            None => Err(error.into()).into(),
        }
    }
}

impl From<Result> for Outcome {
    #[inline]
    fn from(result: Result) -> Self {
        Self::new(status_of(result), 0, 0)
    }
}

/// What an operation reports besides its status, which fixes the type of its callback.
#[derive(Clone, Copy)]
pub(crate) enum Reports {
    Nothing,
    TagInfo,
    Length,
}

/// What a client has said about the end of the operation that it is starting. Its parameters are
/// read only where they are needed, and most short sends need none.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    param: *const ucp_request_param_t,
    reports: Reports,
}

impl Call {
    /// For an operation whose request, if it needs one, we free ourselves.
    pub(crate) const SILENT: Self = Self { param: &NO_PARAM, reports: Reports::Nothing };

    /// # Safety
    /// `param` is as UCP demands for such an operation, and outlasts the result.
    #[inline]
    pub(crate) unsafe fn new(param: *const ucp_request_param_t, reports: Reports) -> Self {
        Self { param, reports }
    }

    /// Makes the request of an operation that goes on.
    #[inline(always)]
    pub(crate) fn open(self, worker: &Worker) -> Request {
        let Self { param, reports } = self;
        // SAFETY: the mask names each member that is read, and the client has left room for the
        // header before its own request. No operation is using the request, so it owns nothing.
        unsafe {
            let own = option!(param.request if UCP_OP_ATTR_FIELD_REQUEST);
            let request = own.map_or_else(|| worker.pool.take(), |it| Request::from_client(it));
            request.0.write(Header {
                status: AtomicI8::new(UCS_INPROGRESS),
                info: Cell::new(Outcome::OK.info),
                worker,
                reports,
                callback: option!(param.cb if UCP_OP_ATTR_FIELD_CALLBACK).flatten().into(),
                user_data: option!(param.user_data if UCP_OP_ATTR_FIELD_USER_DATA)
                    .unwrap_or_default(),
                is_pooled: own.is_none(),
                is_released: Cell::new(false),
                receive: Cell::default(),
                staging: Cell::default(),
            });
            request
        }
    }

    #[inline(always)]
    fn has(self, bits: u32) -> bool {
        // SAFETY: as `new` demands.
        unsafe { (*self.param).op_attr_mask & bits != 0 }
    }

    /// What to return for an operation that has ended within its call.
    #[inline(always)]
    pub(crate) fn end(self, worker: &Worker, outcome: Outcome) -> ucs_status_ptr_t {
        if self.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL) {
            return self.open(worker).end_at_once(outcome);
        }
        self.fill_in(worker, outcome);
        let param = self.param;
        // SAFETY: the client has given the place for what this kind of operation reports.
        unsafe {
            let report = option!(param.recv_info if UCP_OP_ATTR_FIELD_RECV_INFO);
            match (self.reports, report.filter(|it| !it.is_null())) {
                (Reports::Nothing, _) | (_, None) => {}
                (Reports::TagInfo, Some(report)) => *report.cast() = outcome.info,
                (Reports::Length, Some(report)) => *report.cast() = outcome.info.length,
            }
        }
        Failure(outcome.status).pointer()
    }

    /// What to return for an operation that could not start.
    #[cold]
    pub(crate) fn refuse(self, worker: &Worker, failure: Failure) -> ucs_status_ptr_t {
        self.fill_in(worker, Err(failure).into());
        failure.pointer()
    }

    /// Open MPI tests a request of its own whatever its receive has returned.
    #[inline(always)]
    fn fill_in(self, worker: &Worker, outcome: Outcome) {
        if matches!(self.reports, Reports::TagInfo) && self.has(UCP_OP_ATTR_FIELD_REQUEST) {
            let request = self.open(worker);
            request.silence();
            request.complete(outcome);
        }
    }

    /// Posts a tagged receive. Its token is its request.
    #[inline(always)]
    pub(crate) fn receive(
        self,
        worker: &Worker,
        which: Match<'_>,
        Data { span, staging }: Data,
    ) -> ucs_status_ptr_t {
        let request = self.open(worker);
        let result = match span.lend(
            worker,
            #[inline(always)]
            |slice| worker.watches.queue().recv(which, slice, request.token()),
        ) {
            Ok(Receiving::Posted(id)) => {
                request.header().receive.set(id);
                request.header().staging.set(staging);
                return request.for_client();
            }
            Ok(Receiving::Ended(result)) => Ok(result),
            Err(error) => Err(error),
        };
        if request.header().is_pooled {
            worker.pool.put(request);
        }
        match result {
            Ok(result) => self.end(worker, Outcome::of_receive(worker, result, staging)),
            Err(error) => self.refuse(worker, error.into()),
        }
    }

    /// What to return for an operation that the core has started. `end` is given its result.
    #[inline]
    pub(crate) fn follow<T: 'static>(
        self,
        worker: &Worker,
        operation: ferrolane::Request<T>,
        end: impl FnOnce(&Worker, ferrolane::Result<T>) -> Outcome + 'static,
    ) -> ucs_status_ptr_t {
        if operation.is_done() {
            return self.end(worker, end(worker, operation.wait()));
        }
        self.follow_later(worker, operation, end)
    }

    /// Like [`Self::follow`], but the operation never ends within the call.
    #[inline]
    pub(crate) fn follow_later<T: 'static>(
        self,
        worker: &Worker,
        operation: ferrolane::Request<T>,
        end: impl FnOnce(&Worker, ferrolane::Result<T>) -> Outcome + 'static,
    ) -> ucs_status_ptr_t {
        let request = self.open(worker);
        let then = move |worker: &Worker, result| request.complete(end(worker, result));
        worker.watches.add(operation, then);
        request.for_client()
    }
}

struct Header {
    /// Any thread may test this, without the worker's lock.
    status: AtomicI8,
    info: Cell<ucp_tag_recv_info_t>,
    worker: *const Worker,
    reports: Reports,
    callback: Cell<AnyCallback>,
    user_data: Pointer,
    is_pooled: bool,
    is_released: Cell<bool>,
    /// These two are of a tagged receive, until it ends.
    receive: Cell<ReceiveId>,
    staging: Cell<Option<Box<Staging>>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Request(NonNull<Header>);

impl Request {
    /// # Safety
    /// `pointer` is a client's request, and stays so for as long as the result is used.
    #[inline]
    pub(crate) unsafe fn from_client(pointer: Pointer) -> Self {
        // SAFETY: the header is in the same allocation.
        Self(unsafe { NonNull::new_unchecked(pointer.byte_sub(HEADER_SIZE).cast()) })
    }

    #[inline]
    pub(crate) fn for_client(self) -> Pointer {
        self.0.as_ptr().wrapping_byte_add(HEADER_SIZE).cast()
    }

    #[inline]
    fn header(&self) -> &Header {
        // SAFETY: `Call::open` has written it, and it stays until it has ended and is released.
        unsafe { self.0.as_ref() }
    }

    pub(crate) fn worker(self) -> *const Worker {
        self.header().worker
    }

    /// `None` while it is in progress.
    #[inline]
    pub(crate) fn outcome(self) -> Option<Outcome> {
        let status = self.header().status.load(Ordering::Acquire);
        (status != UCS_INPROGRESS).then(|| Outcome { status, info: self.header().info.get() })
    }

    #[inline]
    fn token(self) -> u64 {
        self.0.as_ptr().expose_provenance() as u64
    }

    /// Ends the tagged receive with this token.
    ///
    /// # Safety
    /// The token is of a receive that [`Call::receive`] has posted, and that has not ended.
    #[inline(always)]
    pub(crate) unsafe fn end_receive(
        worker: &Worker,
        token: u64,
        result: ferrolane::Result<Received>,
    ) {
        // SAFETY: it is the address of a header.
        let this = Self(unsafe {
            NonNull::new_unchecked(ptr::with_exposed_provenance_mut(token as usize))
        });
        let staging = this.header().staging.take();
        this.complete(Outcome::of_receive(worker, result, staging));
    }

    #[inline(never)]
    fn end_at_once(self, outcome: Outcome) -> ucs_status_ptr_t {
        self.complete(outcome);
        self.for_client()
    }

    #[inline(always)]
    pub(crate) fn complete(self, Outcome { status, info }: Outcome) {
        let header = self.header();
        let Header { worker, reports, user_data, .. } = *header;
        let (callback, is_released) = (header.callback.get(), header.is_released.get());
        header.info.set(info);
        // From here on the client may free the request, or leave the frame that holds it.
        header.status.store(status, Ordering::Release);
        if let Some(callback) = callback {
            type Bare = unsafe extern "C" fn();
            type Plain = unsafe extern "C" fn(Pointer, ucs_status_t, Pointer);
            type With<T> = unsafe extern "C" fn(Pointer, ucs_status_t, T, Pointer);
            let request = self.for_client();
            // SAFETY: these are the types that UCP gives each kind of callback. Those of its older
            // calls lack the last parameter, which the C calling conventions allow.
            unsafe {
                match reports {
                    Reports::Nothing => {
                        transmute::<Bare, Plain>(callback)(request, status, user_data)
                    }
                    Reports::TagInfo => {
                        let callback = transmute::<Bare, With<*const _>>(callback);
                        callback(request, status, &raw const info, user_data);
                    }
                    Reports::Length => {
                        let callback = transmute::<Bare, With<usize>>(callback);
                        callback(request, status, info.length, user_data);
                    }
                }
            }
        }
        if is_released {
            // SAFETY: a worker outlives its operations.
            unsafe { &*worker }.pool.put(self);
        }
    }

    /// The callback will not run.
    pub(crate) fn silence(self) {
        self.header().callback.set(None);
    }

    /// Returns it to the pool, now or when it ends.
    #[inline]
    pub(crate) fn release(self, worker: &Worker) {
        match (self.header().is_pooled, self.outcome()) {
            (false, _) => {}
            (true, Some(_)) => worker.pool.put(self),
            (true, None) => self.header().is_released.set(true),
        }
    }

    /// Withdraws a tagged receive, which then ends within this call, as clients expect.
    pub(crate) fn cancel(self, worker: &Worker) {
        // To cancel a send to itself, MPICH passes a stale pointer, which UCX survives.
        if worker.watches.queue().withdraw(self.header().receive.get(), self.token()) {
            drop(self.header().staging.take());
            self.complete(Err(Failure(UCS_ERR_CANCELED)).into());
        }
    }
}

/// A worker's requests. The client initialises its part of each once, and finds it as it left it.
pub(crate) struct Pool {
    layout: Layout,
    slots: RefCell<Vec<NonNull<[MaybeUninit<Unit>]>>>,
    free: RefCell<Vec<Request>>,
}

impl Pool {
    pub(crate) fn new(layout: Layout) -> Self {
        Self { layout, slots: RefCell::default(), free: RefCell::default() }
    }

    #[inline(always)]
    fn take(&self) -> Request {
        let free = self.free.borrow_mut().pop();
        free.unwrap_or_else(|| self.grow())
    }

    #[cold]
    fn grow(&self) -> Request {
        let units = (HEADER_SIZE + self.layout.size).div_ceil(size_of::<Unit>());
        let slot = NonNull::from(Box::leak(vec![MaybeUninit::new(0); units].into_boxed_slice()));
        self.slots.borrow_mut().push(slot);
        let request = Request(slot.cast());
        // SAFETY: the slot has the bytes that the client has asked for.
        self.layout.init.inspect(|init| unsafe { init(request.for_client()) });
        request
    }

    #[inline]
    fn put(&self, request: Request) {
        self.free.borrow_mut().push(request);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // As in UCX, a request that the client has never freed gets no clean-up.
        for request in self.free.take() {
            // SAFETY: the client has initialised it.
            self.layout.cleanup.inspect(|cleanup| unsafe { cleanup(request.for_client()) });
        }
        // SAFETY: each slot is a leaked box, and no request outlives its worker.
        self.slots
            .take()
            .into_iter()
            .for_each(|slot| drop(unsafe { Box::from_raw(slot.as_ptr()) }));
    }
}
