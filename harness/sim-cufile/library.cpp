// The simulated cuFile. src/lib.rs says what it keeps of the real one.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

namespace {

using Address = uint64_t;
using Handle = uint64_t;
using Lock = std::lock_guard<std::mutex>;

constexpr unsigned MAX_BATCH = 16;
constexpr size_t MAX_ENTRY = 1 << 20, BLOCK = 4096;
constexpr int FIRST_CODE = 5000, BAD_TYPE = 5013, BEYOND_BUFFER = 5017, BAD_VALUE = 5022,
              BUFFER_KNOWN = 5023, FILE_KNOWN = 5028, BATCH_FULL = 5037;
constexpr int RELAXED_CAPTURE_MODE = 2;
constexpr int COMPLETE = 0x10, FAILED = 0x40;
constexpr int MEMORY_TYPE = 2, BUFFER_ID = 7, IS_MANAGED = 8, ON_DEVICE = 2;

struct Status {
    int code = 0, cuda = 0;
};

struct Descriptor {
    int type;
    union {
        int fd;
        void* pointer;
    };
    void* fs_ops;
};

struct Properties {
    unsigned major, minor;
    size_t poll_threshold, max_direct_io_kib;
    unsigned status_flags, control_flags, features, cache, buffer_cache, pinned, max_batch, timeout;
};

struct Entry {
    int mode;
    Address base;
    off_t file_offset, base_offset;
    size_t size;
    Handle file;
    int opcode;
    void* cookie;
};

struct Event {
    void* cookie;
    int status;
    ssize_t count;
};

struct File {
    int theirs, ours;
    ino_t inode;
    bool has_partial_write = false;
};

struct Buffer {
    size_t size;
    uint64_t id;
    bool has_stream_call = false;
};

struct Batch {
    unsigned room;
    std::vector<Entry> pending;
};

// It is never destroyed, since streams still run while the process exits.
struct State {
    std::mutex mutex;
    int opens = 0;
    std::atomic<bool> has_pinned{false};
    Handle last_handle = 0;
    std::map<std::string, uint64_t> calls;
    std::map<Handle, File> files;
    std::map<Address, Buffer> buffers;
    std::map<Handle, Batch> batches;
    std::set<Handle> streams;
}& state = *new State;

void require(bool condition, const char* misuse) {
    if (condition) return;
    fprintf(stderr, "simulated cuFile: %s\n", misuse);
    abort();
}

template <class... Arguments> int cuda(const char* name, Arguments... arguments) {
    static void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
    require(driver, "there is no CUDA driver");
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...);
}

// 0 for memory that the driver does not know.
uint64_t attribute(int name, Address address) {
    uint64_t value = 0;
    void* slot = &value;
    cuda("cuPointerGetAttributes", 1u, &name, &slot, address);
    return value;
}

void require_context() {
    void* context = nullptr;
    cuda("cuCtxGetCurrent", &context);
    require(context, "no CUDA context is current");
}

// Any call of cuFile's may allocate or wait, which spoils another thread's capture.
void require_relaxed_mode() {
    int mode = RELAXED_CAPTURE_MODE;
    cuda("cuThreadExchangeStreamCaptureMode", &mode);
    require(mode == RELAXED_CAPTURE_MODE, "the thread is not in the relaxed capture mode");
}

int version() { return getenv("SIM_CUFILE_VERSION") ? atoi(getenv("SIM_CUFILE_VERSION")) : 2000; }

// Traces a call, and returns the code that it is to fail with, or 0.
int enter(const std::string& name, const std::string& details = "") {
    if (name != "result") require_relaxed_mode();
    Lock lock(state.mutex);
    require(state.opens > 0 || name == "cuFileDriverOpen", "the driver is not open");
    if (FILE* trace = getenv("SIM_CUFILE_TRACE") ? fopen(getenv("SIM_CUFILE_TRACE"), "a") : nullptr) {
        fprintf(trace, "%s %s\n", name.c_str(), details.c_str());
        fclose(trace);
    }
    char call[64] = "";
    int code = 0;
    unsigned long nth = 0, count = ++state.calls[name];
    if (const char* order = getenv("SIM_CUFILE_FAIL")) sscanf(order, "%63[^:]:%d:%lu", call, &code, &nth);
    return name == call && (nth == 0 || nth == count) ? code : 0;
}

ssize_t failure(int code) {
    if (code > FIRST_CODE) return -code;
    errno = code;
    return -1;
}

// The descriptor to use, or a negated code.
int admit(Handle file, Address base, off_t offset, size_t size) {
    Lock lock(state.mutex);
    require(state.files.count(file), "the file is not registered");
    for (auto& [start, buffer] : state.buffers) {
        require(base <= start || base >= start + buffer.size, "a registered buffer's base is moved");
        if (base == start && offset + size > buffer.size) return -BEYOND_BUFFER;
    }
    return state.files[file].ours;
}

bool is_registered(Address base) {
    Lock lock(state.mutex);
    return state.buffers.count(base);
}

void note_stream_call(Address base, bool starts) {
    Lock lock(state.mutex);
    auto found = state.buffers.find(base);
    if (found == state.buffers.end()) return;
    require(found->second.has_stream_call != starts, "stream calls overlap on a registered buffer");
    found->second.has_stream_call = starts;
}

void note_partial_write(Handle handle, bool starts) {
    Lock lock(state.mutex);
    File& file = state.files[handle];
    if (!(fcntl(file.theirs, F_GETFL) & O_DIRECT)) return;
    require(file.has_partial_write != starts, "writes of partial blocks overlap with O_DIRECT");
    file.has_partial_write = starts;
}

ssize_t file_io(bool writes, int fd, void* bytes, size_t size, off_t offset) {
    if (const char* most = getenv("SIM_CUFILE_SHORT")) size = std::min<size_t>(size, atol(most));
    return writes ? pwrite(fd, bytes, size, offset) : pread(fd, bytes, size, offset);
}

void copy_now(Address to, Address from, size_t size) {
    require_context();
    Handle stream;
    require(!cuda("cuStreamCreate", &stream, 1u) && !cuda("cuMemcpyAsync", to, from, size, stream) &&
                !cuda("cuStreamSynchronize", stream) && !cuda("cuStreamDestroy_v2", stream),
            "a copy failed");
}

ssize_t transfer(bool writes, Handle file, Address base, size_t size, off_t at, off_t offset) {
    int fd = admit(file, base, offset, size);
    if (fd < 0) return fd;
    Address place = base + offset;
    if (attribute(MEMORY_TYPE, place) != ON_DEVICE) return file_io(writes, fd, (void*)place, size, at);
    state.has_pinned = true;
    std::vector<char> bounce(size);
    if (writes) copy_now((Address)bounce.data(), place, size);
    ssize_t count = file_io(writes, fd, bounce.data(), size, at);
    if (!writes && count > 0) copy_now(place, (Address)bounce.data(), count);
    return count;
}

ssize_t data_call(const char* name, bool writes, Handle file, Address base, size_t size, off_t at,
                  off_t offset) {
    if (int code = enter(name, std::to_string(size))) return failure(code);
    bool is_partial = writes && (at | size) % BLOCK;
    if (is_partial) note_partial_write(file, true);
    ssize_t count = transfer(writes, file, base, size, at, offset);
    if (is_partial) note_partial_write(file, false);
    return count;
}

// The arguments are read, and the result is written, only when the stream gets there.
struct StreamWork {
    bool writes;
    int fd;
    Address base;
    void* bounce;
    size_t* size;
    off_t* at;
    ssize_t* result;
};

Status stream_call(const char* name, bool writes, Handle file, Address base, size_t* size, off_t* at,
                   off_t* offset, ssize_t* result, Handle stream) {
    if (int code = enter(name, std::to_string(stream))) return {code};
    require_context();
    int fd = admit(file, base, *offset, *size);
    if (fd < 0) return {-fd};
    if (*offset != 0 && !is_registered(base)) {
        *result = -EIO;
        return {};
    }
    note_stream_call(base, true);
    auto* work = new StreamWork{writes, fd, base, nullptr, size, at, result};
    void (*run)(void*) = [](void* pointer) {
        auto* work = static_cast<StreamWork*>(pointer);
        int code = enter("result");
        *work->result = code ? failure(code)
                             : file_io(work->writes, work->fd, work->bounce, *work->size, *work->at);
        note_stream_call(work->base, false);
        delete work;
    };
    // Freeing it would wait for every stream, so it is left to the process's end.
    require(!cuda("cuMemHostAlloc", &work->bounce, *size, 0u), "pinning failed");
    Address place = base + *offset, bounce = (Address)work->bounce;
    size_t bytes = *size;
    // A short read must leave the rest of the buffer as it was, so the old bytes are fetched too.
    require(!cuda("cuMemcpyAsync", bounce, place, bytes, stream) &&
                !cuda("cuLaunchHostFunc", stream, run, work) &&
                (writes || !cuda("cuMemcpyAsync", place, bounce, bytes, stream)),
            "the stream or the range is not valid");
    return {};
}

size_t batch_count() {
    Lock lock(state.mutex);
    return state.batches.size();
}

Batch& batch_of(Handle handle) {
    Lock lock(state.mutex);
    require(state.batches.count(handle), "the batch is not set up");
    return state.batches[handle];
}

}  // namespace

extern "C" {

Status cuFileGetVersion(int* out) {
    *out = version();
    return {};
}

Status cuFileDriverOpen() {
    require(version() >= 2000 || !access("/proc/modules", R_OK), "it would never start");
    const char* log = getenv("CUFILE_LOGFILE_PATH");
    close(open(log ? log : "cufile.log", O_WRONLY | O_CREAT, 0666));
    if (int code = enter("cuFileDriverOpen")) return {code};
    Lock lock(state.mutex);
    state.opens++;
    return {};
}

Status cuFileDriverClose_v2() {
    enter("cuFileDriverClose");
    Lock lock(state.mutex);
    if (state.has_pinned.exchange(false)) require_context();
    bool is_clean =
        state.files.empty() && state.buffers.empty() && state.batches.empty() && state.streams.empty();
    require(--state.opens > 0 || is_clean, "the driver is closed with something still registered");
    return {};
}

Status cuFileDriverGetProperties(Properties* properties) {
    if (int code = enter("cuFileDriverGetProperties")) return {code};
    *properties = {};
    properties->max_direct_io_kib = MAX_ENTRY / 1024;
    properties->max_batch = MAX_BATCH;
    properties->status_flags = 1 << 11;  // It is deprecated, and so promises nothing.
    if (getenv("SIM_CUFILE_DIRECT")) properties->major = 2, properties->status_flags |= 0x3ff;
    return {};
}

Status cuFileHandleRegister(Handle* handle, Descriptor* descriptor) {
    int fd = descriptor->fd;
    bool direct = fcntl(fd, F_GETFL) & O_DIRECT;
    if (int code = enter("cuFileHandleRegister", direct ? "direct" : "cached")) return {code};
    struct stat status;
    if (descriptor->type != 1 || descriptor->fs_ops || fstat(fd, &status)) return {BAD_VALUE};
    Lock lock(state.mutex);
    for (auto& [other, file] : state.files) {
        if (file.theirs == fd) return {FILE_KNOWN};
    }
    // Without O_DIRECT, any alignment works.
    int ours = open(("/proc/self/fd/" + std::to_string(fd)).c_str(), fcntl(fd, F_GETFL) & O_ACCMODE);
    state.files[*handle = ++state.last_handle] = {fd, ours, status.st_ino};
    return {};
}

void cuFileHandleDeregister(Handle handle) {
    enter("cuFileHandleDeregister");
    Lock lock(state.mutex);
    auto node = state.files.extract(handle);
    require(!node.empty(), "the file is not registered");
    struct stat status;
    require(!fstat(node.mapped().theirs, &status) && status.st_ino == node.mapped().inode,
            "a file was closed before it was deregistered");
    close(node.mapped().ours);
}

Status cuFileBufRegister(Address base, size_t size, int flags) {
    if (int code = enter("cuFileBufRegister", std::to_string(size))) return {code};
    require_context();
    if (attribute(MEMORY_TYPE, base) != ON_DEVICE || attribute(IS_MANAGED, base)) return {BAD_TYPE};
    if (flags || !size) return {BAD_VALUE};
    Buffer buffer{size, attribute(BUFFER_ID, base)};
    Lock lock(state.mutex);
    return {state.buffers.emplace(base, buffer).second ? 0 : BUFFER_KNOWN};
}

Status cuFileBufDeregister(Address base) {
    enter("cuFileBufDeregister");
    Lock lock(state.mutex);
    auto node = state.buffers.extract(base);
    require(!node.empty(), "the buffer is not registered");
    require(attribute(BUFFER_ID, base) == node.mapped().id, "a buffer was freed while registered");
    return {};
}

ssize_t cuFileRead(Handle file, Address base, size_t size, off_t at, off_t offset) {
    return data_call("cuFileRead", false, file, base, size, at, offset);
}

ssize_t cuFileWrite(Handle file, Address base, size_t size, off_t at, off_t offset) {
    return data_call("cuFileWrite", true, file, base, size, at, offset);
}

Status cuFileBatchIOSetUp(Handle* handle, unsigned room) {
    if (int code = enter("cuFileBatchIOSetUp")) return {code};
    require_context();
    if (room == 0 || room > MAX_BATCH) return {BAD_VALUE};
    Lock lock(state.mutex);
    state.batches[*handle = ++state.last_handle] = {room, {}};
    return {};
}

Status cuFileBatchIOSubmit(Handle handle, unsigned count, Entry* entries, unsigned flags) {
    if (int code = enter("cuFileBatchIOSubmit", std::to_string(count))) return {code};
    Batch& batch = batch_of(handle);
    require(batch_count() == 1, "several batches can use up the host buffers, and wait for ever");
    if (batch.pending.size() + count > batch.room) return {BATCH_FULL};
    auto is_bad = [](Entry& entry) { return entry.mode != 1 || entry.size > MAX_ENTRY; };
    if (flags || std::any_of(entries, entries + count, is_bad)) return {BAD_VALUE};
    batch.pending.insert(batch.pending.end(), entries, entries + count);
    return {};
}

// It reports only some of the entries, as a call that was interrupted would.
Status cuFileBatchIOGetStatus(Handle handle, unsigned least, unsigned* count, Event* events, void*) {
    if (int code = enter("cuFileBatchIOGetStatus")) return {code};
    auto& pending = batch_of(handle).pending;
    require(least <= pending.size(), "it would wait for more entries than there are");
    *count = std::min<size_t>({*count, pending.size(), MAX_BATCH / 2 - 1});
    for (unsigned i = 0; i < *count; i++, pending.pop_back()) {
        Entry& it = pending.back();
        int code = enter("entry");
        ssize_t result = code ? failure(code)
                              : transfer(it.opcode, it.file, it.base, it.size, it.file_offset, it.base_offset);
        events[i] = {it.cookie, result < 0 ? FAILED : COMPLETE, result == -1 ? -errno : result};
    }
    return {};
}

Status cuFileBatchIOCancel(Handle handle) {
    enter("cuFileBatchIOCancel");
    batch_of(handle).pending.clear();
    return {};
}

void cuFileBatchIODestroy(Handle handle) {
    enter("cuFileBatchIODestroy");
    require(batch_of(handle).pending.empty(), "a batch is destroyed with entries in flight");
    Lock lock(state.mutex);
    state.batches.erase(handle);
}

Status cuFileStreamRegister(Handle stream, unsigned) {
    if (int code = enter("cuFileStreamRegister")) return {code};
    Lock lock(state.mutex);
    return {state.streams.insert(stream).second ? 0 : BAD_VALUE};
}

Status cuFileStreamDeregister(Handle stream) {
    enter("cuFileStreamDeregister");
    require(!cuda("cuStreamQuery", stream), "a stream is deregistered while busy or destroyed");
    Lock lock(state.mutex);
    require(state.streams.erase(stream), "the stream is not registered");
    return {};
}

Status cuFileReadAsync(Handle file, Address base, size_t* size, off_t* at, off_t* offset,
                       ssize_t* result, Handle stream) {
    return stream_call("cuFileReadAsync", false, file, base, size, at, offset, result, stream);
}

Status cuFileWriteAsync(Handle file, Address base, size_t* size, off_t* at, off_t* offset,
                        ssize_t* result, Handle stream) {
    return stream_call("cuFileWriteAsync", true, file, base, size, at, offset, result, stream);
}

}  // extern "C"
