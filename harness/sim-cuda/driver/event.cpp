// An event is a place in a stream.

#include <chrono>

#include "stream.h"

namespace sim {
namespace {

using Clock = std::chrono::steady_clock;

constexpr unsigned DISABLE_TIMING = 2;

struct Record {
    std::shared_ptr<Stream> stream;
    uint64_t place = 0;
    std::shared_ptr<Clock::time_point> time;

    bool reached() const { return !stream || stream->reached(place); }
    void wait() const {
        if (stream) stream->wait(place);
    }
};

struct Event {
    Event(Context& context, unsigned flags) : owner(context), flags(flags) {}

    Record latest() {
        Lock lock(mutex);
        return record;
    }

    const Owner owner;
    const unsigned flags;
    std::mutex mutex;
    Record record;
};

auto& event_handles = immortal<Handles<Event>>();

std::shared_ptr<Event> find_event(uint64_t handle) {
    auto event = event_handles.get(handle);
    event->owner.check_alive();
    return event;
}

float elapsed_ms(uint64_t start, uint64_t end) {
    Record first = find_event(start)->latest(), last = find_event(end)->latest();
    require(first.time && last.time, INVALID_HANDLE);
    require(first.reached() && last.reached(), NOT_READY);
    return std::chrono::duration<float, std::milli>(*last.time - *first.time).count();
}

}  // namespace

API(cuEventCreate, (uint64_t* handle, unsigned flags), {
    require(handle && flags < 8);
    *handle = event_handles.add(std::make_shared<Event>(current_context(), flags));
})

API(cuEventDestroy_v2, (uint64_t handle), { event_handles.take(handle)->owner.check_alive(); })

API(cuEventRecord, (uint64_t handle, uint64_t stream), {
    auto event = find_event(handle);
    Record record;
    record.stream = find_stream(stream);
    require(record.stream->owner.id == event->owner.id, INVALID_HANDLE);
    if (!(event->flags & DISABLE_TIMING)) record.time = std::make_shared<Clock::time_point>();
    record.place = record.stream->submit([time = record.time] {
        if (time) *time = Clock::now();
    });
    Lock lock(event->mutex);
    event->record = record;
})

API(cuEventQuery, (uint64_t handle), {
    auto event = find_event(handle);
    bool ready = event->latest().reached();
    event->owner.context->check();
    return readiness(ready);
})

API(cuEventSynchronize, (uint64_t handle), {
    auto event = find_event(handle);
    event->latest().wait();
    event->owner.context->check();
})

API(cuStreamWaitEvent, (uint64_t stream, uint64_t handle, unsigned flags), {
    require(flags == 0);
    find_stream(stream)->submit([record = find_event(handle)->latest()] { record.wait(); });
})

API(cuEventElapsedTime, (float* ms, uint64_t start, uint64_t end), {
    deref(ms) = elapsed_ms(start, end);
})

API(cuEventElapsedTime_v2, (float* ms, uint64_t start, uint64_t end), {
    deref(ms) = elapsed_ms(start, end);
})

}  // namespace sim
