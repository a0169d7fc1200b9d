#include <array>
#include <condition_variable>
#include <cstdint>
#include <cstring>
#include <mutex>

#include "lib/base/numbers.h"
#include "lib/base/thread.h"
#include "lib/device/device.h"
#include "lib/host/slab.h"
#include "simd/kernels.h"

namespace offstep::device {
namespace {

class HostStream;

// The moment when a stream has done its first `count` operations. With no stream, it has passed.
struct HostEvent final : Event {
  void record_on_caller(void* /*stream*/) override { stream = nullptr; }
  void synchronize() override;
  bool is_reached() override;
  void hold_caller(void* /*stream*/) override { synchronize(); }

  HostStream* stream = nullptr;
  std::uint64_t count = 0;
};

// A stream whose copies are run by a thread of its own.
class HostStream final : public Stream {
 public:
  HostStream() : thread_(start_thread("offstep-copy", [this] { run(); })) {}

  ~HostStream() override {
    const std::lock_guard lock(mutex_);
    closing_ = true;
    work_.notify_one();
  }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override {
    push({to, from, bytes, {}});
  }

  void zero(std::byte* on_device, std::size_t bytes) override {
    synchronize();
    std::memset(on_device, 0, bytes);
  }

  void record(Event& event) override {
    static_cast<HostEvent&>(event).stream = this;
    static_cast<HostEvent&>(event).count = queued();
  }

  void wait(Event& event) override {
    const auto& after = static_cast<HostEvent&>(event);
    if (after.stream != nullptr) push({nullptr, nullptr, 0, after});
  }

  void synchronize() override { reach(queued()); }

  void* handle() override { return nullptr; }

  bool has_reached(std::uint64_t count) {
    const std::lock_guard lock(mutex_);
    return done_ >= count;
  }

  void reach(std::uint64_t count) {
    std::unique_lock lock(mutex_);
    progress_.wait(lock, [&] { return done_ >= count; });
  }

 private:
  // A copy, or a wait for an event.
  struct Operation {
    std::byte* to;
    const std::byte* from;
    std::size_t bytes;
    HostEvent after;
  };

  std::uint64_t queued() {
    const std::lock_guard lock(mutex_);
    return queued_;
  }

  void push(const Operation& operation) {
    std::unique_lock lock(mutex_);
    progress_.wait(lock, [&] { return queued_ - done_ < ring_.size(); });
    ring_[queued_++ % ring_.size()] = operation;
    work_.notify_one();
  }

  void run() {
    std::unique_lock lock(mutex_);
    while (true) {
      work_.wait(lock, [&] { return closing_ || done_ < queued_; });
      if (done_ == queued_) return;
      Operation operation = ring_[done_ % ring_.size()];
      lock.unlock();
      operation.after.synchronize();
      if (operation.bytes >= kFarBytes) {
        target_.copy_far(operation.to, operation.from, operation.bytes);
      } else if (operation.bytes > 0) {
        std::memcpy(operation.to, operation.from, operation.bytes);
      }
      lock.lock();
      ++done_;
      progress_.notify_all();
    }
  }

  // A copy this long would have left the caches before it is read.
  static constexpr std::size_t kFarBytes = 1 << 20;

  simd::Target target_ = simd::choose_target("");
  std::mutex mutex_;
  std::condition_variable work_, progress_;
  std::array<Operation, 1024> ring_{};
  std::uint64_t queued_ = 0, done_ = 0;
  bool closing_ = false;
  std::jthread thread_;
};

void HostEvent::synchronize() {
  if (stream != nullptr) stream->reach(count);
}

bool HostEvent::is_reached() {
  return stream == nullptr || stream->has_reached(count);
}

// A stream that works at once on the calling thread, which is where host collectives are started.
class InlineStream final : public Stream {
 public:
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void zero(std::byte* on_device, std::size_t bytes) override { std::memset(on_device, 0, bytes); }
  void record(Event& event) override { event.record_on_caller(nullptr); }
  void wait(Event& event) override { event.synchronize(); }
  void synchronize() override {}
  void* handle() override { return nullptr; }
};

class HostStopwatch final : public Stopwatch {
 public:
  void start(void* /*stream*/) override { start_ = now_seconds(); }
  void stop(void* /*stream*/) override { stop_ = now_seconds(); }
  std::optional<double> seconds() override { return stop_ - start_; }

 private:
  double start_ = 0, stop_ = 0;
};

// The backend for ordinary memory, which needs no pinning and accepts any pointer.
class HostDevice final : public Device {
 public:
  std::unique_ptr<Stream> make_stream(Direction direction) override {
    if (direction == Direction::within) return std::make_unique<InlineStream>();
    return std::make_unique<HostStream>();
  }
  Buffer allocate(std::size_t bytes) override {
    const auto slab = std::make_shared<host::Slab>(bytes);
    return {slab, slab->bytes().data()};
  }
  std::unique_ptr<Event> make_event() override { return std::make_unique<HostEvent>(); }
  std::unique_ptr<Stopwatch> make_stopwatch() override { return std::make_unique<HostStopwatch>(); }
  std::unique_ptr<Pin> pin(std::span<std::byte> /*memory*/) override {
    return std::make_unique<Pin>();
  }
  void require_not_capturing(void* /*caller_stream*/) override {}
  const char* fault_in(const std::byte* /*memory*/, std::size_t /*bytes*/) override {
    return nullptr;
  }
  std::optional<std::int64_t> memory_bytes() const override { return std::nullopt; }
  std::optional<int> numa_node() const override { return std::nullopt; }
};

}  // namespace

std::unique_ptr<Device> open_host() {
  return std::make_unique<HostDevice>();
}

}  // namespace offstep::device
