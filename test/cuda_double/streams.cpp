// Streams, each a thread with seeded random delays, and events.
#include <algorithm>
#include <utility>

#include "test/cuda_double/state.h"

using cuda_double::Call;
using cuda_double::Clock;
using cuda_double::driver_call;
using cuda_double::Lock;
using cuda_double::Operation;
using cuda_double::releasing_call;
using cuda_double::state;

CUstream_st::CUstream_st(CUcontext context, std::uint64_t number)
    : context(context), number_(number), thread_([this] { run(); }) {}

CUstream_st::~CUstream_st() {
  {
    const Lock lock(state().mutex);
    closing_ = true;
    wake_.notify_one();
  }
  thread_.join();
}

void CUstream_st::push(Operation operation) {
  if (capture) return capture->operations.push_back(std::move(operation));
  ++unfinished_;
  operation.queued_at = Clock::now();
  for (const auto& region : operation.uses) ++region->copies_in_flight;
  queue_.push_back(std::move(operation));
  wake_.notify_one();
}

void CUstream_st::drain(Lock& lock) {
  if (is_idle()) return;
  const cuda_double::Mark mark = cuda_double::make_mark();
  push({.reaches = mark});
  state().progress.wait(lock, [&] { return *mark; });
}

std::chrono::microseconds CUstream_st::next_delay() {
  const cuda_double::Settings& settings = state().settings;
  if (std::exchange(seed_, settings.seed) != settings.seed) {
    random_.seed(settings.seed * 1000 + number_);
  }
  return std::chrono::microseconds(random_() % (settings.most_delay_microseconds + 1));
}

void CUstream_st::run() {
  Lock lock(state().mutex);
  Clock::time_point busy_until = Clock::now();
  while (true) {
    wake_.wait(lock, [&] { return closing_ || !queue_.empty(); });
    if (queue_.empty()) return;
    const Operation operation = std::move(queue_.front());
    queue_.pop_front();
    if (operation.awaits) state().progress.wait(lock, [&] { return *operation.awaits; });
    // Work starts as soon as it could have, however late this thread woke.
    busy_until = std::max(busy_until, operation.queued_at);
    if (operation.awaits) busy_until = std::max(busy_until, operation.awaits->value_or(busy_until));

    if (operation.work && !context->lost) {
      const auto delay = next_delay();
      lock.unlock();
      std::this_thread::sleep_for(delay);
      busy_until += Clock::duration_of(operation.seconds);
      Clock::sleep_until(busy_until);
      if (operation.crossing.bytes > 0) {
        cuda_double::cross_link(context->ordinal, operation.crossing);
        busy_until = Clock::now();
      }
      operation.work();  // last, so that whoever does not wait for a slow copy misses all of it
      lock.lock();
    }
    for (const auto& region : operation.uses) --region->copies_in_flight;
    --unfinished_;
    if (operation.reaches) {
      *operation.reaches = Clock::now();
      state().progress.notify_all();
    }
  }
}

namespace cuda_double {
namespace {

std::shared_ptr<CUstream_st> make_stream(CUcontext context) {
  return std::make_shared<CUstream_st>(context, state().streams_made++);
}

}  // namespace

CUstream_st& Call::stream(CUstream handle) const {
  CUcontext current = context();
  if (handle == nullptr) {
    if (!current->null_stream) current->null_stream = make_stream(current);
    return *current->null_stream;
  }
  if (handle == CU_STREAM_PER_THREAD) {
    auto& own = current->per_thread_streams[std::this_thread::get_id()];
    if (!own) own = make_stream(current);
    return *own;
  }
  require(state().streams.contains(handle), "not a live stream");
  require(handle->context == current, "the stream belongs to another context");
  return *handle;
}

CUevent_st& Call::event(CUevent handle) const {
  require(state().events.contains(handle), "not a live event");
  require(handle->context == context(), "the event belongs to another context");
  return *handle;
}

}  // namespace cuda_double

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's
CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  return driver_call("cuStreamCreate", [&](Call& call) {
    call.require(flags == CU_STREAM_NON_BLOCKING, "the stream would wait for the null stream");
    auto stream = cuda_double::make_stream(call.context());
    *handle = stream.get();
    state().streams[*handle] = std::move(stream);
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return releasing_call("cuStreamDestroy", [&](Call& call) {
    call.stream(handle);
    const auto stream = state().streams.extract(handle);
    call.lock.unlock();
  });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return releasing_call("cuStreamSynchronize", [&](Call& call) {
    call.require_not_captured(call.stream(handle).capture);
    call.require_no_capture();
    call.stream(handle).drain(call.lock);
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return driver_call("cuStreamWaitEvent",
                     [&](Call& call) { call.wait(call.stream(stream), call.event(event)); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return driver_call("cuLaunchHostFunc", [&](Call& call) {
    call.stream(stream).push({.work = [=] {
      cuda_double::inside_host_function() = true;
      function(argument);
      cuda_double::inside_host_function() = false;
    }});
  });
}

CUresult cuEventCreate(CUevent* handle, unsigned flags) {
  return driver_call("cuEventCreate", [&](Call& call) {
    auto event = std::make_unique<CUevent_st>(
        CUevent_st{call.context(), (flags & CU_EVENT_BLOCKING_SYNC) != 0});
    *handle = event.get();
    state().events[*handle] = std::move(event);
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return releasing_call("cuEventDestroy",
                        [&](Call& call) { state().events.erase(&call.event(handle)); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return driver_call("cuEventRecord", [&](Call& call) {
    CUstream_st& target = call.stream(stream);
    call.record(call.event(event), target);
  });
}

CUresult cuEventQuery(CUevent handle) {
  return driver_call("cuEventQuery", [&](Call& call) {
    call.require_not_captured(call.event(handle).capture);
    call.require_no_capture();
    const cuda_double::Mark& mark = call.event(handle).mark;
    if (mark && !*mark) throw cuda_double::Refusal{CUDA_ERROR_NOT_READY};
  });
}

// Under its first name, whichever cuda.h gives it.
extern "C" CUresult event_elapsed_time(float* milliseconds, CUevent start,
                                       CUevent end) __asm__("cuEventElapsedTime");
CUresult event_elapsed_time(float* milliseconds, CUevent start, CUevent end) {
  return driver_call("cuEventElapsedTime", [&](Call& call) {
    const cuda_double::Mark &first = call.event(start).mark, &second = call.event(end).mark;
    call.require(first && second, "the event was never recorded");
    if (!first || !second || !*first || !*second) throw cuda_double::Refusal{CUDA_ERROR_NOT_READY};
    *milliseconds = std::chrono::duration<float, std::milli>(**second - **first).count();
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return driver_call("cuEventSynchronize", [&](Call& call) {
    const CUevent_st& event = call.event(handle);
    call.require(event.blocks, "waiting on this event would spin a core");
    call.require_not_captured(event.capture);
    call.require_no_capture();
    const cuda_double::Mark mark = event.mark;
    CUcontext context = event.context;
    if (mark) state().progress.wait(call.lock, [&] { return *mark || context->lost; });
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
