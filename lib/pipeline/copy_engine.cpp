#include "lib/pipeline/copy_engine.h"

#include <algorithm>
#include <utility>

#include "lib/base/thread.h"

namespace offstep {
namespace {

bool fetches(const Piece& piece) {
  return piece.incoming_gradient() != nullptr || piece.tensor->pass.fetch_weights;
}

}  // namespace

CopyEngine::CopyEngine(std::unique_ptr<device::Device> device, Scheduler& scheduler,
                       Progress& progress)
    : device_(std::move(device)),
      scheduler_(scheduler),
      progress_(progress),
      mark_(device_->make_event()),
      down_(device_->make_stream(device::Direction::to_host)),
      up_(device_->make_stream(device::Direction::to_device)) {
  issuing_.thread = start_thread("offstep-issue", [this] { issue_downloads(); });
  downloading_.thread = start_thread("offstep-down", [this] { watch_downloads(); });
  uploading_.thread = start_thread("offstep-up", [this] { watch_uploads(); });
}

void CopyEngine::resize_staging(StagingPlan plan) {
  auto staging = std::make_unique<Staging>(plan);
  const std::span<std::byte> memory = staging->slab.bytes();
  std::ranges::fill(memory, std::byte{0});
  staging->pin = device_->pin(memory);
  for (std::int64_t slot = 0; slot < plan.slot_count; ++slot)
    staging->free_slots.post(&memory[slot * plan.slot_bytes]);
  staging_ = std::move(staging);
}

void CopyEngine::require_stream(void* caller_stream) {
  device_->require_not_capturing(caller_stream);
  if (caller_stream == checked_stream_) return;
  mark_->record_on_caller(caller_stream);
  checked_stream_ = caller_stream;
}

// A stream that is capturing, or has failed, runs nothing, and so counts as idle.
void CopyEngine::mark_caller_stream() noexcept {
  try {
    device_->require_not_capturing(checked_stream_);
    mark_->record_on_caller(checked_stream_);
    is_marked_ = true;
  } catch (const std::exception&) {
    is_marked_ = false;
  }
}

bool CopyEngine::has_reached_mark() noexcept {
  try {
    return !is_marked_ || mark_->is_reached();
  } catch (const std::exception&) {
    return true;
  }
}

void CopyEngine::prepare(Bucket& bucket) {
  bucket.ready = device_->make_event();
  bucket.downloaded = device_->make_event();
  bucket.uploaded = device_->make_event();
  for (Stage* stage : {&issuing_, &downloading_, &uploading_}) stage->inbox.reserve(1);
}

// Says whether the action ran and worked. If not, no copy of the stream is left running, as far as
// the device still answers.
template <class Action>
bool CopyEngine::attempt(device::Stream& stream, Action action) {
  try {
    if (!progress_.failed()) {
      action();
      return true;
    }
  } catch (const std::exception& error) {
    progress_.latch(error);
  }
  try {
    stream.synchronize();
  } catch (const std::exception& error) {
    progress_.latch(error);
  }
  return false;
}

// Copies each piece to and from the addresses that `route` gives, unless the source is null.
// Pieces that continue each other on both sides share one copy.
template <class Route>
void CopyEngine::copy(device::Stream& stream, const Bucket& bucket, Route route) {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  std::int64_t bytes = 0;
  const auto flush = [&] {
    if (bytes == 0) return;
    stream.copy(to, from, bytes);
    progress_.count_copy(&stream == down_.get(), std::exchange(bytes, 0));
  };
  for (const Piece& piece : bucket.pieces) {
    const auto [next_to, next_from] = route(piece);
    if (next_from == nullptr) continue;
    if (next_to != to + bytes || next_from != from + bytes) {
      flush();
      to = next_to;
      from = next_from;
    }
    bytes += piece.bytes();
  }
  flush();
}

void CopyEngine::send_down(Bucket& bucket, void* caller_stream) {
  if (bucket.work != Work::clear) {
    attempt(*down_, [&] { bucket.ready->record_on_caller(caller_stream); });
  }
  // A bucket that needs nothing from the device is stepped even after an error. That keeps the
  // host's state whole, so that it can be saved.
  if (bucket.brings_norm() || std::ranges::any_of(bucket.pieces, fetches)) {
    issuing_.inbox.post(&bucket);
  } else {
    scheduler_.landed(bucket);
  }
}

// A copy is queued behind the caller's work, which a trace should not show as copying.
void CopyEngine::skip_wait_in_trace(device::Stream& stream, Bucket& bucket) {
  if (!progress_.traces()) return;
  attempt(stream, [&] {
    device::Event& ready = *bucket.ready;
    if (ready.is_reached()) return;
    ready.synchronize();
    progress_.begin_stage(bucket);
  });
}

std::byte* CopyEngine::take_slot() {
  if (std::byte* slot = staging_->free_slots.try_take()) return slot;
  set_short_of_slots(true);
  return staging_->free_slots.take();
}

void CopyEngine::set_short_of_slots(bool is_short) {
  if (std::exchange(is_short_of_slots_, is_short) != is_short) scheduler_.note_shortage(is_short);
}

// On its own thread, because it sleeps when the staging slots run out.
void CopyEngine::issue_downloads() {
  Bucket* next = nullptr;
  while (Bucket* bucket = next != nullptr ? next : issuing_.inbox.take()) {
    if (bucket->tensor().pass.staged) bucket->staging = take_slot();
    next = issuing_.inbox.try_take();
    if (next == nullptr) set_short_of_slots(false);  // while this bucket is still in flight
    attempt(*down_, [&] {
      // Backward may still be writing these gradients.
      down_->wait(*bucket->ready);
      progress_.begin_stage(*bucket);
      if (const Tensor& tensor = bucket->tensor(); bucket->brings_norm()) {
        down_->copy(reinterpret_cast<std::byte*>(tensor.landed_norm),
                    reinterpret_cast<const std::byte*>(tensor.pass.norm), sizeof(float));
      }
      copy(*down_, *bucket, [](const Piece& piece) {
        const bool stale = piece.tensor->pass.fetch_weights;
        return std::pair(piece.host(kWeights), stale ? piece.caller_weights() : nullptr);
      });
      copy(*down_, *bucket, [&](const Piece& piece) {
        std::byte* to = bucket->staging != nullptr ? bucket->staged(piece) : piece.host(kGradient);
        return std::pair(to, piece.incoming_gradient());
      });
      down_->record(*bucket->downloaded);
    });
    downloading_.inbox.post(bucket);
  }
}

void CopyEngine::watch_downloads() {
  while (Bucket* bucket = downloading_.inbox.take()) {
    skip_wait_in_trace(*down_, *bucket);
    // The workers must not read a bucket before its copy has ended.
    if (attempt(*down_, [&] { bucket->downloaded->synchronize(); })) {
      progress_.downloaded(*bucket);
      scheduler_.landed(*bucket);
    } else {
      scheduler_.drop(*bucket);
    }
  }
}

void CopyEngine::send_up(Bucket& bucket) {
  const std::lock_guard lock(up_mutex_);
  attempt(*up_, [&] {
    // Backward, or any other work of the caller's, may still be reading these weights.
    up_->wait(*bucket.ready);
    progress_.begin_stage(bucket);
    copy(*up_, bucket, [](const Piece& piece) {
      return std::pair(piece.caller_weights(), piece.host(kWeights));
    });
    up_->record(*bucket.uploaded);
  });
  uploading_.inbox.post(&bucket);
}

void CopyEngine::watch_uploads() {
  while (Bucket* bucket = uploading_.inbox.take()) {
    skip_wait_in_trace(*up_, *bucket);
    // Forward must not start on weights that are still on their way.
    attempt(*up_, [&] { bucket->uploaded->synchronize(); });
    scheduler_.uploaded(*bucket);
    progress_.finished(*bucket);
  }
}

void CopyEngine::release_staging(Bucket& bucket) {
  if (bucket.staging != nullptr) staging_->free_slots.post(std::exchange(bucket.staging, nullptr));
}

}  // namespace offstep
