// One-sided operations, and files.

#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support.h"

void transfers(pair *p) {
    fl_options options;
    FL_INIT(options);
    options.notification = "done";
    options.notification_len = 4;
    store(p->ours, 3, "hello");
    FAILS(fl_put(p->endpoint, p->ours, 3, 5, p->remote, 9, &options, &request), INVALID_ARGUMENT,
          "not FL_NOTIFY");
    options.flags = FL_NOTIFY;
    options.notification_len = FL_MAX_HEADER + 1;
    FAILS(fl_put(p->endpoint, p->ours, 3, 5, p->remote, 9, &options, &request), INVALID_ARGUMENT,
          "over the limit");
    DONE(fl_worker_flush(p->worker, &request));
    ASSERT(!holds(p->theirs, 9, "hello"));

    options.notification_len = 4;
    OK(fl_put(p->endpoint, p->ours, 3, 5, p->remote, 9, &options, NULL));
    fl_message *message;
    // As a later header would have it.
    struct {
        fl_message_info info;
        uint64_t newer;
    } grown = {.info.struct_size = sizeof grown, .newer = 7};
    DONE(fl_notification(p->owner, &message, &request));
    OK(fl_message_query(message, &grown.info));
    ASSERT(grown.info.header_len == 4 && memcmp(grown.info.header, "done", 4) == 0);
    ASSERT(grown.info.struct_size == sizeof grown && grown.newer == 0);
    ASSERT(holds(p->theirs, 9, "hello"));
    fl_message_free(message);

    OK(fl_put(p->endpoint, p->ours, 3, 1, p->remote, 13, NULL, NULL));
    OK(fl_fence(p->endpoint));
    OK(fl_get(p->endpoint, p->ours, 100, 5, p->remote, 9, NULL, NULL));
    DONE(fl_flush(p->endpoint, NULL, &request));
    ASSERT(holds(p->ours, 100, "hellh"));

    DONE(fl_region_revoke(p->region, &request));
    FAILS(fl_region_revoke(p->region, &request), INVALID_ARGUMENT, "already");
    FAILS(finish(fl_put(p->endpoint, p->ours, 0, 1, p->remote, 0, NULL, &request)), STALE_KEY, "");
}

void lists(pair *p) {
    fl_piece from[] = {{0, 2}, {4, 3}}, to[] = {{13, 2}, {10, 3}}, back[] = {{53, 2}, {50, 3}};
    store(p->ours, 0, "abcdefgh");
    DONE(fl_put_list(p->endpoint, p->ours, from, p->remote, to, 2, NULL, &request));
    DONE(fl_get_list(p->endpoint, p->ours, back, p->remote, to, 2, NULL, &request));
    DONE(fl_put_list(p->endpoint, p->ours, NULL, p->remote, NULL, 0, NULL, &request));
    ASSERT(holds(p->theirs, 10, "efgab") && holds(p->ours, 50, "efgab"));

    fl_stride dense = stride_of(2, 16, 0, 0), sparse = stride_of(2, 4, 100, 10);
    uint32_t local[] = {3, 0}, remote[] = {1, 2}, later[] = {8, 9};
    fl_blocks *ours;
    fl_remote_blocks *theirs;
    OK(fl_blocks_create(p->ours, &dense, &ours));
    OK(fl_remote_blocks_create(p->remote, &sparse, &theirs));
    DONE(fl_put_blocks(p->endpoint, ours, local, theirs, remote, 2, NULL, &request));
    DONE(fl_get_blocks(p->endpoint, ours, later, theirs, remote, 2, NULL, &request));
    ASSERT(holds(p->theirs, 110, "gh") && holds(p->theirs, 120, "ab") && holds(p->ours, 16, "ghab"));
    FAILS(fl_put_blocks(p->endpoint, ours, local, theirs, later, 2, NULL, &request), OUT_OF_RANGE, "");
    fl_blocks_free(ours);
    fl_remote_blocks_free(theirs);
}

void arrays(pair *p) {
    fl_array theirs[] = {{"c", p->theirs, 9000, 1}, {"a", p->theirs, 64, 3}, {"b", p->theirs, 67, 2}};
    fl_array ours[] = {{"b", p->ours, 13, 2}, {"c", p->ours, 15, 1}, {"a", p->ours, 10, 3}};
    fl_region *region;
    fl_remote_arrays *remote;
    const char *key;
    OK(fl_expose_all(p->owner, theirs, 3, FL_READ_WRITE, &region));
    OK(fl_region_key(region, &key));
    OK(fl_import_all(p->endpoint, key, &remote));
    TELLS(fl_remote_arrays_sizes(remote, &json), "{\"a\":3,\"b\":2,\"c\":1}");
    store(p->ours, 10, "AAABBC");
    DONE(fl_put_all(p->endpoint, ours, 3, remote, NULL, &request));
    ASSERT(holds(p->theirs, 64, "AAABB") && holds(p->theirs, 9000, "C"));
    store(p->theirs, 64, "aaabb");
    DONE(fl_get_all(p->endpoint, ours, 2, remote, NULL, &request));
    ASSERT(holds(p->ours, 10, "AAAbbC"));

    ours[1].len = 2;
    FAILS(fl_put_all(p->endpoint, ours, 3, remote, NULL, &request), INVALID_ARGUMENT, "`c` has 2");
    ours[1].offset = SIZE_MAX;
    FAILS(fl_put_all(p->endpoint, ours, 3, remote, NULL, &request), OUT_OF_RANGE, "arrays[1]");
    ours[1].buffer = NULL;
    FAILS(fl_put_all(p->endpoint, ours, 3, remote, NULL, &request), INVALID_ARGUMENT, "`buffer`");
    DONE(fl_region_revoke(region, &request));
    FAILS(finish(fl_put_all(p->endpoint, ours, 1, remote, NULL, &request)), STALE_KEY, "");
    fl_remote_arrays_free(remote);
    fl_region_free(region);
    theirs[0].name = "b";
    FAILS(fl_expose_all(p->owner, theirs, 3, FL_READ_WRITE, &region), INVALID_ARGUMENT, "two arrays");
    ASSERT(!region);
}

void atomics(pair *p) {
    const struct {
        fl_atomic_op op;
        uint32_t operand, expected, old;
    } steps[] = {
        {FL_ATOMIC_ADD, 7, 0, 0},          {FL_ATOMIC_AND, 13, 0, 7},
        {FL_ATOMIC_OR, 9, 0, 5},           {FL_ATOMIC_XOR, 3, 0, 13},
        {FL_ATOMIC_SWAP, 20, 0, 14},       {FL_ATOMIC_COMPARE_SWAP, 1, 2, 20},
        {FL_ATOMIC_COMPARE_SWAP, 1, 20, 20}, {FL_ATOMIC_ADD, 0, 0, 1},
    };
    for (size_t n = 0; n < sizeof steps / sizeof *steps; n++) {
        uint64_t wide;
        uint32_t narrow, op = steps[n].op, operand = steps[n].operand, expected = steps[n].expected;
        DONE(fl_atomic64(p->endpoint, p->remote, 8, op, operand, expected, NULL, &wide, &request));
        DONE(fl_atomic32(p->endpoint, p->remote, 4, op, operand, expected, NULL, &narrow, &request));
        ASSERT(wide == steps[n].old && narrow == steps[n].old);
    }
    OK(fl_atomic32(p->endpoint, p->remote, 0, FL_ATOMIC_SWAP, 'x', 0, NULL, NULL, NULL));
    DONE(fl_flush(p->endpoint, NULL, &request));
    ASSERT(holds(p->theirs, 0, "x"));
}

void mapping(pair *p) {
    fl_remote_info info;
    FL_INIT(info);
    OK(fl_remote_query(p->remote, &info));
    ASSERT(info.len == LEN && info.memory_type == p->type && info.access == FL_READ_WRITE);
    fl_buffer *mapped;
    OK(fl_remote_map(p->remote, p->ours, &mapped));
    store(mapped, 5, "direct");
    ASSERT(holds(p->theirs, 5, "direct"));
    OK(fl_region_revoke(p->region, &request));
    FAILS(fl_request_wait(&request, 1000000), TIMEOUT, "");
    fl_buffer_free(mapped);
    DONE(FL_OK);
}

static void count_release(void *releases) {
    ++*(atomic_int *)releases;
}

void own_memory(pair *p) {
    static atomic_int releases;
    static char text[] = "from the program";
    fl_buffer *buffer;
    FAILS(fl_buffer_register(p->context, text, SIZE_MAX, count_release, &releases, &buffer),
          INVALID_ARGUMENT, "no range");
    OK(fl_buffer_register(p->context, text, sizeof text, count_release, &releases, &buffer));
    fl_buffer_info info;
    FL_INIT(info);
    OK(fl_buffer_query(buffer, &info));
    ASSERT(info.address == text && info.len == sizeof text && info.memory_type == FL_MEMORY_HOST);
    DONE(fl_put(p->endpoint, buffer, 0, sizeof text, p->remote, 0, NULL, &request));
    ASSERT(holds(p->theirs, 0, text) && releases == 0);
    fl_buffer_free(buffer);
    for (int waited = 0; releases == 0 && waited < 60000; waited++) {
        usleep(1000);
    }
    ASSERT(releases == 1);
}

void files(pair *p) {
    char path[] = "/tmp/ferrolane \xff XXXXXX";
    ASSERT(close(mkstemp(path)) == 0);
    fl_file *file;
    FAILS(fl_file_open(p->worker, path, FL_FILE_CREATE_NEW, &file), IO, "exists");
    OK(fl_file_open(p->worker, path, FL_FILE_WRITE, &file));
    unlink(path);
    fl_stride stride = stride_of(2, 16, 0, 0);
    fl_piece first = {0, 2}, in_file = {6, 2}, later = {40, 2};
    uint32_t one = 1, four = 4, ten = 10;
    fl_blocks *blocks;
    size_t size;
    OK(fl_blocks_create(p->ours, &stride, &blocks));
    store(p->ours, 0, "abcdefg");
    DONE(fl_file_write(file, p->ours, 2, 5, 1, NULL, &request));
    DONE(fl_file_write_list(file, p->ours, &first, &in_file, 1, NULL, &request));
    DONE(fl_file_write_blocks(file, blocks, &one, &stride, &four, 1, NULL, &request));
    DONE(fl_file_sync(file, &request));
    OK(fl_file_size(file, &size));
    DONE(fl_file_read(file, p->ours, 100, 9, 1, NULL, &request));
    DONE(fl_file_read_list(file, p->ours, &later, &in_file, 1, NULL, &request));
    DONE(fl_file_read_blocks(file, blocks, &ten, &stride, &four, 1, NULL, &request));
    ASSERT(size == 10 && holds(p->ours, 100, "cdefgabcd"));
    ASSERT(holds(p->ours, 40, "ab") && holds(p->ours, 20, "cd"));
    TELLS(fl_file_explain(file, p->type, &json), "\"backend\"");

    // A limit on the size of files stands in for a full disk.
    struct rlimit before;
    ASSERT(signal(SIGXFSZ, SIG_IGN) != SIG_ERR && getrlimit(RLIMIT_FSIZE, &before) == 0);
    ASSERT(setrlimit(RLIMIT_FSIZE, &(struct rlimit){64 * LEN, before.rlim_max}) == 0);
    fl_status status = fl_file_write(file, p->ours, 0, LEN, 64 * LEN - 1, NULL, NULL);
    FAILS(status != FL_OK ? status : finish(fl_file_close(file, &request)), IO, "too large");
    ASSERT(setrlimit(RLIMIT_FSIZE, &before) == 0);
    DONE(fl_file_close(file, &request));
    FAILS(fl_file_write(file, p->ours, 0, 1, 0, NULL, NULL), INVALID_ARGUMENT, "is closed");
    fl_blocks_free(blocks);
    fl_file_free(file);
}
