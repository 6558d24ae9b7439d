//! The two tables of functions: the plugin's and the host's.

use std::ffi::{c_char, c_int, c_void};

use super::{constants::*, data::*};

/// The part of a reply that a plugin may read.
#[repr(C)]
pub struct flp_caller {
    /// It stays valid for the life of the process.
    pub host: &'static flp_host,
}

/// Takes the answers of the one call that it was passed to, on that call's thread.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct flp_reply(pub(in crate::plugin) *mut flp_caller);

/// What a plugin may call. Each function copies what it is given. Those that take a reply have a
/// wrapper below.
#[repr(C)]
pub struct flp_host {
    /// The host's `FLP_VERSION`.
    pub version: u32,
    /// The host's `sizeof(flp_host)`.
    pub size: u32,
    pub fail: unsafe extern "C" fn(
        reply: flp_reply,
        kind: flp_error,
        message: *const c_char,
    ) -> flp_status,
    pub refuse: unsafe extern "C" fn(
        reply: flp_reply,
        reason: *const c_char,
        message: *const c_char,
        remedy: *const c_char,
    ) -> flp_status,
    pub add_alias: unsafe extern "C" fn(reply: flp_reply, alias: *const c_char),
    pub add_setting:
        unsafe extern "C" fn(reply: flp_reply, setting: *const flp_setting, size: usize),
    pub set_caps: unsafe extern "C" fn(reply: flp_reply, caps: *const flp_caps, size: usize),
    pub add_link: unsafe extern "C" fn(reply: flp_reply, link: *const flp_link, size: usize),
    pub add_nic: unsafe extern "C" fn(reply: flp_reply, nic: *const flp_nic, size: usize),
    pub add_device:
        unsafe extern "C" fn(reply: flp_reply, device: *const flp_device_info, size: usize),
    pub set_memory: unsafe extern "C" fn(reply: flp_reply, memory: *const flp_memory, size: usize),
    pub add_bytes: unsafe extern "C" fn(reply: flp_reply, bytes: *const c_void, len: usize),
    pub add_fd: unsafe extern "C" fn(reply: flp_reply, fd: c_int),
    pub completed:
        unsafe extern "C" fn(reply: flp_reply, token: u64, status: flp_status, value: u64),
    pub readable: unsafe extern "C" fn(reply: flp_reply, channel_id: u32),
    /// Whether anybody would see a line of this level. Any thread may ask at any time.
    pub log_enabled: unsafe extern "C" fn(level: flp_level) -> bool,
    /// Hands a line to the program's logging. Any thread may call it at any time.
    pub log:
        unsafe extern "C" fn(level: flp_level, transport: *const c_char, message: *const c_char),
}

/// A transport. `open`, `open_iface` and `reach` are required, and so is whatever its
/// capabilities claim. `progress` requires `arm`. Any other function may be null.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct flp_plugin {
    /// `FLP_VERSION`.
    pub version: u32,
    /// `sizeof(flp_plugin)`.
    pub size: u32,
    /// Its name in `FERROLANE_TLS` and on the wire: lower-case letters, digits and `_`.
    pub name: *const c_char,

    /// Opens the memory domain of one context, and answers with `flp_set_caps`, `flp_add_link` and
    /// `flp_add_nic`. It is cheap: it loads no driver and starts no thread. `plugin` is this table.
    pub open: Option<
        unsafe extern "C" fn(
            plugin: *const flp_plugin,
            environment: &flp_environment,
            md: &mut *mut c_void,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// Comes after everything that the domain gave has been closed or released.
    pub close: Option<unsafe extern "C" fn(md: *mut c_void)>,
    /// Finds out whether it works here, and answers with `flp_add_device`. It wakes no device.
    pub probe: Option<unsafe extern "C" fn(md: *mut c_void, reply: flp_reply) -> flp_status>,

    /// Allocates zeroed bytes, aligned to 256, and answers with `flp_set_memory` for exactly `len`
    /// of them, as `FLP_READ_WRITE`. `len` may be 0. `ordinal` is the device, or -1 for the one in
    /// use.
    pub allocate: Option<
        unsafe extern "C" fn(
            md: *mut c_void,
            memory_type: flp_memory_type,
            len: usize,
            ordinal: i64,
            attachment: &mut *mut c_void,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// Makes local memory usable, and answers with `flp_set_memory` for exactly that range: a copy
    /// of `memory` with the address and the cookie that transfers need. `device` may be null.
    pub register_memory: Option<
        unsafe extern "C" fn(
            md: *mut c_void,
            memory: &flp_memory,
            device: Option<&flp_device>,
            attachment: &mut *mut c_void,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// Describes memory for a peer with `flp_add_bytes` and `flp_add_fd`. It must not block.
    pub export_key: Option<
        unsafe extern "C" fn(
            md: *mut c_void,
            memory: &flp_memory,
            access: flp_access,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// Opens what `owner` exported, and answers with `flp_set_memory` for exactly that range.
    /// It is for use together with memory on the device `near`, or with host memory if that is null.
    /// For host memory and a ticket with no descriptors it runs under a worker's lock, and must not
    /// block.
    pub import_key: Option<
        unsafe extern "C" fn(
            md: *mut c_void,
            owner: &flp_peer,
            ticket: &flp_ticket,
            near: Option<&flp_device>,
            attachment: &mut *mut c_void,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// Undoes the call that gave `attachment`, unless that is null. It may block.
    pub release: Option<unsafe extern "C" fn(md: *mut c_void, attachment: *mut c_void)>,

    /// Answers with `flp_set_memory` for exactly this range if its driver knows it, and otherwise
    /// returns `FLP_DONE` with no answer. It initialises no driver.
    pub detect: Option<
        unsafe extern "C" fn(
            md: *mut c_void,
            address: usize,
            len: usize,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// Finds the device allocation that holds `address`, if the driver tells. It must not block.
    pub find_allocation: Option<
        unsafe extern "C" fn(md: *mut c_void, address: usize, found: &mut flp_allocation) -> bool,
    >,
    /// Copies all of `from` to the host, and returns when the bytes are there.
    pub read_device: Option<
        unsafe extern "C" fn(
            md: *mut c_void,
            from: &flp_memory,
            into: *mut u8,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// Fills all of `into` from the host, and returns when the bytes are there.
    pub write_device: Option<
        unsafe extern "C" fn(
            md: *mut c_void,
            from: *const u8,
            into: &flp_memory,
            reply: flp_reply,
        ) -> flp_status,
    >,

    /// Opens the iface of one worker. It is cheap and touches no device.
    pub open_iface: Option<
        unsafe extern "C" fn(
            md: *mut c_void,
            iface: &mut *mut c_void,
            abilities: &mut flp_abilities,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// Comes after its endpoints and channels are closed, and may block. Once it returns, the
    /// plugin touches no memory of an operation, completed or not.
    pub close_iface: Option<unsafe extern "C" fn(iface: *mut c_void)>,
    /// Answers with `flp_add_bytes`. Peers get these as `flp_peer.address`.
    pub address: Option<unsafe extern "C" fn(iface: *mut c_void, reply: flp_reply)>,
    /// Refuses unless it reaches the peer in this scope and accesses the types in `needs`.
    pub reach: Option<
        unsafe extern "C" fn(
            iface: *mut c_void,
            peer: &flp_peer,
            scope: flp_scope,
            needs: flp_memory_types,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// Like `export_key`, for a key that belongs to this iface and may pin the memory. Once the
    /// attachment is released, which may be after the iface is closed, it admits no new access.
    pub export_through: Option<
        unsafe extern "C" fn(
            iface: *mut c_void,
            memory: &flp_memory,
            access: flp_access,
            attachment: &mut *mut c_void,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// Gives blocking work that must come before the first operation through a device, or null.
    pub prepare:
        Option<unsafe extern "C" fn(iface: *mut c_void, device: &flp_device) -> *mut c_void>,
    /// Does that work if `run` is true, and frees it. Any thread calls it, with no lock held.
    pub finish_setup:
        Option<unsafe extern "C" fn(setup: *mut c_void, run: bool, reply: flp_reply) -> flp_status>,
    /// Starts queued work, and answers with `flp_completed` and `flp_readable`. It is called in a
    /// tight loop. Any status but `FLP_DONE` counts as `FLP_BROKEN`.
    pub progress: Option<unsafe extern "C" fn(iface: *mut c_void, reply: flp_reply) -> flp_status>,
    /// The descriptor to sleep on, or -1. It is the same for the iface's whole life.
    pub wake_fd: Option<unsafe extern "C" fn(iface: *mut c_void) -> c_int>,
    /// Clears old wake-ups and asks for new ones; it may be called twice in a row. It returns
    /// `FLP_BUSY`, `FLP_IDLE`, or the nanoseconds after which it must be polled. An iface with no
    /// descriptor is not idle while an operation is pending or a message may come.
    pub arm: Option<unsafe extern "C" fn(iface: *mut c_void) -> i64>,
    /// Says that polling has resumed.
    pub disarm: Option<unsafe extern "C" fn(iface: *mut c_void)>,

    /// Makes the endpoint for one-sided operations towards a reachable peer, without its help.
    pub connect: Option<
        unsafe extern "C" fn(
            iface: *mut c_void,
            peer: &flp_peer,
            endpoint: &mut *mut c_void,
            reply: flp_reply,
        ) -> flp_status,
    >,
    pub close_endpoint: Option<unsafe extern "C" fn(endpoint: *mut c_void)>,
    /// Starts a put or a get whose ranges and rights the host has checked. It is complete when
    /// whoever hears of that finds the bytes in place. A refusal sends it to the next path; a
    /// completion may refuse only until such an operation has succeeded on that import.
    /// Operations in flight together may land in any order.
    pub transfer: Option<
        unsafe extern "C" fn(
            endpoint: *mut c_void,
            transfer: *const flp_transfer,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// Starts an atomic. With `FLP_DONE`, `old` is the word's old value.
    pub atomic: Option<
        unsafe extern "C" fn(
            endpoint: *mut c_void,
            atomic: *const flp_atomic,
            remote: *const flp_memory,
            token: u64,
            old: &mut u64,
            reply: flp_reply,
        ) -> flp_status,
    >,

    /// Opens one end of a channel. With a null `offer` it is the first, and answers with
    /// `flp_add_bytes` and `flp_add_fd`, which become the other end's `offer`. `socket` is -1
    /// unless the capabilities ask for one, and is the plugin's to close even if it fails. The
    /// first end may be given messages at once, which arrive when the other is open.
    pub open_channel: Option<
        unsafe extern "C" fn(
            iface: *mut c_void,
            peer: &flp_peer,
            channel_id: u32,
            socket: c_int,
            offer: Option<&flp_ticket>,
            channel: &mut *mut c_void,
            reply: flp_reply,
        ) -> flp_status,
    >,
    pub close_channel: Option<unsafe extern "C" fn(channel: *mut c_void)>,
    /// Sends a message, reliably and in order, with at most 1,024 spans of payload. It is complete
    /// once the payload's memory may be reused, so one with no payload is never pending. The header
    /// has 1 to `FLP_MAX_HEADER` bytes, and is only lent. After `FLP_AGAIN`, an armed iface wakes
    /// when there is room. If this or the next two fail, the channel is broken.
    pub send: Option<
        unsafe extern "C" fn(
            channel: *mut c_void,
            header: *const u8,
            header_len: usize,
            payload: *const flp_host_span,
            span_count: usize,
            token: u64,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// Moves on to the next message, if its whole header is here, and copies that into the
    /// `FLP_MAX_HEADER` bytes at `header`. What was left unread of the last payload is discarded.
    pub receive: Option<
        unsafe extern "C" fn(
            channel: *mut c_void,
            header: *mut u8,
            envelope: &mut flp_envelope,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// Moves as many bytes of the current payload as have arrived and fit, and counts them. `into`
    /// has at most 1,024 spans.
    pub read_payload: Option<
        unsafe extern "C" fn(
            channel: *mut c_void,
            into: *const flp_host_span,
            span_count: usize,
            moved: &mut usize,
            reply: flp_reply,
        ) -> flp_status,
    >,
    /// For a channel in shared memory: two arrays of `FLP_SHARED_WORDS` words that start as 0 and
    /// live as long as the channel. One end's `ours` are the other's `theirs`.
    pub shared_words: Option<
        unsafe extern "C" fn(
            channel: *mut c_void,
            ours: &mut *mut u64,
            theirs: &mut *mut u64,
        ) -> bool,
    >,
}

// SAFETY: a table never changes, and neither does the name that it points to.
unsafe impl Send for flp_plugin {}
// SAFETY: as above.
unsafe impl Sync for flp_plugin {}
