// The constants and function types of the first revision, on which built plugins rely. It is only
// compiled. Add to it, and never change a line.

#include <ferrolane_plugin.h>

#define KEEP(claim) _Static_assert(claim, #claim)
#define IS(value, type) KEEP(__builtin_types_compatible_p(__typeof__(value), type))
#define HOST(name, result, ...) IS(((flp_host *)0)->name, result (*)(__VA_ARGS__))
#define PLUGIN(name, result, ...) IS(((flp_plugin *)0)->name, result (*)(__VA_ARGS__))

KEEP(FLP_VERSION == 1 && FLP_MAX_HEADER == 16384 && FLP_SHARED_WORDS == 64);
KEEP(FLP_DONE == 0 && FLP_PENDING == 1 && FLP_AGAIN == 2 && FLP_FAILED == -1 && FLP_BROKEN == -2);
KEEP(FLP_ERROR_IO == 0 && FLP_ERROR_CONFIG == 1 && FLP_ERROR_INVALID_ARGUMENT == 2);
KEEP(FLP_ERROR_OUT_OF_RANGE == 3 && FLP_ERROR_PERMISSION_DENIED == 4 && FLP_ERROR_STALE_KEY == 5);
KEEP(FLP_ERROR_OUT_OF_RESOURCES == 6 && FLP_ERROR_NO_PATH == 7 && FLP_ERROR_UNREACHABLE == 8);
KEEP(FLP_ERROR_PEER_FAILED == 9 && FLP_ERROR_CLOSED == 10 && FLP_ERROR_TIMEOUT == 11);
KEEP(FLP_ERROR_CANCELLED == 12 && FLP_ERROR_TRUNCATED == 13 && FLP_ERROR_REJECTED == 14);
KEEP(FLP_ERROR_PROTOCOL == 15 && FLP_ERROR_DEVICE == 16);
KEEP(FLP_HOST == 0 && FLP_CUDA == 1 && FLP_CUDA_MANAGED == 2);
KEEP(FLP_OWNED == 0 && FLP_PINNED == 1 && FLP_FOREIGN == 2);
KEEP(FLP_READ_ONLY == 0 && FLP_READ_WRITE == 1);
KEEP(FLP_PUT == 0 && FLP_GET == 1 && FLP_ATOMIC == 2);
KEEP(FLP_RANGE == 0 && FLP_PIECES == 1 && FLP_BLOCKS == 2);
KEEP(FLP_ADD == 0 && FLP_AND == 1 && FLP_OR == 2 && FLP_XOR == 3);
KEEP(FLP_SWAP == 4 && FLP_COMPARE_SWAP == 5);
KEEP(FLP_SCOPE_NETWORK == 0 && FLP_SCOPE_DEVICE == 1);
KEEP(FLP_SETTING_TEXT == 0 && FLP_SETTING_FLAG == 1 && FLP_SETTING_SIZE == 2);
KEEP(FLP_SETTING_DURATION == 3 && FLP_SETTING_CHOICE == 4 && FLP_SETTING_SECRET == 5);
KEEP(FLP_LOG_ERROR == 0 && FLP_LOG_WARN == 1 && FLP_LOG_INFO == 2);
KEEP(FLP_LOG_DEBUG == 3 && FLP_LOG_TRACE == 4);
KEEP(FLP_EXPORTS == 1 && FLP_BUSY == 0 && FLP_IDLE == -1);

// The types below are spelled by their widths, so that no typedef can change unseen.
typedef int32_t status;
typedef const char *text;
KEEP(sizeof(flp_backing) == 1 && sizeof(flp_operation) == 1 && sizeof(flp_shape) == 1);
KEEP(sizeof(flp_atomic_op) == 1 && sizeof(flp_setting_kind) == 4);

IS(&ferrolane_plugin, const flp_plugin *(*)(flp_reply));

HOST(fail, status, flp_reply, uint32_t, text);
HOST(refuse, status, flp_reply, text, text, text);
HOST(add_alias, void, flp_reply, text);
HOST(add_setting, void, flp_reply, const flp_setting *, size_t);
HOST(set_caps, void, flp_reply, const flp_caps *, size_t);
HOST(add_link, void, flp_reply, const flp_link *, size_t);
HOST(add_nic, void, flp_reply, const flp_nic *, size_t);
HOST(add_device, void, flp_reply, const flp_device_info *, size_t);
HOST(set_memory, void, flp_reply, const flp_memory *, size_t);
HOST(add_bytes, void, flp_reply, const void *, size_t);
HOST(add_fd, void, flp_reply, int);
HOST(completed, void, flp_reply, uint64_t, status, uint64_t);
HOST(readable, void, flp_reply, uint32_t);
HOST(log_enabled, bool, uint32_t);
HOST(log, void, uint32_t, text, text);

PLUGIN(open, status, const flp_plugin *, const flp_environment *, void **, flp_reply);
PLUGIN(close, void, void *);
PLUGIN(probe, status, void *, flp_reply);
PLUGIN(allocate, status, void *, uint8_t, size_t, int64_t, void **, flp_reply);
PLUGIN(register_memory, status, void *, const flp_memory *, const flp_device *, void **, flp_reply);
PLUGIN(export_key, status, void *, const flp_memory *, uint8_t, flp_reply);
PLUGIN(import_key, status, void *, const flp_peer *, const flp_ticket *, const flp_device *,
       void **, flp_reply);
PLUGIN(release, void, void *, void *);
PLUGIN(detect, status, void *, size_t, size_t, flp_reply);
PLUGIN(find_allocation, bool, void *, size_t, flp_allocation *);
PLUGIN(read_device, status, void *, const flp_memory *, uint8_t *, flp_reply);
PLUGIN(write_device, status, void *, const uint8_t *, const flp_memory *, flp_reply);
PLUGIN(open_iface, status, void *, void **, uint32_t *, flp_reply);
PLUGIN(close_iface, void, void *);
PLUGIN(address, void, void *, flp_reply);
PLUGIN(reach, status, void *, const flp_peer *, uint8_t, uint32_t, flp_reply);
PLUGIN(export_through, status, void *, const flp_memory *, uint8_t, void **, flp_reply);
PLUGIN(prepare, void *, void *, const flp_device *);
PLUGIN(finish_setup, status, void *, bool, flp_reply);
PLUGIN(progress, status, void *, flp_reply);
PLUGIN(wake_fd, int, void *);
PLUGIN(arm, int64_t, void *);
PLUGIN(disarm, void, void *);
PLUGIN(connect, status, void *, const flp_peer *, void **, flp_reply);
PLUGIN(close_endpoint, void, void *);
PLUGIN(transfer, status, void *, const flp_transfer *, flp_reply);
PLUGIN(atomic, status, void *, const flp_atomic *, const flp_memory *, uint64_t, uint64_t *,
       flp_reply);
PLUGIN(open_channel, status, void *, const flp_peer *, uint32_t, int, const flp_ticket *, void **,
       flp_reply);
PLUGIN(close_channel, void, void *);
PLUGIN(send, status, void *, const uint8_t *, size_t, const flp_host_span *, size_t, uint64_t,
       flp_reply);
PLUGIN(receive, status, void *, uint8_t *, flp_envelope *, flp_reply);
PLUGIN(read_payload, status, void *, const flp_host_span *, size_t, size_t *, flp_reply);
PLUGIN(shared_words, bool, void *, uint64_t **, uint64_t **);
