// A trainer's side of a device: its memory, and its own stream. On a GPU this uses only the driver
// API, so the same tests run on the test double and on a real driver.
#pragma once

#include <cuda.h>

#include <deque>
#include <memory>

#include "offstep/offstep.h"
#include "test/cpp/support/reference.h"

class Caller {
 public:
  using Bytes = reference::Bytes;

  explicit Caller(int device, bool null_stream = false);
  ~Caller();
  Caller(const Caller&) = delete;
  Caller& operator=(const Caller&) = delete;

  int device() const { return device_; }
  void* stream() const { return stream_; }

  std::byte* allocate(std::size_t bytes);

  // These are queued on the stream. In host memory they happen at once, and stall() does nothing.
  void stall(int microseconds);
  void write(std::byte* to, const Bytes& contents);
  const std::byte* begin_read(const std::byte* from, std::size_t bytes);  // valid after finish()

  // Between these, the stream's work goes into a graph, which is then dropped.
  void begin_capture();
  void end_capture();

  void finish();
  Bytes read(const std::byte* from, std::size_t bytes);

 private:
  class Current;
  std::byte* scratch(std::size_t bytes);

  int device_;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
  std::deque<Bytes> host_memory_;
  std::deque<int> stalls_;
  std::vector<CUdeviceptr> device_memory_;
  std::vector<void*> pinned_memory_;
  std::byte* scratch_ = nullptr;
  std::size_t scratch_left_ = 0;
};

int gpu_count();
