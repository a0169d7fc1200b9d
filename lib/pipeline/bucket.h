#pragma once

#include <memory>
#include <span>

#include "lib/device/device.h"
#include "lib/host/pool.h"
#include "lib/pipeline/tensor.h"

namespace offstep {

class Pipeline;

// Pieces of one device and one NUMA node that are copied down, worked on and copied up together.
struct Bucket final : host::Job {
  Pipeline* pipeline = nullptr;
  std::span<const Piece> pieces;
  std::byte* staging = nullptr;  // a staged bucket holds consecutive pieces of one tensor
  bool in_flight = false;        // guarded by Progress
  double stage_start = 0;        // in seconds; kept only for a trace

  // These are null for tensors that are updated in place.
  std::unique_ptr<device::Event> ready;  // the caller's work up to the bucket's submission
  std::unique_ptr<device::Event> downloaded;
  std::unique_ptr<device::Event> uploaded;

  Work work() const { return pieces.front().tensor->pass.work; }
  int node() const { return pieces.front().node; }

  std::byte* staged(const Piece& piece) const {
    if (staging == nullptr) return nullptr;
    return staging + (piece.first - pieces.front().first) * size_of(piece.tensor->spec.format);
  }

  std::int64_t task_count() const override { return std::ssize(pieces); }
  void run(std::int64_t task) noexcept override;
  void finish() noexcept override;
};

// How many of these pieces make the next bucket: at least one, and then as many as fit.
std::size_t bucket_length(std::span<const Piece> pieces, std::int64_t bucket_bytes);

}  // namespace offstep
