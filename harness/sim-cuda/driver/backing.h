// Physical device memory: a memfd, which ends with the last process that holds it.
//
// Every holder but the creator has a shared `flock` on it. That is how the creator, which is
// charged for the memory, learns that the last importer has closed it or died.
#pragma once

#include <unistd.h>

#include <utility>

#include "settings.h"

namespace sim {

class File {
public:
    explicit File(int fd = -1) : fd_(fd) {}
    File(File&& other) noexcept : fd_(other.release()) {}
    File& operator=(File&& other) noexcept {
        std::swap(fd_, other.fd_);
        return *this;
    }
    ~File() {
        if (fd_ >= 0) close(fd_);
    }

    explicit operator bool() const { return fd_ >= 0; }
    int fd() const { return fd_; }
    int release() { return std::exchange(fd_, -1); }

private:
    int fd_;
};

// What a descriptor stands for: the last bytes of its file.
struct Label {
    enum Kind : uint64_t { MEMORY = 0x6d656d2d6d6973, POOL = 0x6c6f6f702d6d6973 };

    Kind kind;
    uint64_t token;
    uint64_t size;
    int64_t gpu;
};

uint64_t random_token();
// The name of the memfd with this token.
std::string file_name(uint64_t token);
File create_file(const Label& label);
// Throws unless the descriptor is of this kind.
Label read_label(int fd, Label::Kind kind);
// Opens a path under /proc as one more holder.
File open_as_holder(const std::string& path);

class Backing {
public:
    static std::shared_ptr<Backing> create(int gpu, size_t size);
    static std::shared_ptr<Backing> import(File file);

    Backing(File file, const Label& label, bool created);
    ~Backing();

    // A descriptor for another process.
    File share() const { return open_as_holder("/proc/self/fd/" + std::to_string(file.fd())); }

    File file;
    const Label label;
    const bool created;
    // Where copies reach the bytes.
    char* bytes;
};

size_t free_memory(int gpu);
// Fills fresh memory with a pattern: nothing may count on zeroes.
void scribble(char* bytes, size_t size);

}  // namespace sim
