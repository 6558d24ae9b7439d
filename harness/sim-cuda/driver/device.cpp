// What the GPUs say about themselves. Their abilities are an H100's, but for the size.

#include <cstdio>

#include "settings.h"

namespace sim {
namespace {

int device_attribute(int attribute, int gpu) {
    if (settings().lacking.count(attribute)) return 0;
    switch (attribute) {
    case 1:  // MAX_THREADS_PER_BLOCK
    case 2:  // MAX_BLOCK_DIM_X
    case 3:  // MAX_BLOCK_DIM_Y
        return 1024;
    case 4: return 64;         // MAX_BLOCK_DIM_Z
    case 5: return INT32_MAX;  // MAX_GRID_DIM_X
    case 6:                    // MAX_GRID_DIM_Y
    case 7:                    // MAX_GRID_DIM_Z
        return 65535;
    case 8: return 49152;      // MAX_SHARED_MEMORY_PER_BLOCK
    case 10: return 32;        // WARP_SIZE
    case 16: return 2;         // MULTIPROCESSOR_COUNT, small so that grids are
    case 38: return 50 * MIB;  // L2_CACHE_SIZE
    case 39: return 2048;      // MAX_THREADS_PER_MULTIPROCESSOR
    case 40: return 3;         // ASYNC_ENGINE_COUNT
    case 75: return 9;         // COMPUTE_CAPABILITY_MAJOR
    case 106: return 32;       // MAX_BLOCKS_PER_MULTIPROCESSOR
    case 33: return pci_of(gpu).bus;     // PCI_BUS_ID
    case 34: return pci_of(gpu).device;  // PCI_DEVICE_ID
    case 50: return pci_of(gpu).domain;  // PCI_DOMAIN_ID
    case 119:  // MEMPOOL_SUPPORTED_HANDLE_TYPES
        return HANDLE_TYPE_FD | (settings().fabric ? HANDLE_TYPE_FABRIC : 0);
    case 128: return settings().fabric != 0;  // HANDLE_TYPE_FABRIC_SUPPORTED
    case 98: return settings().flush;      // CAN_FLUSH_REMOTE_WRITES
    case 122: return settings().words_64;  // CAN_USE_64_BIT_STREAM_MEM_OPS
    case 123: return settings().wait_nor;  // CAN_USE_STREAM_WAIT_VALUE_NOR
    case 118: return 100;  // GPU_DIRECT_RDMA_WRITES_ORDERING, for the owner
    case 19:   // CAN_MAP_HOST_MEMORY
    case 31:   // CONCURRENT_KERNELS
    case 41:   // UNIFIED_ADDRESSING
    case 78:   // STREAM_PRIORITIES_SUPPORTED
    case 83:   // MANAGED_MEMORY
    case 89:   // CONCURRENT_MANAGED_ACCESS
    case 91:   // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
    case 99:   // HOST_REGISTER_SUPPORTED
    case 102:  // VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    case 103:  // HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
    case 110:  // GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
    case 113:  // READ_ONLY_HOST_REGISTER_SUPPORTED
    case 115:  // MEMORY_POOLS_SUPPORTED
    case 117:  // GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS, by the host
    case 124:  // DMA_BUF_SUPPORTED
        return 1;
    default: require(attribute > 0 && attribute < 148); return 0;
    }
}

}  // namespace

API(cuDeviceGetCount, (int* count), { deref(count) = settings().visible.size(); })

API(cuDeviceGet, (int* device, int ordinal), {
    gpu_of(ordinal);
    deref(device) = ordinal;
})

API(cuDeviceGetName, (char* name, int size, int device), {
    require(name && size > 0);
    snprintf(name, size, "Simulated GPU %d", gpu_of(device));
})

API(cuDeviceGetPCIBusId, (char* id, int size, int device), {
    require(id && size > 0);
    snprintf(id, size, "%s", pci_of(gpu_of(device)).text().c_str());
})

API(cuDeviceGetUuid, (Uuid* uuid, int device), { deref(uuid) = uuid_of(gpu_of(device)); })
API(cuDeviceGetUuid_v2, (Uuid* uuid, int device), { deref(uuid) = uuid_of(gpu_of(device)); })

API(cuDeviceTotalMem_v2, (size_t* bytes, int device), {
    gpu_of(device);
    deref(bytes) = settings().memory;
})

API(cuDeviceGetAttribute, (int* value, int attribute, int device), {
    deref(value) = device_attribute(attribute, gpu_of(device));
})

API(cuDeviceGetP2PAttribute, (int* value, int attribute, int device, int peer), {
    require(gpu_of(device) != gpu_of(peer), INVALID_DEVICE);
    // ACCESS_SUPPORTED and NATIVE_ATOMIC_SUPPORTED
    require(attribute == 2 || attribute == 3, NOT_SUPPORTED);
    bool on_nvlink = settings().peer_atomics || are_on_nvlink(gpu_of(device), gpu_of(peer));
    deref(value) = settings().peer_access && (attribute == 2 || on_nvlink);
})

API(cuDeviceCanAccessPeer, (int* can, int device, int peer), {
    deref(can) = gpu_of(device) != gpu_of(peer) && settings().peer_access;
})

}  // namespace sim
