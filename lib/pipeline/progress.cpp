#include "lib/pipeline/progress.h"

#include <algorithm>
#include <cstdio>

#include "lib/base/error.h"
#include "lib/base/numbers.h"

namespace offstep {

template <class Done>
void Progress::block(std::unique_lock<std::mutex>& lock, const char* name, Done done) {
  if (done()) return;
  const double start = now_seconds();
  lock.unlock();  // the meter calls the driver
  meter_.begin();
  bool is_over = false;
  while (!is_over && !meter_.poll()) {
    lock.lock();
    is_over = changed_.wait_for(
        lock, std::chrono::duration<double>(device::WaitMeter::kPollSeconds), done);
    lock.unlock();
  }
  lock.lock();
  const double idle_start = now_seconds();
  const double busy_before = busy_seconds(idle_start);
  changed_.wait(lock, done);
  const double end = now_seconds();
  if (trace_) trace_->add({Trace::Line::waits, 0, name, start, end});
  // Workers that keep running dry are waiting for copies too.
  constexpr double kLeastBusyShare = 0.8;
  const bool were_busy = busy_seconds(end) - busy_before >= kLeastBusyShare * (end - idle_start);
  lock.unlock();
  meter_.end(were_busy || copies_ == 0 ? device::Holdup::workers : device::Holdup::link);
  lock.lock();
}

template <class Done>
void Progress::wait(const void* subject, const char* name, Done done) {
  std::unique_lock lock(mutex_);
  wanted_ = subject;
  block(lock, name, [&] { return buckets_in_flight_ == 0 || (!failed_ && done()); });
  if (!failed_) return;
  changed_.wait(lock, [&] { return buckets_in_flight_ == 0; });  // it may have failed just now
  fail(fault_, error_.data(), ". This optimizer cannot step again");
}

double Progress::busy_seconds(double now) const {
  return earlier_busy_seconds_ + (buckets_with_workers_ > 0 ? now - busy_since_ : 0);
}

void Progress::begin_pass(Tensor& tensor) {
  const std::lock_guard lock(mutex_);
  tensor.unread = tensor.unworked = tensor.unfinished = tensor.pieces.size();
  tensor.is_measured = false;
  if (tensor.pieces.empty() && tensor.is_written()) ++tensor.steps;
}

void Progress::begin_piece_set(PieceSet& piece_set) {
  const std::lock_guard lock(mutex_);
  piece_set.unfinished = piece_set.pieces.size();
}

void Progress::acquire(Bucket& bucket) {
  std::unique_lock lock(mutex_);
  wanted_ = &bucket;
  block(lock, "wait for a bucket", [&] { return !bucket.in_flight; });
  bucket.in_flight = true;
  ++buckets_in_flight_;
}

void Progress::wait_read(const Tensor& tensor) {
  wait(&tensor, "wait for a gradient to be read",
       [&] { return tensor.pass.gradient == nullptr || tensor.unread == 0; });
}

void Progress::wait_measured(const Tensor& tensor) {
  wait(&tensor, "wait for a norm", [&] { return tensor.is_measured || tensor.unfinished == 0; });
}

void Progress::wait_finished(const Tensor& tensor) {
  wait(&tensor, "wait for a tensor", [&] { return tensor.unfinished == 0; });
}

void Progress::wait_finished(const PieceSet& piece_set) {
  // Traces have been released with this name for a comm bucket.
  wait(&piece_set, "wait for a parcel", [&] { return piece_set.unfinished == 0; });
}

void Progress::wait_all() {
  wait(nullptr, "wait for everything", [&] { return buckets_in_flight_ == 0; });
}

void Progress::check() {
  if (failed_) wait_all();  // which throws, once no copy can still touch the caller's memory
}

void Progress::quiesce() noexcept {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return buckets_in_flight_ == 0; });
}

void Progress::start_trace(const std::string& path) {
  const std::lock_guard lock(mutex_);
  if (!trace_) trace_ = std::make_unique<Trace>(path);
}

std::string Progress::flush_trace() {
  const std::lock_guard lock(mutex_);
  return trace_ ? trace_->flush() : "";
}

void Progress::trace_idle(device::Holdup holdup, double start_seconds, double end_seconds) {
  constexpr std::array kNames = {"idle for the workers", "idle for the link",
                                 "idle for collectives"};
  const char* name = kNames.at(static_cast<std::size_t>(holdup));
  const std::lock_guard lock(mutex_);
  if (trace_) trace_->add({Trace::Line::idle, 0, name, start_seconds, end_seconds});
}

double Progress::slowdown() {
  std::unique_lock lock(mutex_);
  auto latest = slowdowns_;
  const std::span known = std::span(latest).first(std::min(slowdown_count_, latest.size()));
  lock.unlock();
  std::ranges::sort(known);
  return latest[known.size() / 2];
}

void Progress::begin_stage(Bucket& bucket) const {
  if (trace_) bucket.stage_start = now_seconds();
}

void Progress::trace_stage(Trace::Line line, const char* name, const Bucket& bucket) {
  if (!trace_) return;
  const TensorSpec& first = bucket.pieces.front().tensor->spec;
  std::int64_t element_count = 0;
  for (const Piece& piece : bucket.pieces) element_count += piece.count;
  trace_->add({line, line == Trace::Line::workers ? bucket.node() : first.device, name,
               bucket.stage_start, now_seconds(), first.name, element_count});
}

void Progress::begin_step() {
  const std::lock_guard lock(mutex_);
  update_applied_ = false;
  step_start_ = now_seconds();
  times_ = {};
}

void Progress::abandon_update() {
  const std::lock_guard lock(mutex_);
  update_dropped_ = true;
}

void Progress::set_measuring(bool measuring) {
  const std::lock_guard lock(mutex_);
  measuring_ = measuring;
  if (!measuring) times_.norm_seconds = now_seconds() - step_start_;
}

void Progress::end_step_call(double call_start) {
  const std::lock_guard lock(mutex_);
  meter_.end_iteration();
  times_.step_seconds = now_seconds() - call_start;
  if (trace_) trace_->add({Trace::Line::calls, 0, "step", call_start, now_seconds()});
}

Stats Progress::stats() {
  const std::lock_guard lock(mutex_);
  Stats stats = times_;
  stats.bytes_to_host = bytes_to_host_;
  stats.bytes_to_device = bytes_to_device_;
  stats.copies = copies_;
  return stats;
}

void Progress::require_whole_state(bool step_is_open) {
  const std::lock_guard lock(mutex_);
  if (state_lost_) {
    fail(fault_,
         "the state is partly overwritten, because a checkpoint failed after it had been "
         "verified: ",
         error_.data(), ". Load into a new optimizer");
  }
  if (update_applied_ && (update_dropped_ || (failed_ && step_is_open))) {
    fail(fault_, "the state cannot be saved: only part of it took the last step, because ",
         error_.data(), ". Resume from an earlier checkpoint");
  }
}

void Progress::downloaded(const Bucket& bucket) {
  const std::lock_guard lock(mutex_);
  trace_stage(Trace::Line::to_host, "copy down", bucket);
  for (const Piece& piece : bucket.pieces) {
    if (--piece.tensor->unread == 0 && wanted_ == piece.tensor) changed_.notify_all();
  }
  if (bucket.work == Work::update || measuring_)
    times_.download_seconds = now_seconds() - step_start_;
}

void Progress::working() {
  const std::lock_guard lock(mutex_);
  if (buckets_with_workers_++ == 0) busy_since_ = now_seconds();
}

void Progress::measured(Tensor& tensor) {
  const std::lock_guard lock(mutex_);
  tensor.is_measured = true;
  if (wanted_ == &tensor) changed_.notify_all();
}

void Progress::worked(const Bucket& bucket) {
  constexpr std::array kWorkNames = {"first touch", "norm", "sum", "stash", "update"};
  const std::lock_guard lock(mutex_);
  if (--buckets_with_workers_ == 0) earlier_busy_seconds_ += now_seconds() - busy_since_;
  trace_stage(Trace::Line::workers, kWorkNames.at(static_cast<std::size_t>(bucket.work)), bucket);
  if (bucket.work != Work::update) return;
  if (bucket.slowdown > 0) slowdowns_[slowdown_count_++ % slowdowns_.size()] = bucket.slowdown;
  for (const Piece& piece : bucket.pieces) {
    if (--piece.tensor->unworked == 0 && !piece.tensor->spec.external) ++piece.tensor->steps;
  }
  update_applied_ = true;
  times_.update_seconds = now_seconds() - step_start_;
}

void Progress::finished(Bucket& bucket) {
  const std::lock_guard lock(mutex_);
  if (bucket.goes_up()) {
    times_.upload_seconds = now_seconds() - step_start_;
    trace_stage(Trace::Line::to_device, "copy up", bucket);
  }
  end(bucket);
}

void Progress::dropped(Bucket& bucket) {
  const std::lock_guard lock(mutex_);
  if (bucket.tensor().pass.work == Work::update) update_dropped_ = true;
  for (const Piece& piece : bucket.pieces) {
    if (piece.tensor->pass.fetch_weights) piece.tensor->weights_stale = true;
  }
  end(bucket);
}

void Progress::end(Bucket& bucket) {
  // The caller is woken only by what it waits for: waking costs a worker its core.
  bool awaited = --buckets_in_flight_ == 0 || wanted_ == &bucket;
  for (const Piece& piece : bucket.pieces) {
    if (piece.piece_set != nullptr && --piece.piece_set->unfinished == 0)
      awaited |= wanted_ == piece.piece_set;
    Tensor& tensor = *piece.tensor;
    if (--tensor.unfinished != 0) continue;
    if (tensor.writes_paged()) tensor.spec.paged->end_write();
    tensor.unread = 0;  // in place, the workers were the readers
    awaited |= wanted_ == &tensor;
  }
  bucket.in_flight = false;
  if (awaited) changed_.notify_all();
}

void Progress::lose_state(const std::exception& error) {
  latch(error);
  const std::lock_guard lock(mutex_);
  state_lost_ = true;
}

void Progress::latch(const std::exception& error) noexcept {
  const std::lock_guard lock(mutex_);
  if (failed_) return;
  std::snprintf(error_.data(), error_.size(), "%s", error.what());
  const auto* known = dynamic_cast<const Error*>(&error);
  if (known != nullptr) fault_ = known->fault();
  failed_ = true;
}

}  // namespace offstep
