#include "gpu/backend.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cctype>
#include <cstring>
#include <deque>
#include <fstream>

#include "gpu/pinning.h"
#include "lib/base/error.h"

namespace offstep::gpu {
namespace {

using device::Direction;

CUdeviceptr on_device(const std::byte* pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

// What the driver knows of an address. All zero for memory that it has never heard of.
struct PointerFacts {
  unsigned memory_type = 0;
  int ordinal = 0;
  std::size_t bytes_to_end = 0;  // of its allocation
};

PointerFacts look_up(const Context& context, const std::byte* pointer) {
  PointerFacts facts;
  CUdeviceptr start = 0;
  std::size_t bytes = 0;
  std::array questions = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                          CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  std::array<void*, 4> answers = {&facts.memory_type, &facts.ordinal, &start, &bytes};
  context.must("look up a pointer", &Driver::cuPointerGetAttributes,
               static_cast<unsigned>(questions.size()), questions.data(), answers.data(),
               on_device(pointer));
  if (start + bytes > on_device(pointer)) facts.bytes_to_end = start + bytes - on_device(pointer);
  return facts;
}

// A CUDA event that is waited for by sleeping, since spinning would take a core from the workers.
class CudaEvent final : public device::Event {
 public:
  explicit CudaEvent(const Context& context, unsigned flags = CU_EVENT_DISABLE_TIMING)
      : context_(context) {
    context.must("make an event", &Driver::cuEventCreate, &handle_, CU_EVENT_BLOCKING_SYNC | flags);
  }
  ~CudaEvent() override { context_.attempt(&Driver::cuEventDestroy, handle_); }

  void record_on_caller(void* stream) override {
    context_.must("mark the caller's stream (is it this GPU's?)", &Driver::cuEventRecord, handle_,
                  static_cast<CUstream>(stream));
  }

  void synchronize() override {
    context_.must("finish a copy, or the work before it", &Driver::cuEventSynchronize, handle_);
  }

  bool is_reached() override {
    const CUresult result = context_.attempt(&Driver::cuEventQuery, handle_);
    if (result == CUDA_ERROR_NOT_READY) return false;
    context_.check(result, "finish a collective, or the work before it");
    return true;
  }

  void hold_caller(void* stream) override {
    context_.must("order the caller's stream (is it this GPU's?)", &Driver::cuStreamWaitEvent,
                  static_cast<CUstream>(stream), handle_, 0U);
  }

  static CUevent handle(Event& event) { return static_cast<CudaEvent&>(event).handle_; }

 private:
  const Context& context_;
  CUevent handle_ = nullptr;
};

class CudaStopwatch final : public device::Stopwatch {
 public:
  explicit CudaStopwatch(const Context& context)
      : context_(context), start_(context, CU_EVENT_DEFAULT), stop_(context, CU_EVENT_DEFAULT) {}

  void start(void* stream) override { start_.record_on_caller(stream); }
  void stop(void* stream) override { stop_.record_on_caller(stream); }

  std::optional<double> seconds() override {
    if (!stop_.is_reached()) return std::nullopt;
    float milliseconds = 0;
    context_.must("time a wait", &Driver::event_elapsed_time, &milliseconds,
                  CudaEvent::handle(start_), CudaEvent::handle(stop_));
    return milliseconds / 1e3;
  }

 private:
  const Context& context_;
  CudaEvent start_, stop_;
};

// A CUDA stream that copies in one direction, whether or not the host memory is pinned.
class CudaStream final : public device::Stream {
 public:
  CudaStream(const Context& context, const Pinning& pinning, Direction direction)
      : context_(context),
        pinning_(pinning),
        to_host_(direction == Direction::to_host),
        within_(direction == Direction::within) {
    if (!within_) {
      // Taken now, before any large pinning, which may use up all that the system allows.
      void* memory = nullptr;
      CUresult result = context.attempt(&Driver::cuMemHostAlloc, &memory, bounce_bytes_, 0U);
      if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        bounce_bytes_ = std::size_t{64} << 10;
        result = context.attempt(&Driver::cuMemHostAlloc, &memory, bounce_bytes_, 0U);
      }
      context.check(result, "pin even 64 KiB of host memory (does the system limit that?)");
      bounce_ = {memory,
                 [&context](void* taken) { context.attempt(&Driver::cuMemFreeHost, taken); }};
    }
    context.must("make a stream", &Driver::cuStreamCreate, &handle_, CU_STREAM_NON_BLOCKING);
  }

  ~CudaStream() override {
    context_.attempt(&Driver::cuStreamSynchronize, handle_);
    context_.attempt(&Driver::cuStreamDestroy, handle_);
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override {
    if (within_) {
      return context_.must("copy within its memory", &Driver::cuMemcpyDtoDAsync, on_device(to),
                           on_device(from), bytes, handle_);
    }
    for (std::size_t done = 0; done < bytes;) {
      // Neighbouring tensors may lie in two allocations, which one copy must not span.
      const std::size_t room = look_up(context_, (to_host_ ? from : to) + done).bytes_to_end;
      std::size_t length = room > 0 ? std::min(room, bytes - done) : bytes - done;
      if (const std::size_t pinned = pinning_.bytes_pinned_at((to_host_ ? to : from) + done)) {
        length = std::min(length, pinned);
        copy_pinned(to + done, from + done, length);
      } else {
        length = std::min(length, bounce_bytes_);
        copy_unpinned(to + done, from + done, length);
      }
      done += length;
    }
  }

  void zero(std::byte* memory, std::size_t bytes) override {
    context_.must("clear memory", &Driver::cuMemsetD8Async, on_device(memory), 0, bytes, handle_);
  }

  void* handle() override { return handle_; }

  void record(device::Event& event) override {
    context_.must("mark a copy stream", &Driver::cuEventRecord, CudaEvent::handle(event), handle_);
  }

  void wait(device::Event& event) override {
    context_.must("order a copy", &Driver::cuStreamWaitEvent, handle_, CudaEvent::handle(event),
                  0U);
  }

  void synchronize() override {
    context_.must("finish its copies", &Driver::cuStreamSynchronize, handle_);
  }

 private:
  // A memcpy to or from the bounce buffer, which the stream runs as a host function.
  struct HostMove {
    std::byte* to;
    const std::byte* from;
    std::size_t bytes;
    std::atomic<bool> done = false;

    HostMove(std::byte* to, const std::byte* from, std::size_t bytes)
        : to(to), from(from), bytes(bytes) {}

    static void CUDA_CB run(void* self) {
      auto& move = *static_cast<HostMove*>(self);
      std::memcpy(move.to, move.from, move.bytes);
      move.done = true;
    }
  };

  void copy_pinned(std::byte* to, const std::byte* from, std::size_t bytes) {
    if (to_host_) {
      context_.must("copy to the host", &Driver::cuMemcpyDtoHAsync, to, on_device(from), bytes,
                    handle_);
    } else {
      context_.must("copy from the host", &Driver::cuMemcpyHtoDAsync, on_device(to), from, bytes,
                    handle_);
    }
  }

  // Goes through one pinned buffer. The stream's order keeps its uses apart.
  void copy_unpinned(std::byte* to, const std::byte* from, std::size_t bytes) {
    auto* bounce = static_cast<std::byte*>(bounce_.get());
    if (to_host_) {
      copy_pinned(bounce, from, bytes);
      move_on_host(to, bounce, bytes);
    } else {
      move_on_host(bounce, from, bytes);
      copy_pinned(to, bounce, bytes);
    }
  }

  // The stream owns the arguments, because a host function never runs after a context error.
  void move_on_host(std::byte* to, const std::byte* from, std::size_t bytes) {
    while (!moves_.empty() && moves_.front().done) moves_.pop_front();
    context_.must("queue a host copy", &Driver::cuLaunchHostFunc, handle_, HostMove::run,
                  &moves_.emplace_back(to, from, bytes));
  }

  const Context& context_;
  const Pinning& pinning_;
  bool to_host_, within_;
  CUstream handle_ = nullptr;
  std::shared_ptr<void> bounce_;  // pinned; copies of memory that is not go through it
  std::size_t bounce_bytes_ = std::size_t{4} << 20;
  std::deque<HostMove> moves_;
};

// The backend for one NVIDIA GPU.
class CudaDevice final : public device::Device {
 public:
  explicit CudaDevice(int ordinal) : context_(ordinal) {}

  std::unique_ptr<device::Stream> make_stream(device::Direction direction) override {
    return std::make_unique<CudaStream>(context_, pinning_, direction);
  }

  std::unique_ptr<device::Event> make_event() override {
    return std::make_unique<CudaEvent>(context_);
  }

  std::unique_ptr<device::Stopwatch> make_stopwatch() override {
    return std::make_unique<CudaStopwatch>(context_);
  }

  device::Buffer allocate(std::size_t bytes) override {
    CUdeviceptr address = 0;
    context_.must(
        "allocate memory (a pager's budget, or collectives' bucket_bytes, may be too large)",
        &Driver::cuMemAlloc, &address, bytes);
    return {std::bit_cast<std::byte*>(address),
            [this, address](std::byte*) { context_.attempt(&Driver::cuMemFree, address); }};
  }

  std::unique_ptr<device::Pin> pin(std::span<std::byte> memory) override {
    return pinning_.pin(memory);
  }

  std::unique_ptr<device::Pin> pin_as_one(std::span<std::byte> memory) override {
    return pinning_.pin_as_one(memory);
  }

  std::int64_t bytes_pinned_at(const std::byte* memory) const override {
    return static_cast<std::int64_t>(pinning_.bytes_pinned_at(memory));
  }

  void require_not_capturing(void* caller_stream) override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUresult result = context_.attempt(&Driver::cuStreamIsCapturing,
                                             static_cast<CUstream>(caller_stream), &status);
    // The null stream answers so while a stream that is ordered with it captures.
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE) {
      fail(Fault::invalid_state, "your stream on GPU ", context_.ordinal(),
           " is capturing a CUDA graph, which cannot replay work on the host. Nothing has changed: "
           "call offstep outside the capture");
    }
    context_.check(result, "look at the caller's stream (is it this GPU's?)");
  }

  const char* fault_in(const std::byte* memory, std::size_t bytes) override {
    const PointerFacts first = look_up(context_, memory);
    if (first.memory_type != CU_MEMORYTYPE_DEVICE) return "it is not GPU memory";
    if (first.ordinal != context_.ordinal()) return "it is on another GPU";
    // For memory mapped in pieces, as by PyTorch's expandable segments, this is the whole range.
    if (first.bytes_to_end > 0 && bytes > first.bytes_to_end)
      return "its allocation ends before the tensor does";
    return nullptr;
  }

  std::optional<std::int64_t> memory_bytes() const override {
    std::size_t bytes = 0;
    context_.check(context_.driver().cuDeviceTotalMem(&bytes, context_.device()), "give its size");
    return static_cast<std::int64_t>(bytes);
  }

  std::optional<int> numa_node() const override {
    std::array<char, 32> bus_id{};
    if (context_.driver().cuDeviceGetPCIBusId(bus_id.data(), static_cast<int>(bus_id.size()) - 1,
                                              context_.device()) != CUDA_SUCCESS) {
      return std::nullopt;
    }
    for (char& letter : bus_id) letter = static_cast<char>(std::tolower(letter));
    int node = -1;
    std::ifstream(std::string("/sys/bus/pci/devices/") + bus_id.data() + "/numa_node") >> node;
    return node >= 0 ? std::optional(node) : std::nullopt;
  }

 private:
  Context context_;
  Pinning pinning_{context_};
};

}  // namespace

std::unique_ptr<device::Device> open_cuda(int ordinal) {
  return std::make_unique<CudaDevice>(ordinal);
}

}  // namespace offstep::gpu
