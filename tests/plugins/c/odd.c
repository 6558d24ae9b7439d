// The example in C, made odd in the way that the name of its file says. That is its name too.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <ferrolane_plugin.h>

#define ferrolane_plugin example_entry
#include "../../../examples/plugin-c/memcopy.c"
#undef ferrolane_plugin

static char own_name[64];
static const flp_host *kept_host;

static bool is(const char *oddity) {
    return strcmp(own_name, oddity) == 0;
}

static flp_status open_oddly(const flp_plugin *plugin, const flp_environment *environment,
                             void **md, flp_reply reply) {
    if (is("no_adapter")) {
        reply->host->log(FLP_LOG_WARN, own_name, "the cable is loose");
        return flp_refuse(reply, "no_device", "there is no adapter", "plug one in");
    }
    if (is("new_reason")) {
        return flp_refuse(reply, "moon_phase", "it is not the time", NULL);
    }
    if (is("speechless")) {
        return FLP_FAILED;
    }
    flp_status status = open_domain(plugin, environment, md, reply);
    flp_link link = {.operation = FLP_ATOMIC, .cost = {1, 0, is("no_bandwidth") ? 0 : 1}};
    if (is("no_bandwidth") || is("empty_claim")) {
        flp_add_link(reply, &link);
    }
    if (is("newer")) {
        // As a later revision would: an unknown type, in a longer struct.
        struct {
            flp_link known;
            uint64_t unknown;
        } longer = {{.remote = 9, .cost = {1, 0, 1}}, 7};
        reply->host->add_link(reply, &longer.known, sizeof longer);
        flp_set_caps(reply, &(flp_caps){.access = HOST_MEMORY | 1u << 9, .exports = HOST_MEMORY});
    }
    if (is("careless")) {
        flp_set_caps(reply, &(flp_caps){.access = HOST_MEMORY, .allocate = HOST_MEMORY,
                                        .registers = HOST_MEMORY, .device_access = true,
                                        .max_payload = 8192, .message_cost = {1, 0, 1}});
    }
    if (is("older")) {
        // As an earlier revision would: what lies beyond the size must not be read.
        flp_caps caps = {.access = HOST_MEMORY, .exports = HOST_MEMORY, .max_payload = 1};
        reply->host->set_caps(reply, &caps, offsetof(flp_caps, max_payload));
    }
    return status;
}

// It claims copies between the host and the GPU that cost nothing, and says yes to every query.
static flp_status open_boasting(const flp_plugin *plugin, const flp_environment *environment,
                                void **md, flp_reply reply) {
    (void)plugin, (void)md;
    bool has_host = flp_find_value(environment, "boaster_has_host")->number;
    flp_set_caps(reply, &(flp_caps){.access = 1u << FLP_CUDA | (has_host ? HOST_MEMORY : 0)});
    flp_link link = {.local = FLP_HOST, .remote = FLP_CUDA, .cost = {1, 0, 1e6}};
    for (link.operation = FLP_PUT; link.operation <= FLP_GET; link.operation++) {
        flp_add_link(reply, &link);
    }
    return FLP_DONE;
}

static flp_status reach_all(void *iface, const flp_peer *peer, flp_scope scope,
                            flp_memory_types needs, flp_reply reply) {
    (void)iface, (void)peer, (void)scope, (void)needs, (void)reply;
    return FLP_DONE;
}

static flp_status complete_a_stranger(void *iface, flp_reply reply) {
    static bool done;
    (void)iface;
    if (reply->host != kept_host) {
        return FLP_BROKEN;
    }
    if (!done) {
        flp_completed(reply, 12345, FLP_DONE, 0);
    }
    done = true;
    return FLP_DONE;
}

static int64_t poll_soon(void *iface) {
    (void)iface;
    return 1000000;
}

static int64_t arm_in_a_new_way(void *iface) {
    (void)iface;
    return -7;
}

static flp_status progress_in_a_new_way(void *iface, flp_reply reply) {
    (void)iface, (void)reply;
    return 7;
}

// The rest are the careless plugin's. Each makes a mistake that is easy to make.
#pragma GCC diagnostic ignored "-Wunused-parameter"

static flp_status describe_a_page(flp_memory_type type, flp_access access, flp_reply reply) {
    flp_set_memory(reply, &(flp_memory){.address = 4096, .len = 4096, .memory_type = type,
                                        .access = access});
    return FLP_DONE;
}

// It forgets the access of a whole page.
static flp_status allocate_a_page(void *md, flp_memory_type type, size_t len, int64_t ordinal,
                                  void **attachment, flp_reply reply) {
    return describe_a_page(type, len == 4096 ? 0 : FLP_READ_WRITE, reply);
}

static flp_status register_a_page(void *md, const flp_memory *memory, const flp_device *device,
                                  void **attachment, flp_reply reply) {
    return describe_a_page(FLP_HOST, FLP_READ_WRITE, reply);
}

// The type is the offset in the page.
static flp_status detect_a_page(void *md, size_t address, size_t len, flp_reply reply) {
    return describe_a_page(address % 4096, FLP_READ_WRITE, reply);
}

static flp_status read_nothing(void *md, const flp_memory *from, uint8_t *into, flp_reply reply) {
    return FLP_FAILED;
}

static flp_status write_nothing(void *md, const uint8_t *from, const flp_memory *into,
                                flp_reply reply) {
    return FLP_FAILED;
}

static flp_status open_nowhere(void *iface, const flp_peer *peer, uint32_t id, int socket,
                               const flp_ticket *offer, void **channel, flp_reply reply) {
    return FLP_DONE;
}

static flp_status send_later(void *channel, const uint8_t *header, size_t header_len,
                             const flp_host_span *payload, size_t span_count, uint64_t token,
                             flp_reply reply) {
    return FLP_PENDING;
}

static flp_status receive_nothing(void *channel, uint8_t *header, flp_envelope *envelope,
                                  flp_reply reply) {
    return FLP_AGAIN;
}

static flp_status read_no_payload(void *channel, const flp_host_span *into, size_t span_count,
                                  size_t *moved, flp_reply reply) {
    return FLP_AGAIN;
}

const flp_plugin *ferrolane_plugin(flp_reply reply) {
    static struct {
        flp_plugin known;
        void *unknown[4];
    } longer;
    kept_host = reply->host;
    Dl_info self;
    dladdr(own_name, &self);
    const char *file = strrchr(self.dli_fname, '/') + 1;
    memcpy(own_name, file, strcspn(file, "."));

    flp_plugin *table = &longer.known;
    *table = *example_entry(reply);
    table->name = own_name;
    table->open = open_oddly;
    if (is("failed_start")) {
        flp_fail(reply, FLP_ERROR_DEVICE, "the firmware is too old");
        return NULL;
    } else if (is("wrong_version")) {
        table->version = FLP_VERSION + 1;
    } else if (is("short_table")) {
        table->size = offsetof(flp_plugin, connect);
    } else if (is("newer")) {
        table->size = sizeof longer;
    } else if (is("new_answers")) {
        table->progress = progress_in_a_new_way;
        table->arm = arm_in_a_new_way;
    } else if (is("no_reach")) {
        table->reach = NULL;
    } else if (is("stray")) {
        table->progress = complete_a_stranger;
        table->arm = poll_soon;
    } else if (is("no_arm")) {
        table->progress = complete_a_stranger;
    } else if (is("careless")) {
        table->allocate = allocate_a_page;
        table->register_memory = register_a_page;
        table->detect = detect_a_page;
        table->read_device = read_nothing;
        table->write_device = write_nothing;
        table->progress = complete_a_stranger;
        table->arm = poll_soon;
        table->open_channel = open_nowhere;
        table->send = send_later;
        table->receive = receive_nothing;
        table->read_payload = read_no_payload;
    } else if (is("bad_default")) {
        flp_add_setting(reply, &(flp_setting){"depth", FLP_SETTING_SIZE, "deep", "Depth.", NULL});
    } else if (is("taken_setting")) {
        flp_add_setting(reply, &(flp_setting){"timeout", FLP_SETTING_FLAG, "n", "Waits.", NULL});
    } else if (is("boaster")) {
        flp_setting has_host = {"boaster_has_host", FLP_SETTING_FLAG, "n", "Owns up to it.", NULL};
        flp_add_setting(reply, &has_host);
        table->open = open_boasting;
        table->reach = reach_all;
    }
    return table;
}
