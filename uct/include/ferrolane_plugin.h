// The boundary between Ferrolane and a transport in a shared library. docs/plugins.md is the guide.
// This file is made from uct/src/plugin/abi, so change that.
//
// A plugin exports `ferrolane_plugin`, which returns its table. The host then opens a memory domain
// for each context, an iface for each worker, and endpoints and channels for each peer.
//
// Threads   The functions of a memory domain are called from any thread, also at once, and may
//           block unless they say otherwise. Those of an iface and of its endpoints and channels
//           are called by one thread at a time, not always the same, and must never wait for a peer
//           or a device.
// Answers   Whatever is not a plain number goes back through the call's `flp_reply`, and so does
//           the cause of a failure: `return flp_fail(reply, FLP_ERROR_IO, "...")`. An output
//           starts as zero. What a failed call has made is not closed or released. Only `transfer`,
//           `atomic` and `send` may be pending, and only they, `receive` and `read_payload` may
//           return `FLP_AGAIN`.
// Memory    A pointer that is passed either way is lent for that call alone, and lists of pieces
//           and indices are too. Neither side frees what the other allocated. The memory that an
//           operation moves stays valid until the operation is complete.
// Unwinding No exception and no `longjmp` may leave a function of the table.
// Growth    Within a version nothing changes or moves. A revision adds constants, and adds members
//           beyond the old size of a struct that is not marked "Fixed", with zero meaning what
//           held before. Each revision adds to `flp_host`, so its `size` tells a plugin which
//           members of the host's structs exist. A plugin's own structs travel with their sizes.
//           A plugin is given a newer value of any type, such as a shape, an atomic or a backing,
//           only if its capabilities ask for that, whichever header it was compiled with. But it
//           ignores an `flp_value` of a kind that it does not know, and refuses unknown `needs`.
//           A host ignores unknown links, abilities and bits of memory types, and takes an unknown
//           status for a failure. So old plugins load in new hosts, and new plugins in old ones.
//           Fill each struct with an initializer, so that members which a later header adds are
//           zero.

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

// Takes the answers of the one call that it was passed to, on that call's thread.
typedef struct flp_caller *flp_reply;

// The version of the ABI. A host loads only its own version, of any revision.
#define FLP_VERSION 1

// The longest header of a message.
#define FLP_MAX_HEADER 16384

// How many words `shared_words` gives for each end.
#define FLP_SHARED_WORDS 64

// From `arm`: there is work to progress now.
#define FLP_BUSY 0

// From `arm`: the descriptor of `wake_fd` becomes readable when there is work.
#define FLP_IDLE -1

// How a call ended.
typedef int32_t flp_status;

// What went wrong. A kind that the host does not know counts as `FLP_ERROR_IO`.
typedef uint32_t flp_error;

// Where bytes live. A plugin is given only the types that its capabilities name.
typedef uint8_t flp_memory_type;

// What stands behind a range. One that the host does not know counts as `FLP_FOREIGN`.
typedef uint8_t flp_backing;

// What may be done with a range. What the host does not know counts as `FLP_READ_ONLY`.
typedef uint8_t flp_access;

// A one-sided operation.
typedef uint8_t flp_operation;

// Which member of `flp_layout` describes a transfer.
typedef uint8_t flp_shape;

// What an atomic does to its word.
typedef uint8_t flp_atomic_op;

// How near a peer must be.
typedef uint8_t flp_scope;

// The values that a setting takes. A kind that the host does not know counts as text.
typedef uint32_t flp_setting_kind;

// How much a line of the log matters. Errors and warnings are shown even with no logging set up.
typedef uint32_t flp_level;

// A set of things that one iface can do.
typedef uint32_t flp_abilities;

// Names a process. Fixed.
typedef struct flp_identity {
    // The running kernel's boot id, which containers on one host share.
    uint8_t host[16];
    // A random id, since pids repeat.
    uint8_t process[16];
} flp_identity;

// The checked value of a setting. Fixed.
typedef struct flp_value {
    const char *name;
    // A choice and a secret come as text.
    flp_setting_kind kind;
    // 0 or 1 for a flag, bytes for a size, nanoseconds for a duration.
    uint64_t number;
    // Empty for those three.
    const char *text;
} flp_value;

// What a transport is opened with.
typedef struct flp_environment {
    // This process.
    struct flp_identity identity;
    // The settings, the plugin's own included. One that is missing has its default.
    const struct flp_value *values;
    size_t value_count;
} flp_environment;

// A device as this process uses it. Fixed.
typedef struct flp_device {
    // Its name in every process.
    uint8_t uuid[16];
    // The driver context that reaches it.
    uint64_t context;
} flp_device;

// A range of memory. This describes it and owns nothing.
typedef struct flp_memory {
    size_t address;
    size_t len;
    // A word of the transport that imported or registered it, such as a NIC's key.
    uint64_t cookie;
    // 0 for host memory, and 1 for a device's.
    uint64_t has_device;
    // The device that this process reaches it through, if it has one.
    struct flp_device device;
    flp_memory_type memory_type;
    // Zero is `FLP_OWNED`, which lets the host pin it. A plugin that is unsure says `FLP_FOREIGN`.
    flp_backing backing;
    // Zero is `FLP_READ_ONLY`.
    flp_access access;
} flp_memory;

// A peer as one transport sees it.
typedef struct flp_peer {
    struct flp_identity identity;
    // What its iface gave as its `address`. It may be damaged.
    const uint8_t *address;
    size_t address_len;
    // Its pid as this process would name it, or 0.
    uint32_t pid;
    // Whether the descriptors of a ticket can travel to it.
    bool shares_descriptors;
} flp_peer;

// What the other side gave to `flp_add_bytes` and `flp_add_fd`. It may be damaged.
typedef struct flp_ticket {
    const uint8_t *bytes;
    size_t len;
    // They are lent: duplicate one to keep it.
    const int *fds;
    size_t fd_count;
} flp_ticket;

// One allocation of a device. Fixed.
typedef struct flp_allocation {
    // A number that no other allocation of this process ever has.
    uint64_t id;
    size_t address;
    size_t len;
} flp_allocation;

// A set of memory types, with the bit `1 << type` for each.
typedef uint32_t flp_memory_types;

// `len` bytes at one offset of the local range and another of the remote one. Fixed.
typedef struct flp_span {
    size_t local;
    size_t remote;
    size_t len;
} flp_span;

// `len` bytes from `offset` on. It may be empty. Fixed.
typedef struct flp_piece {
    size_t offset;
    size_t len;
} flp_piece;

// Two lists whose paired pieces are equally long. Fixed.
typedef struct flp_pieces {
    const struct flp_piece *local;
    size_t count;
    const struct flp_piece *remote;
    // The same as `count`.
    size_t remote_count;
} flp_pieces;

// Blocks named by index: the `n`th starts at `base + indices[n] * stride`. Fixed.
typedef struct flp_indexed {
    size_t base;
    size_t stride;
    const uint32_t *indices;
    size_t count;
} flp_indexed;

// Equally many blocks of `size` bytes on each side. Fixed.
typedef struct flp_blocks {
    size_t size;
    struct flp_indexed local;
    struct flp_indexed remote;
} flp_blocks;

// Which bytes a transfer pairs up. The lists are the caller's own, and not copies. Fixed.
typedef union flp_layout {
    struct flp_span range;
    struct flp_pieces pieces;
    struct flp_blocks blocks;
} flp_layout;

// A put or a get of at least one byte.
typedef struct flp_transfer {
    // `FLP_PUT` or `FLP_GET`.
    flp_operation operation;
    // The caller's memory: its registration, if the capabilities ask for one.
    const struct flp_memory *local;
    // The import. Towards its own iface it may be any device memory of this process, which has
    // passed no `import_key`.
    const struct flp_memory *remote;
    flp_shape shape;
    union flp_layout layout;
    // Names it if it stays pending. Several operations may share a token.
    uint64_t token;
} flp_transfer;

// An atomic operation on one aligned word.
typedef struct flp_atomic {
    flp_atomic_op op;
    // The bytes in the word: 4 or 8.
    uint8_t width;
    // The word's offset in the remote range.
    size_t offset;
    uint64_t operand;
    // What `FLP_COMPARE_SWAP` compares with.
    uint64_t expected;
} flp_atomic;

// A range of host memory, laid out like `struct iovec`. It may be empty. Fixed.
typedef struct flp_host_span {
    size_t address;
    size_t len;
} flp_host_span;

// The sizes of a message that has begun to arrive. Fixed.
typedef struct flp_envelope {
    size_t header_len;
    size_t payload_len;
} flp_envelope;

// A transport. `open`, `open_iface` and `reach` are required, and so is whatever its
// capabilities claim. `progress` requires `arm`. Any other function may be null.
typedef struct flp_plugin {
    // `FLP_VERSION`.
    uint32_t version;
    // `sizeof(flp_plugin)`.
    uint32_t size;
    // Its name in `FERROLANE_TLS` and on the wire: lower-case letters, digits and `_`.
    const char *name;
    // Opens the memory domain of one context, and answers with `flp_set_caps`, `flp_add_link` and
    // `flp_add_nic`. It is cheap: it loads no driver and starts no thread. `plugin` is this table.
    flp_status (*open)(const struct flp_plugin *plugin, const struct flp_environment *environment, void **md, flp_reply reply);
    // Comes after everything that the domain gave has been closed or released.
    void (*close)(void *md);
    // Finds out whether it works here, and answers with `flp_add_device`. It wakes no device.
    flp_status (*probe)(void *md, flp_reply reply);
    // Allocates zeroed bytes, aligned to 256, and answers with `flp_set_memory` for exactly `len`
    // of them, as `FLP_READ_WRITE`. `len` may be 0. `ordinal` is the device, or -1 for the one in
    // use.
    flp_status (*allocate)(void *md, flp_memory_type memory_type, size_t len, int64_t ordinal, void **attachment, flp_reply reply);
    // Makes local memory usable, and answers with `flp_set_memory` for exactly that range: a copy
    // of `memory` with the address and the cookie that transfers need. `device` may be null.
    flp_status (*register_memory)(void *md, const struct flp_memory *memory, const struct flp_device *device, void **attachment, flp_reply reply);
    // Describes memory for a peer with `flp_add_bytes` and `flp_add_fd`. It must not block.
    flp_status (*export_key)(void *md, const struct flp_memory *memory, flp_access access, flp_reply reply);
    // Opens what `owner` exported, and answers with `flp_set_memory` for exactly that range.
    // It is for use together with memory on the device `near`, or with host memory if that is null.
    // For host memory and a ticket with no descriptors it runs under a worker's lock, and must not
    // block.
    flp_status (*import_key)(void *md, const struct flp_peer *owner, const struct flp_ticket *ticket, const struct flp_device *near, void **attachment, flp_reply reply);
    // Undoes the call that gave `attachment`, unless that is null. It may block.
    void (*release)(void *md, void *attachment);
    // Answers with `flp_set_memory` for exactly this range if its driver knows it, and otherwise
    // returns `FLP_DONE` with no answer. It initialises no driver.
    flp_status (*detect)(void *md, size_t address, size_t len, flp_reply reply);
    // Finds the device allocation that holds `address`, if the driver tells. It must not block.
    bool (*find_allocation)(void *md, size_t address, struct flp_allocation *found);
    // Copies all of `from` to the host, and returns when the bytes are there.
    flp_status (*read_device)(void *md, const struct flp_memory *from, uint8_t *into, flp_reply reply);
    // Fills all of `into` from the host, and returns when the bytes are there.
    flp_status (*write_device)(void *md, const uint8_t *from, const struct flp_memory *into, flp_reply reply);
    // Opens the iface of one worker. It is cheap and touches no device.
    flp_status (*open_iface)(void *md, void **iface, flp_abilities *abilities, flp_reply reply);
    // Comes after its endpoints and channels are closed, and may block. Once it returns, the
    // plugin touches no memory of an operation, completed or not.
    void (*close_iface)(void *iface);
    // Answers with `flp_add_bytes`. Peers get these as `flp_peer.address`.
    void (*address)(void *iface, flp_reply reply);
    // Refuses unless it reaches the peer in this scope and accesses the types in `needs`.
    flp_status (*reach)(void *iface, const struct flp_peer *peer, flp_scope scope, flp_memory_types needs, flp_reply reply);
    // Like `export_key`, for a key that belongs to this iface and may pin the memory. Once the
    // attachment is released, which may be after the iface is closed, it admits no new access.
    flp_status (*export_through)(void *iface, const struct flp_memory *memory, flp_access access, void **attachment, flp_reply reply);
    // Gives blocking work that must come before the first operation through a device, or null.
    void *(*prepare)(void *iface, const struct flp_device *device);
    // Does that work if `run` is true, and frees it. Any thread calls it, with no lock held.
    flp_status (*finish_setup)(void *setup, bool run, flp_reply reply);
    // Starts queued work, and answers with `flp_completed` and `flp_readable`. It is called in a
    // tight loop. Any status but `FLP_DONE` counts as `FLP_BROKEN`.
    flp_status (*progress)(void *iface, flp_reply reply);
    // The descriptor to sleep on, or -1. It is the same for the iface's whole life.
    int (*wake_fd)(void *iface);
    // Clears old wake-ups and asks for new ones; it may be called twice in a row. It returns
    // `FLP_BUSY`, `FLP_IDLE`, or the nanoseconds after which it must be polled. An iface with no
    // descriptor is not idle while an operation is pending or a message may come.
    int64_t (*arm)(void *iface);
    // Says that polling has resumed.
    void (*disarm)(void *iface);
    // Makes the endpoint for one-sided operations towards a reachable peer, without its help.
    flp_status (*connect)(void *iface, const struct flp_peer *peer, void **endpoint, flp_reply reply);
    void (*close_endpoint)(void *endpoint);
    // Starts a put or a get whose ranges and rights the host has checked. It is complete when
    // whoever hears of that finds the bytes in place. A refusal sends it to the next path; a
    // completion may refuse only until such an operation has succeeded on that import.
    // Operations in flight together may land in any order.
    flp_status (*transfer)(void *endpoint, const struct flp_transfer *transfer, flp_reply reply);
    // Starts an atomic. With `FLP_DONE`, `old` is the word's old value.
    flp_status (*atomic)(void *endpoint, const struct flp_atomic *atomic, const struct flp_memory *remote, uint64_t token, uint64_t *old, flp_reply reply);
    // Opens one end of a channel. With a null `offer` it is the first, and answers with
    // `flp_add_bytes` and `flp_add_fd`, which become the other end's `offer`. `socket` is -1
    // unless the capabilities ask for one, and is the plugin's to close even if it fails. The
    // first end may be given messages at once, which arrive when the other is open.
    flp_status (*open_channel)(void *iface, const struct flp_peer *peer, uint32_t channel_id, int socket, const struct flp_ticket *offer, void **channel, flp_reply reply);
    void (*close_channel)(void *channel);
    // Sends a message, reliably and in order, with at most 1,024 spans of payload. It is complete
    // once the payload's memory may be reused, so one with no payload is never pending. The header
    // has 1 to `FLP_MAX_HEADER` bytes, and is only lent. After `FLP_AGAIN`, an armed iface wakes
    // when there is room. If this or the next two fail, the channel is broken.
    flp_status (*send)(void *channel, const uint8_t *header, size_t header_len, const struct flp_host_span *payload, size_t span_count, uint64_t token, flp_reply reply);
    // Moves on to the next message, if its whole header is here, and copies that into the
    // `FLP_MAX_HEADER` bytes at `header`. What was left unread of the last payload is discarded.
    flp_status (*receive)(void *channel, uint8_t *header, struct flp_envelope *envelope, flp_reply reply);
    // Moves as many bytes of the current payload as have arrived and fit, and counts them. `into`
    // has at most 1,024 spans.
    flp_status (*read_payload)(void *channel, const struct flp_host_span *into, size_t span_count, size_t *moved, flp_reply reply);
    // For a channel in shared memory: two arrays of `FLP_SHARED_WORDS` words that start as 0 and
    // live as long as the channel. One end's `ours` are the other's `theirs`.
    bool (*shared_words)(void *channel, uint64_t **ours, uint64_t **theirs);
} flp_plugin;

// One setting of the plugin.
typedef struct flp_setting {
    // Its lower-case name, without `FERROLANE_`.
    const char *name;
    flp_setting_kind kind;
    // Its default, as a user would type it.
    const char *default_value;
    // What it does, in a sentence or two.
    const char *help;
    // For `FLP_SETTING_CHOICE`: the lower-case words, with commas between.
    const char *choices;
} flp_setting;

// The time from posting an operation to its completion, as a linear model. Fixed.
typedef struct flp_cost {
    double latency_ns;
    double piece_ns;
    // Bytes per nanosecond, above 0.
    double gb_s;
} flp_cost;

// What a memory domain can do, beside its links.
typedef struct flp_caps {
    // The types that it can access.
    flp_memory_types access;
    // The types that `allocate` gives.
    flp_memory_types allocate;
    // The types of local memory that must pass `register_memory` before use.
    flp_memory_types registers;
    // The types that `export_key` and `import_key` take.
    flp_memory_types exports;
    // The types whose imports are mappings, valid at an address of this process.
    flp_memory_types maps;
    // Whether it has `detect`, `read_device` and `write_device`.
    bool device_access;
    // Whether a channel runs on a TCP socket that the host connects and authenticates.
    bool needs_socket;
    // The longest payload of a message: at least 8 KiB, or 0 if it has no channels.
    size_t max_payload;
    // The cost of one message, one way.
    struct flp_cost message_cost;
} flp_caps;

// One operation between one pair of memory types. An atomic's local type is `FLP_HOST`.
typedef struct flp_link {
    flp_operation operation;
    flp_memory_type local;
    flp_memory_type remote;
    // The most bytes that one operation may move, or 0 for no limit.
    size_t max_len;
    struct flp_cost cost;
    // The cost when the two ranges are on different devices, or zeros for the same.
    struct flp_cost cross_device_cost;
} flp_link;

// A network adapter, as `ferrolane info` lists it.
typedef struct flp_nic {
    // Its name in the plugin's settings.
    const char *name;
    // Whatever else tells it apart, such as its driver and its PCI address.
    const char *details;
    // The cost of a put from host memory through it.
    struct flp_cost cost;
} flp_nic;

// A device as `ferrolane info` lists it.
typedef struct flp_device_info {
    uint32_t ordinal;
    uint8_t uuid[16];
    const char *name;
    // The size of its memory in bytes.
    size_t memory;
} flp_device_info;

// What a plugin may call. Each function copies what it is given. Those that take a reply have a
// wrapper below.
typedef struct flp_host {
    // The host's `FLP_VERSION`.
    uint32_t version;
    // The host's `sizeof(flp_host)`.
    uint32_t size;
    flp_status (*fail)(flp_reply reply, flp_error kind, const char *message);
    flp_status (*refuse)(flp_reply reply, const char *reason, const char *message, const char *remedy);
    void (*add_alias)(flp_reply reply, const char *alias);
    void (*add_setting)(flp_reply reply, const struct flp_setting *setting, size_t size);
    void (*set_caps)(flp_reply reply, const struct flp_caps *caps, size_t size);
    void (*add_link)(flp_reply reply, const struct flp_link *link, size_t size);
    void (*add_nic)(flp_reply reply, const struct flp_nic *nic, size_t size);
    void (*add_device)(flp_reply reply, const struct flp_device_info *device, size_t size);
    void (*set_memory)(flp_reply reply, const struct flp_memory *memory, size_t size);
    void (*add_bytes)(flp_reply reply, const void *bytes, size_t len);
    void (*add_fd)(flp_reply reply, int fd);
    void (*completed)(flp_reply reply, uint64_t token, flp_status status, uint64_t value);
    void (*readable)(flp_reply reply, uint32_t channel_id);
    // Whether anybody would see a line of this level. Any thread may ask at any time.
    bool (*log_enabled)(flp_level level);
    // Hands a line to the program's logging. Any thread may call it at any time.
    void (*log)(flp_level level, const char *transport, const char *message);
} flp_host;

// The part of a reply that a plugin may read.
typedef struct flp_caller {
    // It stays valid for the life of the process.
    const struct flp_host *host;
} flp_caller;

// It is complete.
#define FLP_DONE 0

// Exactly one `flp_completed` follows, even if the endpoint or channel is closed first.
#define FLP_PENDING 1

// Nothing was done: there is no room to post, or no message to receive.
#define FLP_AGAIN 2

// What `flp_fail` and `flp_refuse` return, having noted the cause.
#define FLP_FAILED -1

// Like `FLP_FAILED`, and the iface is beyond repair. The host closes it with its endpoints and
// channels, and then fails what was pending.
#define FLP_BROKEN -2

#define FLP_ERROR_IO 0

#define FLP_ERROR_CONFIG 1

#define FLP_ERROR_INVALID_ARGUMENT 2

#define FLP_ERROR_OUT_OF_RANGE 3

#define FLP_ERROR_PERMISSION_DENIED 4

#define FLP_ERROR_STALE_KEY 5

#define FLP_ERROR_OUT_OF_RESOURCES 6

#define FLP_ERROR_NO_PATH 7

#define FLP_ERROR_UNREACHABLE 8

#define FLP_ERROR_PEER_FAILED 9

#define FLP_ERROR_CLOSED 10

#define FLP_ERROR_TIMEOUT 11

#define FLP_ERROR_CANCELLED 12

#define FLP_ERROR_TRUNCATED 13

#define FLP_ERROR_REJECTED 14

#define FLP_ERROR_PROTOCOL 15

#define FLP_ERROR_DEVICE 16

#define FLP_HOST 0

#define FLP_CUDA 1

#define FLP_CUDA_MANAGED 2

// Whole pages that an allocator or an import mapped, and that nobody else uses.
#define FLP_OWNED 0

// Host memory that its user has pinned.
#define FLP_PINNED 1

// Anything else.
#define FLP_FOREIGN 2

#define FLP_READ_ONLY 0

#define FLP_READ_WRITE 1

#define FLP_PUT 0

#define FLP_GET 1

#define FLP_ATOMIC 2

#define FLP_RANGE 0

#define FLP_PIECES 1

#define FLP_BLOCKS 2

#define FLP_ADD 0

#define FLP_AND 1

#define FLP_OR 2

#define FLP_XOR 3

#define FLP_SWAP 4

#define FLP_COMPARE_SWAP 5

// Any route counts.
#define FLP_SCOPE_NETWORK 0

// The peer must also be on this host.
#define FLP_SCOPE_DEVICE 1

#define FLP_SETTING_TEXT 0

#define FLP_SETTING_FLAG 1

#define FLP_SETTING_SIZE 2

#define FLP_SETTING_DURATION 3

#define FLP_SETTING_CHOICE 4

// Text that is never shown.
#define FLP_SETTING_SECRET 5

#define FLP_LOG_ERROR 0

#define FLP_LOG_WARN 1

#define FLP_LOG_INFO 2

#define FLP_LOG_DEBUG 3

#define FLP_LOG_TRACE 4

// Its keys come from `export_through`, and not from `export_key`.
#define FLP_EXPORTS 1

#ifdef __cplusplus
extern "C"
#endif
// The plugin's one export. It may answer with `flp_add_alias` and `flp_add_setting`, and returns a
// table that lives for good, or null after `flp_fail` or `flp_refuse`. Only after a null or a
// faulty table is it called again. It has this type, and the table starts with `version` and
// `size`, in every version.
__attribute__((visibility("default"))) const flp_plugin *ferrolane_plugin(flp_reply reply);

// Fails the call, and the operation with it.
static inline flp_status flp_fail(flp_reply reply, flp_error kind, const char *message) {
    return reply->host->fail(reply, kind, message);
}

// Says no, so that the next transport takes over. `reason` is a code of docs/reasons.md, such as
// "other_host". `remedy` is what the user can change, or null.
static inline flp_status flp_refuse(flp_reply reply, const char *reason, const char *message,
                                    const char *remedy) {
    return reply->host->refuse(reply, reason, message, remedy);
}

// Adds another name that selects the transport in FERROLANE_TLS.
static inline void flp_add_alias(flp_reply reply, const char *alias) {
    reply->host->add_alias(reply, alias);
}

static inline void flp_add_setting(flp_reply reply, const flp_setting *setting) {
    reply->host->add_setting(reply, setting, sizeof *setting);
}

static inline void flp_set_caps(flp_reply reply, const flp_caps *caps) {
    reply->host->set_caps(reply, caps, sizeof *caps);
}

static inline void flp_add_link(flp_reply reply, const flp_link *link) {
    reply->host->add_link(reply, link, sizeof *link);
}

static inline void flp_add_nic(flp_reply reply, const flp_nic *nic) {
    reply->host->add_nic(reply, nic, sizeof *nic);
}

static inline void flp_add_device(flp_reply reply, const flp_device_info *device) {
    reply->host->add_device(reply, device, sizeof *device);
}

static inline void flp_set_memory(flp_reply reply, const flp_memory *memory) {
    reply->host->set_memory(reply, memory, sizeof *memory);
}

// Appends to an address or a ticket.
static inline void flp_add_bytes(flp_reply reply, const void *bytes, size_t len) {
    reply->host->add_bytes(reply, bytes, len);
}

// Appends a duplicate of `fd` to a ticket. It arrives only at a peer that shares descriptors.
static inline void flp_add_fd(flp_reply reply, int fd) {
    reply->host->add_fd(reply, fd);
}

// Ends a pending operation, from within `progress`. `status` is `FLP_DONE`, or what `flp_fail` or
// `flp_refuse` has just returned. `value` is an atomic's old word, and otherwise 0.
static inline void flp_completed(flp_reply reply, uint64_t token, flp_status status,
                                 uint64_t value) {
    reply->host->completed(reply, token, status, value);
}

// Says in each `progress` that a channel has something to receive or read, or has broken.
static inline void flp_readable(flp_reply reply, uint32_t channel_id) {
    reply->host->readable(reply, channel_id);
}

// The value of a setting, or null if it has its default.
static inline const flp_value *flp_find_value(const flp_environment *environment,
                                              const char *name) {
    for (size_t n = 0; n < environment->value_count; n++) {
        if (strcmp(environment->values[n].name, name) == 0) {
            return &environment->values[n];
        }
    }
    return NULL;
}

// The number of spans in a transfer of any shape.
static inline size_t flp_span_count(const flp_transfer *transfer) {
    switch (transfer->shape) {
    case FLP_RANGE:
        return 1;
    case FLP_PIECES:
        return transfer->layout.pieces.count;
    default:
        return transfer->layout.blocks.local.count;
    }
}

// Its `n`th span, which may be empty.
static inline flp_span flp_span_at(const flp_transfer *transfer, size_t n) {
    if (transfer->shape == FLP_PIECES) {
        const flp_pieces *it = &transfer->layout.pieces;
        flp_span span = {it->local[n].offset, it->remote[n].offset, it->local[n].len};
        return span;
    }
    if (transfer->shape == FLP_BLOCKS) {
        const flp_blocks *it = &transfer->layout.blocks;
        flp_span span = {it->local.base + it->local.indices[n] * it->local.stride,
                         it->remote.base + it->remote.indices[n] * it->remote.stride, it->size};
        return span;
    }
    return transfer->layout.range;
}
