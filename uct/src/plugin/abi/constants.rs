//! The numbers of the ABI.

/// The version of the ABI. A host loads only its own version, of any revision.
pub const FLP_VERSION: u32 = 1;

/// The longest header of a message.
pub const FLP_MAX_HEADER: usize = 16384;

/// How many words `shared_words` gives for each end.
pub const FLP_SHARED_WORDS: usize = 64;

/// How a call ended.
pub type flp_status = i32;
/// It is complete.
pub const FLP_DONE: flp_status = 0;
/// Exactly one `flp_completed` follows, even if the endpoint or channel is closed first.
pub const FLP_PENDING: flp_status = 1;
/// Nothing was done: there is no room to post, or no message to receive.
pub const FLP_AGAIN: flp_status = 2;
/// What `flp_fail` and `flp_refuse` return, having noted the cause.
pub const FLP_FAILED: flp_status = -1;
/// Like `FLP_FAILED`, and the iface is beyond repair. The host closes it with its endpoints and
/// channels, and then fails what was pending.
pub const FLP_BROKEN: flp_status = -2;

/// What went wrong. A kind that the host does not know counts as `FLP_ERROR_IO`.
pub type flp_error = u32;
pub const FLP_ERROR_IO: flp_error = 0;
pub const FLP_ERROR_CONFIG: flp_error = 1;
pub const FLP_ERROR_INVALID_ARGUMENT: flp_error = 2;
pub const FLP_ERROR_OUT_OF_RANGE: flp_error = 3;
pub const FLP_ERROR_PERMISSION_DENIED: flp_error = 4;
pub const FLP_ERROR_STALE_KEY: flp_error = 5;
pub const FLP_ERROR_OUT_OF_RESOURCES: flp_error = 6;
pub const FLP_ERROR_NO_PATH: flp_error = 7;
pub const FLP_ERROR_UNREACHABLE: flp_error = 8;
pub const FLP_ERROR_PEER_FAILED: flp_error = 9;
pub const FLP_ERROR_CLOSED: flp_error = 10;
pub const FLP_ERROR_TIMEOUT: flp_error = 11;
pub const FLP_ERROR_CANCELLED: flp_error = 12;
pub const FLP_ERROR_TRUNCATED: flp_error = 13;
pub const FLP_ERROR_REJECTED: flp_error = 14;
pub const FLP_ERROR_PROTOCOL: flp_error = 15;
pub const FLP_ERROR_DEVICE: flp_error = 16;

/// Where bytes live. A plugin is given only the types that its capabilities name.
pub type flp_memory_type = u8;
pub const FLP_HOST: flp_memory_type = 0;
pub const FLP_CUDA: flp_memory_type = 1;
pub const FLP_CUDA_MANAGED: flp_memory_type = 2;

/// A set of memory types, with the bit `1 << type` for each.
pub type flp_memory_types = u32;

/// What stands behind a range. One that the host does not know counts as `FLP_FOREIGN`.
pub type flp_backing = u8;
/// Whole pages that an allocator or an import mapped, and that nobody else uses.
pub const FLP_OWNED: flp_backing = 0;
/// Host memory that its user has pinned.
pub const FLP_PINNED: flp_backing = 1;
/// Anything else.
pub const FLP_FOREIGN: flp_backing = 2;

/// What may be done with a range. What the host does not know counts as `FLP_READ_ONLY`.
pub type flp_access = u8;
pub const FLP_READ_ONLY: flp_access = 0;
pub const FLP_READ_WRITE: flp_access = 1;

/// A one-sided operation.
pub type flp_operation = u8;
pub const FLP_PUT: flp_operation = 0;
pub const FLP_GET: flp_operation = 1;
pub const FLP_ATOMIC: flp_operation = 2;

/// Which member of `flp_layout` describes a transfer.
pub type flp_shape = u8;
pub const FLP_RANGE: flp_shape = 0;
pub const FLP_PIECES: flp_shape = 1;
pub const FLP_BLOCKS: flp_shape = 2;

/// What an atomic does to its word.
pub type flp_atomic_op = u8;
pub const FLP_ADD: flp_atomic_op = 0;
pub const FLP_AND: flp_atomic_op = 1;
pub const FLP_OR: flp_atomic_op = 2;
pub const FLP_XOR: flp_atomic_op = 3;
pub const FLP_SWAP: flp_atomic_op = 4;
pub const FLP_COMPARE_SWAP: flp_atomic_op = 5;

/// How near a peer must be.
pub type flp_scope = u8;
/// Any route counts.
pub const FLP_SCOPE_NETWORK: flp_scope = 0;
/// The peer must also be on this host.
pub const FLP_SCOPE_DEVICE: flp_scope = 1;

/// The values that a setting takes. A kind that the host does not know counts as text.
pub type flp_setting_kind = u32;
pub const FLP_SETTING_TEXT: flp_setting_kind = 0;
pub const FLP_SETTING_FLAG: flp_setting_kind = 1;
pub const FLP_SETTING_SIZE: flp_setting_kind = 2;
pub const FLP_SETTING_DURATION: flp_setting_kind = 3;
pub const FLP_SETTING_CHOICE: flp_setting_kind = 4;
/// Text that is never shown.
pub const FLP_SETTING_SECRET: flp_setting_kind = 5;

/// How much a line of the log matters. Errors and warnings are shown even with no logging set up.
pub type flp_level = u32;
pub const FLP_LOG_ERROR: flp_level = 0;
pub const FLP_LOG_WARN: flp_level = 1;
pub const FLP_LOG_INFO: flp_level = 2;
pub const FLP_LOG_DEBUG: flp_level = 3;
pub const FLP_LOG_TRACE: flp_level = 4;

/// A set of things that one iface can do.
pub type flp_abilities = u32;
/// Its keys come from `export_through`, and not from `export_key`.
pub const FLP_EXPORTS: flp_abilities = 1;

/// From `arm`: there is work to progress now.
pub const FLP_BUSY: i64 = 0;
/// From `arm`: the descriptor of `wake_fd` becomes readable when there is work.
pub const FLP_IDLE: i64 = -1;
