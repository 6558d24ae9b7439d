// The calls of NVML that list the GPUs and tell where their links lead. It sees hidden GPUs too.

#include <cstring>

#include "settings.h"

namespace sim {
namespace {

constexpr Status NVML_UNINITIALIZED{1}, NVML_INVALID_ARGUMENT{2}, NVML_NOT_SUPPORTED{3},
    NVML_NOT_FOUND{6};

struct NvmlPciInfo {
    char legacy_bus_id[16];
    unsigned domain, bus, device, ids[2];
    char bus_id[32];
};

struct NvmlField {
    unsigned field, scope;
    int64_t times[2];
    unsigned value_type, status;
    unsigned value, rest_of_union;
};

std::atomic<int> nvml_users{0};

// A handle is the GPU's number and 1.
int nvml_gpu(intptr_t handle) {
    require(nvml_users > 0, NVML_UNINITIALIZED);
    require(handle > 0 && handle <= settings().gpus, NVML_INVALID_ARGUMENT);
    return handle - 1;
}

// Each entry of the settings is two links, since a real GPU has several to each end.
std::vector<NvLink> nvml_links(intptr_t handle) {
    std::vector<NvLink> links;
    int gpu = nvml_gpu(handle);
    for (NvLink link : settings().nvlinks) {
        link.mb_s /= 2;
        if (link.from == gpu && link.to != NvLink::CPU) links.insert(links.end(), 2, link);
    }
    return links;
}

NvLink nvml_link(intptr_t handle, unsigned link) {
    std::vector<NvLink> links = nvml_links(handle);
    require(!links.empty(), NVML_NOT_SUPPORTED);
    require(link < links.size(), NVML_INVALID_ARGUMENT);
    return links[link];
}

// 0 for a field that is not supported.
unsigned nvml_field(intptr_t handle, unsigned field, unsigned scope) {
    std::vector<NvLink> links = nvml_links(handle);
    unsigned common = links.empty() ? 0 : links[0].mb_s, c2c = 0;
    for (const NvLink& link : links) common = link.mb_s == common ? common : 0;
    for (const NvLink& link : settings().nvlinks) {
        if (link.from == nvml_gpu(handle) && link.to == NvLink::CPU) c2c += link.mb_s;
    }
    switch (field) {
    case 90: return common;                                         // NVLINK_SPEED_MBPS_COMMON
    case 164: return scope < links.size() ? links[scope].mb_s : 0;  // NVLINK_GET_SPEED
    case 170: return c2c ? 10 : 0;                                  // C2C_LINK_COUNT
    case 172: return c2c / 10;                                      // C2C_LINK_GET_MAX_BW
    default: return 0;
    }
}

}  // namespace

EARLY_API(nvmlInitWithFlags, (unsigned), { nvml_users++; })

EARLY_API(nvmlShutdown, (), {
    require(nvml_users > 0, NVML_UNINITIALIZED);
    nvml_users--;
})

EARLY_API(nvmlDeviceGetHandleByPciBusId_v2, (const char* name, intptr_t* handle), {
    require(nvml_users > 0, NVML_UNINITIALIZED);
    int gpu = 0;
    while (gpu < settings().gpus && strcasecmp(pci_of(gpu).text().c_str(), name) != 0) gpu++;
    require(gpu < settings().gpus, NVML_NOT_FOUND);
    *handle = gpu + 1;
})

EARLY_API(nvmlDeviceGetCount_v2, (unsigned* count), {
    require(nvml_users > 0, NVML_UNINITIALIZED);
    *count = settings().gpus;
})

EARLY_API(nvmlDeviceGetHandleByIndex_v2, (unsigned index, intptr_t* handle), {
    *handle = nvml_gpu(index + 1) + 1;
})

// It states no model.
EARLY_API(nvmlDeviceGetPciInfo_v3, (intptr_t handle, NvmlPciInfo* info), {
    Pci pci = pci_of(nvml_gpu(handle));
    *info = {{}, pci.domain, pci.bus, pci.device, {0x10de}, {}};
})

EARLY_API(nvmlDeviceGetNvLinkState, (intptr_t handle, unsigned link, unsigned* active), {
    nvml_link(handle, link);
    *active = 1;
})

EARLY_API(nvmlDeviceGetNvLinkRemoteDeviceType, (intptr_t handle, unsigned link, unsigned* type), {
    *type = nvml_link(handle, link).to == NvLink::SWITCH ? 2 : 0;
})

EARLY_API(nvmlDeviceGetNvLinkRemotePciInfo_v2,
          (intptr_t handle, unsigned link, NvmlPciInfo* info), {
    int to = nvml_link(handle, link).to;
    require(to != NvLink::SWITCH, NVML_NOT_SUPPORTED);
    Pci pci = pci_of(to);
    *info = {{}, pci.domain, pci.bus, pci.device, {}, {}};
})

EARLY_API(nvmlDeviceGetFieldValues, (intptr_t handle, int count, NvmlField* fields), {
    for (NvmlField* it = fields; it < fields + count; it++) {
        it->value = nvml_field(handle, it->field, it->scope);
        it->value_type = 1;  // UNSIGNED_INT
        it->rest_of_union = 0xcdcdcdcd;
        it->status = it->value ? SUCCESS : NVML_NOT_SUPPORTED;
    }
})

}  // namespace sim
