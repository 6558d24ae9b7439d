// What the environment asks for. It is read once, by the first call.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "api.h"

namespace sim {

struct Failure {
    std::string call;
    int code;
    // The one call that fails, counted from 1; 0 fails all of them.
    uint64_t nth;
};

struct Pci {
    unsigned domain, bus, device;

    std::string text() const;
};

struct NvLink {
    enum End { SWITCH = -1, CPU = -2 };

    // `to` is a GPU or an End.
    int from, to;
    unsigned mb_s;
};

struct Settings {
    bool valid = true;
    int gpus = 1;
    std::vector<Pci> addresses;
    std::vector<NvLink> nvlinks;
    // The NVLink domain, or 0 with no IMEX channel.
    uint64_t fabric = 0;
    // The GPU behind each ordinal. A GPU has the same number in every process.
    std::vector<int> visible;
    bool peer_access = true, peer_atomics = false;
    // The stream memory operations that not every GPU has.
    bool words_64 = true, wait_nor = true, flush = false;
    // The device attributes that are 0.
    std::set<int> lacking;
    size_t memory = 8192 * MIB;
    std::vector<Failure> failures;
};

const Settings& settings();

struct Uuid {
    unsigned char bytes[16];
};

Uuid uuid_of(int gpu);
Pci pci_of(int gpu);
bool are_on_nvlink(int gpu, int other);

// The GPU behind an ordinal, which is checked.
int gpu_of(int ordinal);
int gpu_of(Location location);
// The ordinal of a GPU, or -1 if it is hidden.
int ordinal_of(int gpu);

// The device attributes that calls honour.
enum Ability {
    SHARED_VMM = 103,
    RDMA_WITH_VMM = 110,
    READ_ONLY_PINS = 113,
    RDMA_FLUSH = 117,
    DMA_BUF = 124,
};

inline bool has(Ability ability) { return !settings().lacking.count(ability); }

// Fabric handles need an IMEX channel.
inline void check_handle_types(int types) {
    require((types & ~(HANDLE_TYPE_FD | HANDLE_TYPE_FABRIC)) == 0, NOT_SUPPORTED);
    require(!(types & HANDLE_TYPE_FABRIC) || settings().fabric, NOT_PERMITTED);
}

inline bool can_reach(int gpu, int other) { return gpu == other || settings().peer_access; }

}  // namespace sim
