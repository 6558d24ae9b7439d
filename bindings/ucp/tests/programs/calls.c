// Cases on UCP's calls. Usage: calls [CASE host|cuda]. With no arguments it lists them.

#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include "rig.h"

static const size_t SIZES[] = {0, 6, 3000, 40000, 3 << 20};
static const size_t NEVER_EAGER = 3 << 20;
static const ucp_tag_t EXACT = ~(ucp_tag_t)0;

// What a callback was told.
struct end {
    int calls;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
};

static void on_receive(void *, ucs_status_t status, const ucp_tag_recv_info_t *info, void *arg) {
    struct end *end = arg;
    *end = (struct end){end->calls + 1, status, *info};
}

static ucp_request_param_t reporting_to(struct end *end) {
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                 UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                 .cb.recv = on_receive,
                                 .user_data = end};
}

static ucp_request_param_t with_flags(uint32_t flags) {
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
}

// A generic datatype of bytes.
struct packing {
    char *buffer;
    size_t len;
};
static int packings;

static void *start_unpack(void *, void *buffer, size_t count) {
    struct packing *state = malloc(sizeof *state);
    *state = (struct packing){buffer, count};
    packings++;
    return state;
}

static void *start_pack(void *, const void *buffer, size_t count) {
    return start_unpack(NULL, (void *)buffer, count);
}

static size_t packed_size(void *state) { return ((struct packing *)state)->len; }

static size_t pack(void *state, size_t offset, void *to, size_t room) {
    size_t len = packed_size(state) - offset;
    len = len < room ? len : room;
    load(to, ((struct packing *)state)->buffer + offset, len);
    return len;
}

static ucs_status_t unpack(void *state, size_t offset, const void *from, size_t len) {
    store(((struct packing *)state)->buffer + offset, from, len);
    return UCS_OK;
}

static void end_packing(void *state) {
    packings--;
    free(state);
}

enum shape { CONTIGUOUS, IOV, GENERIC, SHAPES };

// A buffer of `len` bytes as the arguments of a call. An iov has its two halves in swapped places.
struct typed {
    char *bytes;
    size_t len, count;
    ucp_dt_iov_t iov[3];
    void *buffer;
    ucp_request_param_t param;
};

static struct typed *make_typed(enum shape shape, size_t len, int seed) {
    static const ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size,
                                             pack,       unpack,       end_packing};
    struct typed *it = calloc(1, sizeof *it);
    it->buffer = it->bytes = allocate(len, seed);
    it->count = it->len = len;
    it->param.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE;
    if (shape == CONTIGUOUS) {
        it->param.datatype = ucp_dt_make_contig(2);
        it->count = len / 2;
    } else if (shape == GENERIC) {
        OK(ucp_dt_create_generic(&ops, NULL, &it->param.datatype));
    } else {
        char *halves = malloc(len + 1);
        for (size_t i = 0; i < len; i++) halves[i] = pattern((i + len / 2) % len, seed);
        store(it->bytes, halves, len);
        free(halves);
        it->iov[0] = (ucp_dt_iov_t){it->bytes + len / 2, len / 2};
        it->iov[1] = (ucp_dt_iov_t){it->bytes, 0};
        it->iov[2] = (ucp_dt_iov_t){it->bytes, len / 2};
        it->param.datatype = ucp_dt_make_iov();
        it->buffer = it->iov;
        it->count = 3;
    }
    return it;
}

static int typed_holds(struct typed *it, int seed) {
    size_t half = it->len / 2;
    if (it->buffer == it->bytes) return holds(it->bytes, it->len, seed, 0);
    return holds(it->bytes + half, half, seed, 0) && holds(it->bytes, half, seed, half);
}

static void tags_of_every_size_and_datatype(void) {
    for (size_t size = 0; size < COUNT(SIZES); size++) {
        for (int shape = 0; shape < SHAPES; shape++) {
            struct typed *out = make_typed(shape, SIZES[size], 1 + rank);
            struct typed *in = make_typed((shape + rank) % SHAPES, SIZES[size], 0);
            ucp_tag_recv_info_t info;
            void *send = ucp_tag_send_nbx(ep, out->buffer, out->count, 0x500 + size, &out->param);
            // Rank 1 finds its message waiting.
            if (rank) UNTIL(ucp_tag_probe_nb(worker, 0x500, 0xf00, 0, &info));
            in->param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
            void *receive = ucp_tag_recv_nbx(worker, in->buffer, in->count, 0x500, 0xf00, &in->param);
            UNTIL(ucp_tag_recv_request_test(receive, &info) != UCS_INPROGRESS);
            OK(finish(receive));
            OK(finish(send));
            CHECK(info.sender_tag == 0x500 + size && info.length == SIZES[size]);
            CHECK(typed_holds(in, 2 - rank) && packings == 0);
        }
    }
}

static void a_truncated_message_tells_its_tag_and_length(void) {
    for (size_t size = 1; size < COUNT(SIZES); size++) {
        struct end end = {0};
        ucp_request_param_t param = reporting_to(&end);
        void *receive = ucp_tag_recv_nbx(worker, allocate(2, 0), 2, 0, 0, &param);
        OK(finish(ucp_tag_send_nbx(ep, allocate(SIZES[size], 1), SIZES[size], 77, &PLAIN)));
        CHECK(finish(receive) == UCS_ERR_MESSAGE_TRUNCATED && end.calls == 1);
        CHECK(end.info.sender_tag == 77 && end.info.length == SIZES[size]);
    }
}

static void free_silences_a_callback_and_release_does_not(void) {
    struct end ends[4] = {0};
    struct slot *requests[4];
    char *buffer = allocate(32, 0), *message = allocate(8, 3);
    for (int tag = 0; tag < 4; tag++) {
        ucp_request_param_t param = reporting_to(&ends[tag]);
        requests[tag] = ucp_tag_recv_nbx(worker, buffer + 8 * tag, 8, tag, EXACT, &param);
        CHECK(requests[tag]->is_initialised);
    }
    ucp_request_free(requests[0]);
    ucp_request_release(requests[1]);
    ucp_request_cancel(worker, requests[3]);
    CHECK(ends[3].calls == 1 && ends[3].status == UCS_ERR_CANCELED);
    ucp_request_cancel(worker, requests[3]);
    requests[3]->uses = 5;
    ucp_request_free(requests[3]);
    struct slot *reused = ucp_tag_recv_nbx(worker, NULL, 0, 9, EXACT, &PLAIN);
    CHECK(reused == requests[3] && reused->uses == 5);
    ucp_request_cancel(worker, reused);
    CHECK(finish(reused) == UCS_ERR_CANCELED);
    barrier();
    for (int tag = 0; tag < 3; tag++) OK(finish(ucp_tag_send_nbx(ep, message, 8, tag, &PLAIN)));
    OK(finish(requests[2]));
    UNTIL(ends[1].calls && holds(buffer, 8, 3, 0));
    CHECK(!ends[0].calls && ends[1].calls == 1 && ends[3].calls == 1 && holds(buffer + 24, 8, 0, 0));
}

static void a_request_may_be_on_the_stack(void) {
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    _Alignas(16) char room[1024];
    memset(room, 0xa5, sizeof room);
    char *request = room + attr.request_size, *buffer = allocate(8, 0);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST, .request = request};
    ucp_tag_recv_info_t info;
    OK(finish(ucp_tag_send_nbx(ep, allocate(8, 1), 8, 4, &PLAIN)));
    if (rank) UNTIL(ucp_tag_probe_nb(worker, 4, EXACT, 0, &info));
    ucp_tag_recv_nbx(worker, buffer, 8, 4, EXACT, &param);
    UNTIL(ucp_request_test(request, &info) != UCS_INPROGRESS);
    CHECK(ucp_request_test(request, &info) == UCS_OK && info.length == 8);
    CHECK(holds(buffer, 8, 1, 0) && *request == (char)0xa5);
}

static void ours_both_sides_may_send_before_they_receive(void) {
    for (size_t len = 8; len <= 256 << 10; len *= 8) {
        char *out = allocate(len, 1 + rank), *in = allocate(len, 0);
        OK(finish(ucp_tag_send_nbx(ep, out, len, 0, &PLAIN)));
        fill(out, len, 0);
        barrier();
        OK(finish(ucp_tag_recv_nbx(worker, in, len, 0, EXACT, &PLAIN)));
        CHECK(holds(in, len, 2 - rank, 0));
    }
}

static void a_claimed_message_ends_its_synchronous_send(void) {
    char *buffer = allocate(8, 0);
    ucp_tag_recv_info_t info;
    void *send = ucp_tag_send_sync_nbx(ep, allocate(8, 1), 8, 4, &PLAIN);
    UNTIL(ucp_tag_probe_nb(worker, 4, EXACT, 0, &info));
    barrier();
    CHECK(ucp_request_check_status(send) == UCS_INPROGRESS);
    barrier();
    ucp_tag_message_h message = ucp_tag_probe_nb(worker, 4, EXACT, 1, &info);
    CHECK(message && info.length == 8 && !ucp_tag_probe_nb(worker, 0, 0, 0, &info));
    OK(finish(ucp_tag_msg_recv_nbx(worker, buffer, 8, message, &PLAIN)));
    OK(finish(send));
    CHECK(holds(buffer, 8, 1, 0));
}

static void ours_closing_one_way_delivers_and_leaves_the_other(void) {
    size_t len = 1 << 20;
    char *buffer = allocate(len, 1 - rank);
    if (rank == 0) {
        void *send = ucp_tag_send_nbx(ep, buffer, len, 1, &PLAIN);
        OK(finish(ucp_ep_close_nbx(ep, &PLAIN)));
        OK(finish(send));
        ep = NULL;
        fill(buffer, len, 0);
        barrier();
        OK(finish(ucp_tag_recv_nbx(worker, buffer, len, 2, EXACT, &PLAIN)));
    } else {
        OK(finish(ucp_tag_recv_nbx(worker, buffer, len, 1, EXACT, &PLAIN)));
        barrier();
        OK(finish(ucp_tag_send_nbx(ep, buffer, len, 2, &PLAIN)));
    }
    CHECK(holds(buffer, len, 1, 0));
}

// The active messages that have come, whose data is still held.
static struct {
    void *data;
    size_t len;
    uint64_t attributes;
} held[64];
static int held_count;

static ucs_status_t hold(void *expected_ep, const void *header, size_t header_len, void *data,
                         size_t len, const ucp_am_recv_param_t *param) {
    CHECK(header_len == sizeof held_count && !memcmp(header, &held_count, header_len));
    CHECK(param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP && param->reply_ep == expected_ep);
    held[held_count].data = data;
    held[held_count].len = len;
    held[held_count++].attributes = param->recv_attr;
    return UCS_INPROGRESS;
}

static void set_handler(unsigned id, ucp_am_recv_callback_t handler, void *arg) {
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        id, UCP_AM_FLAG_WHOLE_MSG | UCP_AM_FLAG_PERSISTENT_DATA, handler, arg};
    OK(ucp_worker_set_am_recv_handler(worker, &param));
}

static void active_messages_are_held_and_received(void) {
    const uint32_t protocols[] = {0, UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV};
    set_handler(700, hold, ep);
    barrier();
    int sent = 0;
    for (size_t size = 1; size < COUNT(SIZES); size++) {
        for (int shape = 0; shape < SHAPES; shape++, sent++) {
            uint32_t protocol = protocols[(size + shape) % COUNT(protocols)];
            struct typed *out = make_typed(shape, SIZES[size], 1 + rank);
            struct typed *in = make_typed((shape + rank) % SHAPES, SIZES[size], 0);
            out->param.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
            out->param.flags = UCP_AM_SEND_FLAG_REPLY | protocol;
            void *send = ucp_am_send_nbx(ep, 700, &sent, sizeof sent, out->buffer, out->count, &out->param);
            UNTIL(held_count > sent);
            int is_descriptor = !!(held[sent].attributes & UCP_AM_RECV_ATTR_FLAG_RNDV);
            CHECK(held[sent].len == SIZES[size]);
            CHECK(!protocol || is_descriptor == (protocol == UCP_AM_SEND_FLAG_RNDV));
            CHECK(is_descriptor || ((char *)held[sent].data)[5] == pattern(5, 2 - rank));
            OK(finish(ucp_am_recv_data_nbx(worker, held[sent].data, in->buffer, in->count, &in->param)));
            OK(finish(send));
            CHECK(typed_holds(in, 2 - rank));
        }
    }
}

static ucs_status_t answer(void *count, const void *, size_t, void *, size_t,
                           const ucp_am_recv_param_t *param) {
    ++*(int *)count;
    if (param->recv_attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP) {
        void *reply = ucp_am_send_nbx(param->reply_ep, 1, NULL, 0, NULL, 0, &PLAIN);
        CHECK(!UCS_PTR_IS_ERR(reply));
        if (reply) ucp_request_free(reply);
    }
    return UCS_OK;
}

static void a_handler_replies_with_no_endpoint_of_its_own(void) {
    int count = 0;
    set_handler(1, answer, &count);
    ucp_ep_h second = meet(worker, NULL), third = NULL;
    ucp_address_t *address;
    size_t len;
    OK(ucp_worker_get_address(worker, &address, &len));
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = exchange(address, len)};
    if (rank == 0) third = make_ep(params, NULL);
    ucp_request_param_t param = with_flags(UCP_AM_SEND_FLAG_REPLY);
    for (int i = 0; i < 200 && third; i++) OK(finish(ucp_am_send_nbx(third, 1, NULL, 0, NULL, 0, &param)));
    UNTIL(count == 200);
    barrier();
    OK(finish(ucp_ep_close_nbx(second, &PLAIN)));
    if (third) OK(finish(ucp_ep_close_nbx(third, &PLAIN)));
}

static size_t receive_stream(ucp_ep_h from, char *buffer, size_t room, uint32_t flags) {
    ucp_request_param_t param = with_flags(flags);
    size_t len;
    void *receive = ucp_stream_recv_nbx(from, buffer, room, &len, &param);
    if (UCS_PTR_IS_PTR(receive)) UNTIL(ucp_stream_recv_request_test(receive, &len) != UCS_INPROGRESS);
    OK(finish(receive));
    return len;
}

static void a_stream_keeps_no_boundaries(void) {
    const size_t sends[] = {1, 5000, 1 << 20, 7, 2 << 20, 100}, receives[] = {3, 1 << 19, 2 << 20};
    size_t total = 0, got = 0, len;
    char *out = allocate(4 << 20, 1), *in = allocate(4 << 20, 0);
    // These end before any receive is posted, but for the last two.
    for (size_t i = 0; i < COUNT(sends); total += sends[i++]) {
        if (i == 4) barrier();
        void *send = ucp_stream_send_nbx(ep, out + total, sends[i], &PLAIN);
        for (size_t j = 0; i == 4 && j < COUNT(receives); got += receives[j++]) {
            CHECK(receive_stream(ep, in + got, receives[j], UCP_STREAM_RECV_FLAG_WAITALL) == receives[j]);
        }
        OK(finish(send));
    }
    while (got < total - 50) got += receive_stream(ep, in + got, total - 50 - got, 0);
    ucp_stream_poll_ep_t ready;
    UNTIL(ucp_stream_worker_poll(worker, &ready, 1, 0) == 1);
    char *rest = ucp_stream_recv_data_nb(ready.ep, &len);
    CHECK(ready.ep == ep && len == 50 && rest[0] == pattern(got, 1) && holds(in, got, 1, 0));
    ucp_stream_data_release(ep, rest);
    CHECK(!ucp_stream_recv_data_nb(ep, &len));
}

// Memory of ours, and the peer's of the same kind.
struct window {
    ucp_mem_h memh;
    char *ours;
    uint64_t theirs;
    ucp_rkey_h rkey;
    char key[1024];
};

static struct window open_window(void *address, size_t len, unsigned flags) {
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                      UCP_MEM_MAP_PARAM_FIELD_FLAGS | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
        address, len, flags, .memory_type = on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_MEM_TYPE};
    struct window it;
    void *key;
    size_t key_len;
    OK(ucp_mem_map(context, &params, &it.memh));
    OK(ucp_mem_query(it.memh, &attr));
    CHECK(!len || attr.mem_type == params.memory_type);
    fill(it.ours = attr.address, len, 0);
    it.theirs = *(uint64_t *)exchange(&it.ours, sizeof it.ours);
    OK(ucp_rkey_pack(context, it.memh, &key, &key_len));
    memcpy(it.key, exchange(key, key_len), sizeof it.key);
    ucp_rkey_buffer_release(key);
    OK(ucp_ep_rkey_unpack(ep, it.key, &it.rkey));
    return it;
}

static void close_window(struct window *it) {
    ucp_rkey_destroy(it->rkey);
    barrier();
    OK(ucp_mem_unmap(context, it->memh));
}

static void check_copies(struct window window, size_t len, int shapes) {
    for (int shape = 0; shape < shapes; shape++) {
        struct typed *out = make_typed(shape, len, 1 + shape + rank), *in = make_typed(shape, len, 0);
        if (shape == CONTIGUOUS) {
            CHECK(ucp_put_nbi(ep, out->bytes, len, window.theirs + 8, window.rkey) >= UCS_OK);
            OK(ucp_worker_fence(worker));
            OK(ucp_get(ep, in->bytes, len, window.theirs + 8, window.rkey));
        } else {
            void *put = ucp_put_nbx(ep, out->buffer, out->count, window.theirs + 8, window.rkey, &out->param);
            OK(ucp_worker_fence(worker));
            OK(finish(ucp_get_nbx(ep, in->buffer, in->count, window.theirs + 8, window.rkey, &in->param)));
            OK(finish(put));
        }
        OK(ucp_worker_flush(worker));
        barrier();
        CHECK(typed_holds(in, 1 + shape + rank) && holds(window.ours + 8, len, 2 + shape - rank, 0));
        barrier();
    }
    close_window(&window);
}

static void copies_reach(int shapes) {
    for (size_t size = 1; size < COUNT(SIZES); size++) {
        size_t len = SIZES[size];
        check_copies(open_window(allocate(len + 8, 0), len + 8, 0), len, shapes);
        check_copies(open_window(NULL, len + 8, UCP_MEM_MAP_ALLOCATE), len, shapes);
    }
    struct window empty = open_window(NULL, 0, 0);
    OK(ucp_put(ep, NULL, 0, empty.theirs, empty.rkey));
    close_window(&empty);
}

static void puts_and_gets_reach_mapped_and_allocated_memory(void) { copies_reach(1); }

static void ours_puts_and_gets_take_every_datatype(void) { copies_reach(SHAPES); }

static void ours_a_fixed_allocation_is_shared(void) {
    on_gpu = 0;
    size_t len = 1 << 20;
    char *place = mmap(NULL, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *mapped;
    struct window window = open_window(place, len, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED);
    CHECK(window.ours == place);
    const char *tls = getenv("UCX_TLS");
    if (tls && strstr(tls, "tcp")) {
        CHECK(ucp_rkey_ptr(window.rkey, window.theirs, (void **)&mapped) == UCS_ERR_UNREACHABLE);
    } else {
        OK(ucp_rkey_ptr(window.rkey, window.theirs + 5, (void **)&mapped));
        *mapped = 42;
        barrier();
        CHECK(place[5] == 42);
    }
    check_copies(window, len - 8, 1);
    CHECK(msync(place, len, MS_ASYNC) == -1);
}

static uint64_t atomic(struct window *window, ucp_atomic_op_t op, size_t size, uint64_t operand, uint64_t swap) {
    static char *words;
    if (!words) words = allocate(16, 0);
    store(words, (uint64_t[]){operand, swap}, 16);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
                                 .datatype = ucp_dt_make_contig(size),
                                 .reply_buffer = words + 8};
    OK(finish(ucp_atomic_op_nbx(ep, op, words, 1, window->theirs, window->rkey, &param)));
    uint64_t old = 0;
    load(&old, words + 8, size);
    return old;
}

static void atomics_return_the_old_word(void) {
    for (size_t size = 4; size <= 8; size += 4) {
        struct window it = size == 4 ? open_window(allocate(8, 0), 8, 0) : open_window(NULL, 8, UCP_MEM_MAP_ALLOCATE);
        uint64_t high = (uint64_t)1 << (8 * size - 1);
        CHECK(atomic(&it, UCP_ATOMIC_OP_ADD, size, high + 6, 9) == 0);
        CHECK(atomic(&it, UCP_ATOMIC_OP_AND, size, 3, 9) == high + 6);
        CHECK(atomic(&it, UCP_ATOMIC_OP_OR, size, 10, 9) == 2);
        CHECK(atomic(&it, UCP_ATOMIC_OP_XOR, size, 3, 9) == 10);
        CHECK(atomic(&it, UCP_ATOMIC_OP_CSWAP, size, 8, 100) == 9);
        CHECK(atomic(&it, UCP_ATOMIC_OP_CSWAP, size, 9, 20) == 9);
        CHECK(atomic(&it, UCP_ATOMIC_OP_SWAP, size, 1, 9) == 20);
        for (int i = 0; i < 100; i++) OK(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 2, size, it.theirs, it.rkey));
        OK(ucp_ep_flush(ep));
        CHECK(atomic(&it, UCP_ATOMIC_OP_ADD, size, 0, 9) == 201);
        close_window(&it);
    }
}

// This is how `ucx_perftest` reads and writes a word of its own GPU memory.
static void an_endpoint_to_oneself_reaches_a_mapping(void) {
    struct window window = open_window(NULL, 4096, UCP_MEM_MAP_ALLOCATE);
    ucp_address_t *address;
    void *key;
    size_t len;
    ucp_rkey_h rkey;
    OK(ucp_worker_get_address(worker, &address, &len));
    ucp_ep_h self = make_ep((ucp_ep_params_t){UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address}, NULL);
    OK(ucp_rkey_pack(context, window.memh, &key, &len));
    OK(ucp_ep_rkey_unpack(self, key, &rkey));
    char word = pattern(0, 7), back = 0;
    OK(ucp_put(self, &word, 1, (uint64_t)window.ours + 9, rkey));
    OK(ucp_ep_flush(self));
    OK(ucp_put(ep, window.ours + 9, 1, window.theirs + 10, window.rkey));
    OK(ucp_ep_flush(ep));
    barrier();
    OK(ucp_get(self, &back, 1, (uint64_t)window.ours + 10, rkey));
    CHECK(back == word && holds(window.ours + 9, 1, 7, 0));
    ucp_rkey_destroy(rkey);
    ucp_ep_destroy(self);
    close_window(&window);
}

static void ours_a_key_serves_a_later_worker(void) {
    struct window window = open_window(allocate(8, 0), 8, 0);
    ucp_worker_h later = make_worker();
    ucp_ep_h to_later = meet(later, NULL);
    ucp_rkey_h rkey;
    OK(ucp_ep_rkey_unpack(to_later, window.key, &rkey));
    OK(ucp_put(to_later, allocate(8, 4), 8, window.theirs, rkey));
    ucp_rkey_destroy(rkey);
    ucp_ep_destroy(to_later);
    barrier();
    CHECK(holds(window.ours, 8, 4, 0));
    ucp_worker_destroy(later);
    close_window(&window);
}

static void note_request(ucp_conn_request_h request, void *latest) { *(ucp_conn_request_h *)latest = request; }

static ucp_ep_h dial(struct sockaddr_in *address, ucs_status_t *failure) {
    return make_ep((ucp_ep_params_t){UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS,
                                     .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                                     .sockaddr = {(struct sockaddr *)address, sizeof *address}},
                   failure);
}

static void force_close(ucp_ep_h it) {
    ucp_request_param_t param = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
    finish(ucp_ep_close_nbx(it, &param));
}

static void a_listener_accepts_and_rejects(void) {
    struct sockaddr_in address = {AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    ucp_conn_request_h request = NULL;
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&address, sizeof address},
        .conn_handler = {note_request, &request}};
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucp_listener_h listener, rival;
    OK(ucp_listener_create(worker, &params, &listener));
    OK(ucp_listener_query(listener, &attr));
    memcpy(&address, &attr.sockaddr, sizeof address);
    CHECK(ucp_listener_create(worker, &params, &rival) == UCS_ERR_BUSY);
    struct sockaddr_in theirs = *(struct sockaddr_in *)exchange(&address, sizeof address);

    ucs_status_t client_end = UCS_OK, server_end = UCS_OK, rejected = UCS_OK, refused = UCS_OK;
    char *buffer = allocate(100, 0);
    ucp_ep_h client = dial(&theirs, &client_end);
    void *early = ucp_stream_send_nbx(client, allocate(100, 5), 100, &PLAIN);
    UNTIL(request);
    ucp_ep_h server = make_ep((ucp_ep_params_t){UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request}, &server_end);
    request = NULL;
    CHECK(receive_stream(server, buffer, 100, UCP_STREAM_RECV_FLAG_WAITALL) == 100 && holds(buffer, 100, 5, 0));
    OK(finish(early));
    barrier();
    size_t len;
    void *unanswered = ucp_stream_recv_nbx(server, buffer, 1, &len, &PLAIN);
    OK(finish(ucp_ep_close_nbx(client, &PLAIN)));
    UNTIL(server_end != UCS_OK);
    CHECK(server_end == UCS_ERR_CONNECTION_RESET && client_end == UCS_OK);
    force_close(server);
    CHECK(finish(unanswered) < UCS_OK);

    client = dial(&theirs, &rejected);
    UNTIL(request);
    OK(ucp_listener_reject(listener, request));
    UNTIL(rejected != UCS_OK);
    force_close(client);
    barrier();
    ucp_listener_destroy(listener);
    barrier();
    // Now and then UCX gives another error at first.
    for (int tries = 0; tries < 5 && refused != UCS_ERR_NOT_CONNECTED; tries++) {
        refused = UCS_OK;
        client = dial(&theirs, &refused);
        UNTIL(refused != UCS_OK);
        force_close(client);
    }
    CHECK(refused == UCS_ERR_NOT_CONNECTED);
}

static void errors_a_killed_peer_is_reported(void) {
    ucp_tag_recv_info_t info;
    void *send = ucp_tag_send_sync_nbx(ep, allocate(8, 1), 8, 1, &PLAIN);
    UNTIL(ucp_tag_probe_nb(worker, 1, EXACT, 0, &info));
    barrier();
    if (rank) raise(SIGKILL);
    UNTIL(ep_status != UCS_OK);
    CHECK(finish(send) < UCS_OK && finish(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN)) < UCS_OK);
    int how;
    CHECK(wait(&how) > 0 && WIFSIGNALED(how) && WTERMSIG(how) == SIGKILL);
    force_close(ep);
    ep = NULL;
    peer_socket = -1;
}

static void errors_a_forced_close_cancels(void) {
    ucp_tag_recv_info_t info;
    void *send = rank ? NULL : ucp_tag_send_sync_nbx(ep, allocate(8, 1), 8, 1, &PLAIN);
    if (rank) UNTIL(ucp_tag_probe_nb(worker, 1, EXACT, 0, &info));
    barrier();
    force_close(ep);
    CHECK(rank || finish(send) == UCS_ERR_CANCELED);
    ep = NULL;
}

static void count_end(void *request, ucs_status_t status, void *count) {
    CHECK(status == UCS_ERR_CANCELED);
    ++*(int *)count;
    ucp_request_free(request);
}

static void check_close_ends_last(ucp_ep_h it) {
    int ends = 0;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                 .cb.send = count_end, .user_data = &ends};
    for (int i = 0; i < 20; i++) CHECK(UCS_PTR_IS_PTR(ucp_tag_send_sync_nbx(it, NULL, 0, 1, &param)));
    force_close(it);
    CHECK(ends == 20);
}

// A client frees what its callbacks use, and its buffers, once the close has ended.
static void ours_a_close_ends_after_its_operations(void) {
    check_close_ends_last(meet(worker, NULL));
    ucp_ep_h connected = meet(worker, NULL);
    OK(finish(ucp_tag_send_nbx(connected, NULL, 0, 2, &PLAIN)));
    check_close_ends_last(connected);

    size_t len = 8 << 20;
    struct window window = open_window(allocate(len, 0), len, 0);
    char *buffer = allocate(len, 0);
    fill(window.ours, len, 1);
    barrier();
    CHECK(ucp_get_nbi(ep, buffer, len, window.theirs, window.rkey) >= UCS_OK);
    force_close(ep);
    ep = NULL;
    fill(buffer, len, 0);
    OK(ucp_worker_fence(worker));
    ucp_worker_flush(worker);
    close_window(&window);
    CHECK(holds(buffer, len, 0, 0));
}

// An MPI program that leaves such a message behind still ends on UCX.
static void ours_a_close_slowly_fails_a_send(void) {
    void *send = ucp_tag_send_nbx(ep, allocate(NEVER_EAGER, 1), NEVER_EAGER, 1, &PLAIN);
    OK(finish(ucp_ep_close_nbx(ep, &PLAIN)));
    CHECK(ucp_request_check_status(send) < UCS_OK);
    ucp_request_free(send);
    ep = NULL;
}

// Its peer must not fetch the message from a buffer that has been freed.
static void ours_a_destroyed_worker_takes_its_sends_back(void) {
    size_t len = NEVER_EAGER;
    ucp_worker_h first = worker;
    ucp_tag_recv_info_t info;
    worker = make_worker();
    ucp_ep_h doomed = meet(first, NULL);
    OK(finish(ucp_tag_send_nbx(doomed, NULL, 0, 2, &PLAIN)));
    char *buffer = allocate(len, 1);
    ucp_request_free(ucp_tag_send_nbx(doomed, buffer, len, 1, &PLAIN));
    ucp_worker_h second = worker;
    worker = first;
    ucp_tag_message_h message;
    UNTIL(message = ucp_tag_probe_nb(worker, 1, EXACT, 1, &info));
    barrier();
    ucp_worker_destroy(second);
    fill(buffer, len, 2);
    barrier();
    CHECK(finish(ucp_tag_msg_recv_nbx(worker, allocate(len, 0), len, message, &PLAIN)) < UCS_OK);
    // The request of that send was never returned.
    slots_cleaned++;
}

// The client has tried to cancel the receive too late, and will not try again.
static void ours_errors_a_matched_receive_ends_with_its_sender(void) {
    size_t len = NEVER_EAGER;
    ucp_tag_recv_info_t info;
    int how;
    if (rank) {
        ucp_tag_send_nbx(ep, allocate(len, 1), len, 1, &PLAIN);
        barrier();
        for (;;) progress();
    }
    // Another peer, whose message the receive might wait for.
    ucp_address_t *address;
    OK(ucp_worker_get_address(worker, &address, &info.length));
    ucp_ep_h self = make_ep((ucp_ep_params_t){UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address}, NULL);
    OK(finish(ucp_tag_send_nbx(self, NULL, 0, 2, &PLAIN)));
    UNTIL(ucp_tag_probe_nb(worker, 1, EXACT, 0, &info));
    barrier();
    CHECK(kill(child, SIGSTOP) == 0 && waitpid(child, &how, WUNTRACED) == child);
    void *receive = ucp_tag_recv_nbx(worker, allocate(len, 0), len, 1, EXACT, &PLAIN);
    if (UCS_PTR_IS_PTR(receive)) ucp_request_cancel(worker, receive);
    CHECK(kill(child, SIGKILL) == 0 && waitpid(child, &how, 0) == child);
    ucs_status_t status = finish(receive);
    CHECK(status == UCS_OK || status == UCS_ERR_CONNECTION_RESET);
    ucp_ep_destroy(self);
    force_close(ep);
    ep = NULL;
    peer_socket = -1;
}

// Each link of the chain frees its request, cancels a bystander, and posts the next. If the messages
// are waiting, the calls nest.
enum { LINKS = 30 };
static struct {
    int links, cancelled;
    long got;
    void *bystander;
} chain;

static void on_bystander(void *request, ucs_status_t status, const ucp_tag_recv_info_t *, void *) {
    chain.cancelled += status == UCS_ERR_CANCELED;
    ucp_request_free(request);
}

static void on_link(void *request, ucs_status_t status, const ucp_tag_recv_info_t *, void *) {
    if (request) {
        CHECK(status == UCS_OK && chain.got == chain.links++);
        ucp_request_free(request);
        ucp_request_cancel(worker, chain.bystander);
    }
    if (chain.links == LINKS) return;
    ucp_request_param_t param = reporting_to(NULL);
    param.cb.recv = on_bystander;
    chain.bystander = ucp_tag_recv_nbx(worker, NULL, 0, 2, EXACT, &param);
    param.cb.recv = on_link;
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(worker, &chain.got, sizeof chain.got, 1, EXACT, &param)));
}

static void callbacks_post_cancel_and_free(void) {
    on_link(NULL, UCS_OK, NULL, NULL);
    for (long i = 0; i < LINKS; i++) OK(finish(ucp_tag_send_nbx(ep, &i, sizeof i, 1, &PLAIN)));
    UNTIL(chain.links == LINKS);
    CHECK(chain.cancelled == LINKS);
}

// The test that runs this reads what it prints.
static void a_listener_may_be_on_every_interface(void) {
    struct sockaddr_in address = {AF_INET};
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&address, sizeof address},
        .conn_handler = {note_request}};
    ucp_listener_h listener;
    if (ucp_listener_create(worker, &params, &listener) != UCS_OK) return;
    puts("it is listening");
    ucp_listener_destroy(listener);
}

static void *signal_worker(void *) {
    usleep(20000);
    OK(ucp_worker_signal(worker));
    return NULL;
}

static void a_sleeper_is_woken(void) {
    struct pollfd events = {.events = POLLIN};
    OK(ucp_worker_get_efd(worker, &events.fd));
    void *receive = ucp_tag_recv_nbx(worker, NULL, 0, 1, EXACT, &PLAIN);
    if (rank) {
        usleep(50000);
        OK(finish(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN)));
    }
    while (ucp_request_check_status(receive) == UCS_INPROGRESS) {
        if (!ucp_worker_progress(worker) && ucp_worker_arm(worker) == UCS_OK) CHECK(poll(&events, 1, -1) == 1);
    }
    OK(finish(receive));
    if (!rank) OK(finish(ucp_tag_send_nbx(ep, NULL, 0, 1, &PLAIN)));
    barrier();
    UNTIL(!ucp_worker_progress(worker) && ucp_worker_arm(worker) == UCS_OK);
    pthread_t thread;
    pthread_create(&thread, NULL, signal_worker, NULL);
    CHECK(poll(&events, 1, -1) == 1);
    pthread_join(thread, NULL);
}

static void *trade(void *tag) {
    for (long round = 0, got; round < 300; round++) {
        void *receive = ucp_tag_recv_nbx(worker, &got, sizeof got, (ucp_tag_t)tag, EXACT, &PLAIN);
        OK(finish(ucp_tag_send_nbx(ep, &round, sizeof round, (ucp_tag_t)tag, &PLAIN)));
        OK(finish(receive));
        CHECK(got == round);
    }
    return NULL;
}

static void threads_share_a_worker(void) {
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT(threads); i++) pthread_create(&threads[i], NULL, trade, (void *)i);
    for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
}

// The test that runs this reads the warnings.
static void ours_bad_input_is_refused(void) {
    const char foreign[64] = "not one of ours";
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)foreign};
    ucp_ep_h none;
    ucp_rkey_h rkey;
    CHECK(ucp_ep_create(worker, &params, &none) == UCS_ERR_INVALID_PARAM);
    CHECK(ucp_ep_rkey_unpack(ep, foreign, &rkey) == UCS_ERR_INVALID_PARAM);
    struct window window = open_window(allocate(8, 0), 8, 0);
    char *buffer = allocate(16, 1);
    CHECK(ucp_put(ep, buffer, 1, window.theirs - 1, window.rkey) == UCS_ERR_INVALID_ADDR);
    CHECK(ucp_put(ep, buffer, 9, window.theirs, window.rkey) == UCS_ERR_OUT_OF_RANGE);
    CHECK(ucp_atomic_post(ep, UCP_ATOMIC_POST_OP_ADD, 1, 2, window.theirs, window.rkey) == UCS_ERR_INVALID_PARAM);
    CHECK(finish(ucp_tag_send_nbx(ep, NULL, 8, 0, &PLAIN)) == UCS_ERR_INVALID_PARAM);
    for (int i = 0; i < 2; i++) CHECK(ucp_ep_evaluate_perf(ep, NULL, NULL) == UCS_ERR_UNSUPPORTED);
    barrier();
    CHECK(holds(window.ours, 8, 0, 0));
    close_window(&window);
}

#define CASE(name) {#name, name}

// Those that start with `ours` need more than UCX promises. `errors` ones have an error handler.
static const struct {
    const char *name;
    void (*run)(void);
} CASES[] = {
    CASE(tags_of_every_size_and_datatype),
    CASE(a_truncated_message_tells_its_tag_and_length),
    CASE(free_silences_a_callback_and_release_does_not),
    CASE(a_request_may_be_on_the_stack),
    CASE(a_claimed_message_ends_its_synchronous_send),
    CASE(active_messages_are_held_and_received),
    CASE(a_handler_replies_with_no_endpoint_of_its_own),
    CASE(a_stream_keeps_no_boundaries),
    CASE(puts_and_gets_reach_mapped_and_allocated_memory),
    CASE(atomics_return_the_old_word),
    CASE(an_endpoint_to_oneself_reaches_a_mapping),
    CASE(a_listener_accepts_and_rejects),
    CASE(a_listener_may_be_on_every_interface),
    CASE(callbacks_post_cancel_and_free),
    CASE(a_sleeper_is_woken),
    CASE(threads_share_a_worker),
    CASE(errors_a_killed_peer_is_reported),
    CASE(errors_a_forced_close_cancels),
    CASE(ours_closing_one_way_delivers_and_leaves_the_other),
    CASE(ours_a_close_ends_after_its_operations),
    CASE(ours_a_close_slowly_fails_a_send),
    CASE(ours_a_destroyed_worker_takes_its_sends_back),
    CASE(ours_errors_a_matched_receive_ends_with_its_sender),
    CASE(ours_both_sides_may_send_before_they_receive),
    CASE(ours_puts_and_gets_take_every_datatype),
    CASE(ours_a_fixed_allocation_is_shared),
    CASE(ours_a_key_serves_a_later_worker),
    CASE(ours_bad_input_is_refused),
};

int main(int count, char **arguments) {
    for (size_t i = 0; i < COUNT(CASES); i++) {
        if (count == 1) puts(CASES[i].name);
        if (count != 3 || strcmp(arguments[1], CASES[i].name)) continue;
        int sockets[2], how;
        CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0);
        on_gpu = !strcmp(arguments[2], "cuda");
        rank = (child = fork()) == 0;
        alarm(60);
        peer_socket = sockets[rank];
        close(sockets[!rank]);
        set_up(strstr(CASES[i].name, "errors") != NULL);
        CASES[i].run();
        tear_down();
        CHECK(rank || peer_socket < 0 || (wait(&how) > 0 && how == 0));
        return 0;
    }
    return count != 1;
}
