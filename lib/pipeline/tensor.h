// A registered tensor, and the plan of the work on its pieces.
//
// A pass takes each piece of a tensor once through the pipeline: down, to a worker, and up. A
// tensor with no pass in flight is "at rest", and only then may the caller's thread touch its host
// arrays. During a pass, each piece's memory has one writer at a time:
//
//   device gradient  Nobody, from Bucket::ready until Progress::wait_read() returns.
//   kGradient        The download stream until Bucket::downloaded, and then the piece's worker.
//   staging slot     The download stream, in place of kGradient. The worker only reads it.
//   the state        The piece's worker. That is the moments, kMaster and kEma.
//   kWeights         The download stream if they were stale, then the worker. The upload reads it.
//   device weights   The upload stream, from Bucket::ready until Bucket::uploaded. The caller may
//                    use them again once Progress::wait_finished() returns.
//
// A tensor that is updated in place has no copies, so its worker uses the caller's memory itself.
// A paged tensor has neither kWeights nor an upload. Its worker writes the pager's host memory, and
// the pager is told when that begins and ends. An external tensor has at most kGradient. In
// backward it has an update, which does no work, so that it passes the gate as the others do.
#pragma once

#include <bitset>
#include <vector>

#include "lib/plan/layout.h"
#include "lib/plan/running_clip.h"

namespace offstep {

struct Bucket;
struct PieceSet;
struct DeviceQueue;
struct Tensor;

// A run of one tensor's elements, which one worker processes as one task.
struct Piece : PieceRange {
  Tensor* tensor;
  PieceSet* piece_set = nullptr;
  const std::byte* reduced = nullptr;  // its gradient, if a collective brought that

  // On the tensor's device: what this pass reads, if anything, and the weights.
  const std::byte* incoming_gradient() const;
  std::byte* caller_weights() const;
  std::int64_t bytes() const;  // of either of those
  // On the host: its part of an array, or null if that is not kept, and that part's int8 scales.
  std::byte* host(Array array) const;
  std::byte* scales(Array array) const;
  // Everything that its update reads and writes.
  simd::UpdateSpans spans() const;
};

// Some of the pieces of a pass, which are launched together and can be waited for together.
struct PieceSet {
  std::vector<Piece> pieces;
  std::size_t unfinished = 0;  // guarded by Progress
};

enum class Work {
  clear,       // reset some arrays, which also faults new pages in on their own node
  measure,     // only take the norm
  accumulate,  // add the gradient to the sum
  stash,       // keep the gradient in the moments, which are still zero
  update,
};

// What the pass in flight does to a tensor. It is written only while the tensor is at rest, and by
// the scheduler before it lets the update start.
struct PassPlan {
  Work work = Work::clear;
  const std::byte* gradient = nullptr;  // the caller's, if this pass reads it
  bool staged = false;                  // it lands in a slot
  bool passes_through = false;          // and is used from there, or in place, without an array
  bool measure = false;
  std::bitset<kArrayCount> cleared = {};
  float kept = 0;  // the old sum is multiplied by this before the gradient is added
  std::uint64_t sum_noise_key = 0;

  // Of an update.
  bool fetch_weights = false;
  bool stashed = false;  // its gradient is in the moments
  bool adds = false;     // its gradient is the sum plus what arrives, and is not written back
  ParamGroup group = {};
  simd::StepScalars scalars = {};
  std::uint64_t noise_key = 0;

  // Of an update in backward.
  std::optional<Work> first_work = {};  // which every piece needs before any is updated
  const float* norm = nullptr;          // the caller's, of its gradient, on the tensor's device
  double sum_norm = 0, share = 0;       // for running clipping
};

// Where the buckets of an update in backward wait for its scale. Scheduler guards it.
struct Gate {
  enum class Stage { undecided, measuring, updating, halted };
  Stage stage = Stage::undecided;
  Bucket* parked = nullptr;    // a list
  std::size_t unmeasured = 0;  // pieces
  bool is_measured = false;
  std::optional<double> norm = {};  // PassPlan's, once it has reached the host
  std::optional<RunningClip::Advance> advance = {};
};

// The state of the gradient that the host holds, which is `scale` times the values in its place.
struct HostSum {
  enum class Place { array, moments, nowhere };
  bool present = false;
  std::int64_t micro_batches = 0;  // none: the sum is zero, whatever is stored
  double scale = 1;
  bool stepped = false;   // a step has used it, and nothing has been added since
  bool arriving = false;  // a backward is reducing it, and has not ended
  Place place = Place::array;
};

// The gradient that was given as an argument of the step or the norm in progress.
struct GivenGradient {
  bool present = false;                 // on any rank
  const std::byte* gradient = nullptr;  // this rank's
  double scale = 1;
};

// What the caller needs to step an external tensor. The scheduler may change it at the gate.
struct DueUpdate {
  double scale;
  std::optional<Format> sum_format = {};  // none: the gradient is the one that the caller gave
  const std::byte* sum = nullptr;         // null: zeros
};

// Everything that the engine keeps for one registered tensor.
struct Tensor {
  TensorSpec spec;
  Precision precision{};
  PerArray<std::byte*> arrays{};  // null where not kept
  std::vector<Piece> pieces;
  DeviceQueue* queue = nullptr;

  bool weights_stale = true;  // the host's copy is behind the caller's
  HostSum sum;
  GivenGradient given;
  std::optional<ParamGroup> stepped_with;  // set from a step in backward until step()
  int turn = 0;                            // its place in the step order
  double norm_share = 0;                   // of the squares in recent steps; 0 if unknown
  PassPlan pass;
  Gate gate;
  std::optional<DueUpdate> due;
  float* landed_norm = nullptr;       // pinned memory for PassPlan::norm
  std::vector<double> block_squares;  // one for each simd::kNormElements, as last measured
  double squares = 0;                 // their total over all ranks

  // Progress guards these while a pass is in flight. The last three count pieces.
  std::int64_t steps = 0;
  std::size_t unread = 0, unworked = 0, unfinished = 0;
  bool is_measured = false;  // before the pass has ended

  bool has_array(Array array) const { return precision.element_bytes[array] > 0; }
  bool writes_paged() const { return spec.paged && is_written(); }
  bool is_written() const { return pass.work == Work::update && !spec.external; }
  bool has_gradient() const { return given.present || sum.present; }  // which may be all zeros
  bool has_values() const { return given.present || sum.micro_batches > 0; }
  double gradient_scale() const { return given.scale * sum.scale; }
  // The sum of the gradient's squares, as last measured: of this rank's stored values, and of the
  // whole gradient with its scale applied.
  double own_squares() const;
  double scaled_squares() const;
};

}  // namespace offstep
