#pragma once

#include <memory>
#include <span>

#include "lib/device/device.h"
#include "lib/host/pool.h"
#include "lib/pipeline/tensor.h"

namespace offstep {

class CopyEngine;
class Pipeline;

// Which buckets the scheduler gives to the workers first.
enum class Urgency { at_once, on_arrival, by_turn };

// Pieces of one device and one NUMA node that are copied down, worked on and copied up together.
struct Bucket final : host::Job {
  Pipeline* pipeline = nullptr;
  std::span<const Piece> pieces;
  Work work = Work::clear;       // of its next trip to the workers
  std::byte* staging = nullptr;  // a staged bucket holds consecutive pieces of one tensor
  bool in_flight = false;        // guarded by Progress
  double stage_start = 0;        // in seconds; kept only for a trace
  double slowdown = 0;           // of its first piece's update by memory, if that was measured

  // Of an update in backward, whose buckets hold one tensor. Scheduler guards the last four.
  bool is_scheduled = false;
  int turn = 0;
  Urgency urgency = Urgency::by_turn;
  std::int64_t sequence = 0;
  bool has_first_work = false;
  Bucket* next_parked = nullptr;

  // These are null for tensors that are updated in place.
  std::unique_ptr<device::Event> ready;  // the caller's work up to the bucket's submission
  std::unique_ptr<device::Event> downloaded;
  std::unique_ptr<device::Event> uploaded;

  Tensor& tensor() const { return *pieces.front().tensor; }  // the first, if there are several
  CopyEngine* copy_engine() const;
  bool goes_up() const { return work == Work::update && tensor().has_array(kWeights); }
  bool brings_norm() const {
    return tensor().pass.norm != nullptr && tensor().spec.device != kHost &&
           pieces.front().first == 0;
  }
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
