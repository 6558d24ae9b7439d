// Plain device memory, managed memory and pinned host memory.

#include <sys/mman.h>

#include "capture.h"
#include "region.h"

namespace sim {
namespace {

constexpr unsigned REGISTER_READ_ONLY = 8;
// MADV_POPULATE_READ and MADV_POPULATE_WRITE, which older C libraries do not name.
constexpr int POPULATE_READ = 22, POPULATE_WRITE = 23;

Address allocate_for_cpu(Region::Kind kind, size_t size, unsigned flags) {
    Context& context = current_context();
    require(size > 0);
    auto region = std::make_shared<Region>(kind, size, context);
    region->host_flags = flags;
    return add_region(region);
}

// Faults the pages in as pinning does, which fails where they are missing or protected.
bool can_pin(Address address, size_t size, bool read_only) {
    Address start = address - address % getpagesize();
    void* page = reinterpret_cast<void*>(start);
    int advice = read_only ? POPULATE_READ : POPULATE_WRITE;
    bool kernel_populates = madvise(page, 0, advice) == 0;
    size += address - start;
    return (kernel_populates ? madvise(page, size, advice) : msync(page, size, MS_ASYNC)) == 0;
}

// Every GPU may be using pinned memory.
void release_host(const RegionRef& region) {
    drain_all();
    remove_region(region);
}

RegionRef host_region(Address address) {
    RegionRef region = find_region(address);
    require(region && region->is_host());
    return region;
}

}  // namespace

API(cuMemGetInfo_v2, (size_t* free, size_t* total), {
    int gpu = current_context().gpu;
    if (free) *free = free_memory(gpu);
    if (total) *total = settings().memory;
})

API(cuMemAlloc_v2, (Address* address, size_t size), {
    forbid_strict_captures();
    Context& context = current_context();
    require(address && size > 0);
    auto backing = Backing::create(context.gpu, size);
    *address = add_region(std::make_shared<Region>(Region::DEVICE, backing, &context));
})

API(cuMemAllocManaged, (Address* address, size_t size, unsigned flags), {
    forbid_strict_captures();
    require(address && (flags == 1 || flags == 2));
    *address = allocate_for_cpu(Region::MANAGED, size, 0);
})

TRACED_API(cuMemFree_v2, (Address address), (address), {
    forbid_strict_captures();
    Context& context = live_context();
    if (address == 0) return;
    RegionRef region = region_at(address);
    auto kind = region->kind;
    require(kind == Region::DEVICE || kind == Region::MANAGED || kind == Region::POOLED);
    if (region->context) drain(*region->context);
    remove_region(region);
    context.check();
})

API(cuMemHostAlloc, (Address* address, size_t size, unsigned flags), {
    forbid_strict_captures();
    require(address && flags < 8);
    *address = allocate_for_cpu(Region::PINNED, size, flags);
})

API(cuMemAllocHost_v2, (Address* address, size_t size), {
    forbid_strict_captures();
    require(address);
    *address = allocate_for_cpu(Region::PINNED, size, 0);
})

TRACED_API(cuMemFreeHost, (Address address), (address), {
    forbid_strict_captures();
    live_context();
    if (address == 0) return;
    RegionRef region = region_at(address);
    require(region->kind == Region::PINNED);
    release_host(region);
})

API(cuMemHostRegister_v2, (Address address, size_t size, unsigned flags), {
    forbid_strict_captures();
    Context& context = current_context();
    require(address && address + size > address && flags < 16 && !is_device_address(address));
    auto region = std::make_shared<Region>(Region::REGISTERED, size, context, address);
    region->host_flags = flags;
    region->read_only = flags & REGISTER_READ_ONLY;
    require(!region->read_only || has(READ_ONLY_PINS), NOT_SUPPORTED);
    require(can_pin(address, size, region->read_only));
    add_region(region, HOST_MEMORY_ALREADY_REGISTERED);
})

TRACED_API(cuMemHostUnregister, (Address address), (address), {
    forbid_strict_captures();
    live_context();
    RegionRef region = region_at(address, HOST_MEMORY_NOT_REGISTERED);
    require(region->kind == Region::REGISTERED);
    release_host(region);
})

API(cuMemHostGetDevicePointer_v2, (Address* device, Address host, unsigned flags), {
    current_context();
    require(flags == 0);
    host_region(host);
    deref(device) = host;
})

API(cuMemHostGetFlags, (unsigned* flags, Address host), {
    current_context();
    deref(flags) = host_region(host)->host_flags;
})

}  // namespace sim
