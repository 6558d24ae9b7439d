//! A client's requests. The pointer that it holds names its own bytes, and ours lie before them.

use std::{
    cell::{Cell, RefCell},
    mem::{MaybeUninit, transmute},
    ptr::{self, NonNull},
    sync::atomic::{AtomicI8, Ordering},
};

use ferrolane::Received;

use crate::{
    abi::*,
    status::{Failure, Result, status_of},
    watches::WatchId,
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

    /// `unpack` is given the length of a message that has landed.
    #[inline]
    pub(crate) fn of_receive(
        result: ferrolane::Result<Received>,
        unpack: impl FnOnce(usize) -> Result,
    ) -> Self {
        match result {
            Ok(Received { tag, len, .. }) => Self::new(status_of(unpack(len)), tag, len),
            Err(error) => match error.truncated() {
                // MPI takes the source's rank from this tag.
                Some(it) => Self::new(UCS_ERR_MESSAGE_TRUNCATED, it.tag, it.len),
                None => Err(error.into()).into(),
            },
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

/// What a client has said about the end of the operation that it is starting.
pub(crate) struct Call {
    pub reports: Reports,
    pub callback: AnyCallback,
    pub user_data: Pointer,
    /// The client's own memory for the request, or null.
    pub request: Pointer,
    /// Where to report if no request is returned, or null.
    pub report: Pointer,
    /// It wants a request and a callback even if the operation ends at once.
    pub needs_request: bool,
}

impl Call {
    /// For an operation whose request, if it needs one, we wait for or free ourselves.
    pub(crate) const SILENT: Self = Self {
        reports: Reports::Nothing,
        callback: None,
        user_data: ptr::null_mut(),
        request: ptr::null_mut(),
        report: ptr::null_mut(),
        needs_request: false,
    };

    /// Makes the request of an operation that goes on.
    #[inline]
    pub(crate) fn open(&self, worker: &Worker) -> Request {
        let is_pooled = self.request.is_null();
        let request = match is_pooled {
            true => worker.pool.take(),
            // SAFETY: the client has left room for the header before its request.
            false => unsafe { Request::from_client(self.request) },
        };
        let header = Header {
            status: AtomicI8::new(UCS_INPROGRESS),
            info: Cell::new(Outcome::OK.info),
            worker,
            reports: self.reports,
            callback: Cell::new(self.callback),
            user_data: self.user_data,
            is_pooled,
            is_released: Cell::new(false),
            watch: Cell::new(WatchId::MAX),
        };
        // SAFETY: no operation is using the request, and a header needs no drop.
        unsafe { request.0.write(header) };
        request
    }

    /// What to return for an operation that has ended within its call.
    #[inline]
    pub(crate) fn end(&self, worker: &Worker, outcome: Outcome) -> ucs_status_ptr_t {
        if self.needs_request {
            let request = self.open(worker);
            request.complete(outcome);
            return request.for_client();
        }
        self.fill_in(worker, outcome);
        if !self.report.is_null() {
            // SAFETY: the client has given the place for what this kind of operation reports.
            unsafe {
                match self.reports {
                    Reports::Nothing => {}
                    Reports::TagInfo => *self.report.cast() = outcome.info,
                    Reports::Length => *self.report.cast() = outcome.info.length,
                }
            }
        }
        Failure(outcome.status).pointer()
    }

    /// What to return for an operation that could not start.
    #[cold]
    pub(crate) fn refuse(&self, worker: &Worker, failure: Failure) -> ucs_status_ptr_t {
        self.fill_in(worker, Err(failure).into());
        failure.pointer()
    }

    /// Open MPI tests a request of its own whatever the call has returned.
    #[inline]
    fn fill_in(&self, worker: &Worker, outcome: Outcome) {
        if !self.request.is_null() {
            Self { callback: None, ..*self }.open(worker).complete(outcome);
        }
    }

    /// What to return for an operation that the core has started. `end` is given its result.
    #[inline]
    pub(crate) fn follow<T: 'static>(
        &self,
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
        &self,
        worker: &Worker,
        operation: ferrolane::Request<T>,
        end: impl FnOnce(&Worker, ferrolane::Result<T>) -> Outcome + 'static,
    ) -> ucs_status_ptr_t {
        let request = self.open(worker);
        let then = move |worker: &Worker, result| request.complete(end(worker, result));
        let is_receive = matches!(self.reports, Reports::TagInfo);
        let receive = is_receive.then_some(request);
        request.header().watch.set(worker.watches.transfer(operation, receive, then));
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
    watch: Cell<WatchId>,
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
        let watch = self.header().watch.get();
        if worker.watches.is_of_receive(watch, self) {
            worker.watches.cancel(watch);
            worker.watches.finish_if_done(worker, watch);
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

    #[inline]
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
