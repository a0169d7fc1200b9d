// All that the engine knows of a device. Failures are thrown as Error(Fault::device).
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

namespace offstep::device {

enum class Direction { to_host, to_device, within };

// A point in the work of a stream, which the host or another stream can wait for.
class Event {
 public:
  virtual ~Event() = default;
  // Marks the work that the caller has queued so far on its own stream. Null is a valid stream.
  virtual void record_on_caller(void* stream) = 0;
  // Sleeps until the last recording is reached. Returns at once if there was none.
  virtual void synchronize() = 0;
  virtual bool is_reached() = 0;
  // Holds the work that the caller queues from now on until the last recording is reached.
  virtual void hold_caller(void* stream) = 0;
};

// Times the work between two points of the caller's stream.
class Stopwatch {
 public:
  virtual ~Stopwatch() = default;
  virtual void start(void* stream) = 0;
  virtual void stop(void* stream) = 0;
  // Nothing until the stream has reached the second point.
  virtual std::optional<double> seconds() = 0;
};

// A queue of copies that runs in order, and is not ordered with any other stream. One thread at a
// time queues work on it, and any may synchronize.
class Stream {
 public:
  virtual ~Stream() = default;
  virtual void copy(std::byte* to, const std::byte* from, std::size_t bytes) = 0;
  virtual void zero(std::byte* on_device, std::size_t bytes) = 0;
  virtual void record(Event& event) = 0;
  // Holds later work until the event's current recording is reached.
  virtual void wait(Event& event) = 0;
  virtual void synchronize() = 0;
  // For collectives, which queue their own work on it.
  virtual void* handle() = 0;
};

// Memory of a device, which is freed with the last copy of this.
using Buffer = std::shared_ptr<std::byte>;

// Host memory stays pinned while this lives.
class Pin {
 public:
  virtual ~Pin() = default;
  virtual std::int64_t bytes() const { return 0; }
};

// The interface that a backend implements for one device. It must outlive whatever it makes.
class Device {
 public:
  virtual ~Device() = default;
  virtual std::unique_ptr<Stream> make_stream(Direction direction) = 0;
  virtual std::unique_ptr<Event> make_event() = 0;
  virtual std::unique_ptr<Stopwatch> make_stopwatch() = 0;
  virtual Buffer allocate(std::size_t bytes) = 0;
  // Pins as much as the system allows. Copies of the rest still work, and may be slower.
  virtual std::unique_ptr<Pin> pin(std::span<std::byte> memory) = 0;
  // Pins all of it or none. The caller's own copies, which cannot span two regions, then work too.
  virtual std::unique_ptr<Pin> pin_as_one(std::span<std::byte> memory) { return pin(memory); }
  // How far the pinned region that holds this address goes on, or 0 if there is none.
  virtual std::int64_t bytes_pinned_at(const std::byte* /*memory*/) const { return 0; }
  // Throws Fault::invalid_state if work on this stream would go into a graph, and not run.
  virtual void require_not_capturing(void* caller_stream) = 0;
  // Why this is not the device's memory, or null if it is.
  virtual const char* fault_in(const std::byte* memory, std::size_t bytes) = 0;
  // A GPU's whole memory.
  virtual std::optional<std::int64_t> memory_bytes() const = 0;
  // The system's number for the nearest NUMA node.
  virtual std::optional<int> numa_node() const = 0;
};

using Opener = std::function<std::unique_ptr<Device>(int device)>;

// Ordinary memory, with a thread for each stream. The caller's stream is its own thread, whose
// work is complete by the time that it calls. So is a stream within the device.
std::unique_ptr<Device> open_host();

}  // namespace offstep::device
