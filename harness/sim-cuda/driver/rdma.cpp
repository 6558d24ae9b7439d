// What network adapters use. The simulated adapter itself is libfabric's test double.

#include <sys/mman.h>
#include <unistd.h>

#include "region.h"

namespace sim {
namespace {

std::atomic<void (*)()> on_rdma_flush{nullptr};

}  // namespace

// An adapter that holds writes back lands them in this function.
EXPORT void simCudaOnRdmaFlush(void (*land)()) { on_rdma_flush = land; }

API(cuFlushGPUDirectRDMAWrites, (int target, int scope), {
    current_context();
    require(target == 0 && (scope == 100 || scope == 200));
    require(has(RDMA_FLUSH), NOT_SUPPORTED);
    if (auto land = on_rdma_flush.load()) land();
})

// The descriptor has the range's size, and none of its bytes.
API(cuMemGetHandleForAddressRange,
    (int* fd, Address address, size_t size, int type, uint64_t flags), {
    current_context();
    size_t page = getpagesize();
    RegionRef region = find_region(address);
    require(region && region->backing && size && address % page == 0 && size % page == 0);
    require(type == 1 && flags == 0);
    require(has(DMA_BUF), NOT_SUPPORTED);
    deref(fd) = memfd_create("dmabuf", MFD_CLOEXEC);
    require(*fd >= 0 && ftruncate(*fd, size) == 0, OPERATING_SYSTEM);
})

}  // namespace sim
