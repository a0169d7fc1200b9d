#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "lib/base/error.h"
#include "lib/device/wait_meter.h"
#include "lib/pipeline/bucket.h"
#include "lib/pipeline/trace.h"

namespace offstep {

// Tracks buckets through the pipeline, lets the caller wait for them, and latches the first error.
//
// Every bucket comes to an end even after an error, so no wait is endless. A wait that reports an
// error first lets everything in flight end, so that the caller may then free its memory.
class Progress {
 public:
  // For the caller, one thread at a time.
  void begin_pass(Tensor& tensor);
  void begin_piece_set(PieceSet& piece_set);
  void acquire(Bucket& bucket);              // waits until its last trip has ended
  void wait_read(const Tensor& tensor);      // then the caller may overwrite its gradient
  void wait_measured(const Tensor& tensor);  // then its block_squares may be read
  void wait_finished(const Tensor& tensor);  // then the tensor is at rest
  void wait_finished(const PieceSet& piece_set);
  void wait_all();
  void quiesce() noexcept;  // wait_all(), keeping any error to itself
  void check();             // throws the latched error, if there is one

  void start_trace(const std::string& path);  // with nothing in flight
  bool traces() const { return trace_ != nullptr; }
  std::string flush_trace();  // returns a warning, if there is one
  void trace_idle(device::Holdup holdup, double start_seconds, double end_seconds);

  device::WaitMeter& meter() { return meter_; }
  double slowdown();  // of the latest updates by memory, at the median; 0 if none was measured

  void begin_step();
  void abandon_update();               // some of its pieces will never be started
  void set_measuring(bool measuring);  // brackets the step's norm pass
  void end_step_call(double call_start);
  Stats stats();  // with only the times and the counts of copies filled in
  // Throws if an error stopped an update half-way. An open step may have tensors still to come.
  // Needs quiesce() first.
  void require_whole_state(bool step_is_open);

  // For the pipeline's threads. A bucket is worked and then finished, or else dropped.
  void begin_stage(Bucket& bucket) const;
  void downloaded(const Bucket& bucket);
  void working();
  void worked(const Bucket& bucket);
  void measured(Tensor& tensor);
  void finished(Bucket& bucket);
  void dropped(Bucket& bucket);
  void count_copy(bool to_host, std::int64_t bytes) {
    (to_host ? bytes_to_host_ : bytes_to_device_) += bytes;
    ++copies_;
  }
  void latch(const std::exception& error) noexcept;
  void lose_state(const std::exception& error);  // latches it, and the state cannot be read
  bool failed() const { return failed_.load(); }

 private:
  template <class Done>
  void wait(const void* subject, const char* name, Done done);
  template <class Done>
  void block(std::unique_lock<std::mutex>& lock, const char* name, Done done);
  double busy_seconds(double now) const;
  void trace_stage(Trace::Line line, const char* name, const Bucket& bucket);
  void end(Bucket& bucket);

  std::mutex mutex_;
  std::condition_variable changed_;
  const void* wanted_ = nullptr;  // the tensor or bucket that the caller last waited for
  std::size_t buckets_in_flight_ = 0;
  std::atomic<bool> failed_ = false;
  std::array<char, 512> error_{};
  Fault fault_ = Fault::device;
  bool update_applied_ = false, update_dropped_ = false;  // in the current step
  bool state_lost_ = false;
  double step_start_ = 0;
  bool measuring_ = false;
  Stats times_{};
  std::atomic<std::int64_t> bytes_to_host_ = 0, bytes_to_device_ = 0, copies_ = 0;
  std::unique_ptr<Trace> trace_;

  device::WaitMeter meter_;
  std::size_t buckets_with_workers_ = 0;
  double busy_since_ = 0, earlier_busy_seconds_ = 0;  // of the workers
  std::array<double, 31> slowdowns_{};                // the latest
  std::size_t slowdown_count_ = 0;
};

}  // namespace offstep
