#include "cupti.h"

#include "context.h"

namespace sim {
namespace {

enum CuptiResult { CUPTI_SUCCESS, INVALID_PARAMETER, MULTIPLE_SUBSCRIBERS = 39, FAILED = 999 };
enum Domain : uint32_t { DRIVER_DOMAIN = 1, RESOURCE_DOMAIN = 3, STATE_DOMAIN = 6, DOMAINS };

constexpr uint32_t MAX_IDS = 128, CONTEXT_ENDS = 2;

using Callback = void (*)(void* data, uint32_t domain, uint32_t id, const void* details);

struct CallbackData {
    int site;
    const char* function;
    const void* arguments;
    const int* status;
    const char* kernel;
    Context* context;
};

// Filled while the library loads. Id 0 is invalid.
const char* traced_names[MAX_IDS] = {"INVALID"};
uint32_t traced_count = 1;

std::atomic<Callback> subscriber{nullptr};
std::atomic<void*> subscriber_data{nullptr};
std::atomic<bool> enabled[DOMAINS][MAX_IDS];

void notify(Domain domain, uint32_t id, const void* details) {
    Callback callback = subscriber;
    if (callback && enabled[domain][id]) callback(subscriber_data, domain, id, details);
}

}  // namespace

uint32_t add_traced_call(const char* name) {
    traced_names[traced_count] = name;
    return traced_count++;
}

void trace_end_of(Context& context) {
    Context* details[3] = {&context};
    notify(RESOURCE_DOMAIN, CONTEXT_ENDS, details);
}

void Trace::report(const int* status) {
    CallbackData data{status != nullptr, traced_names[id_], &record_, status, "", top_context()};
    notify(DRIVER_DOMAIN, id_, &data);
}

EXPORT int cuptiSubscribe(void** handle, Callback callback, void* data) {
    if (!handle || !callback) return INVALID_PARAMETER;
    Callback nobody = nullptr;
    if (!subscriber.compare_exchange_strong(nobody, callback)) return MULTIPLE_SUBSCRIBERS;
    subscriber_data = data;
    *handle = &subscriber;
    return CUPTI_SUCCESS;
}

EXPORT int cuptiUnsubscribe(void* handle) {
    if (handle != &subscriber || !subscriber) return INVALID_PARAMETER;
    for (auto& domain : enabled) {
        for (auto& flag : domain) flag = false;
    }
    subscriber = nullptr;
    return CUPTI_SUCCESS;
}

EXPORT int cuptiEnableCallback(uint32_t enable, void* handle, uint32_t domain, uint32_t id) {
    if (handle != &subscriber || domain >= DOMAINS || id >= MAX_IDS) return INVALID_PARAMETER;
    enabled[domain][id] = enable;
    return CUPTI_SUCCESS;
}

EXPORT int cuptiGetCallbackName(uint32_t domain, uint32_t id, const char** name) {
    // CUPTI 13.5 names no call unless it has been able to start.
    if (!subscriber) return FAILED;
    if (domain != DRIVER_DOMAIN || id >= traced_count) return INVALID_PARAMETER;
    *name = traced_names[id];
    return CUPTI_SUCCESS;
}

EXPORT int cuptiGetResultString(int, const char** text) {
    *text = "refused by the simulator";
    return CUPTI_SUCCESS;
}

}  // namespace sim
