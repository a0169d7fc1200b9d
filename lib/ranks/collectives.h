#pragma once

#include <memory>

#include "lib/plan/slices.h"

namespace offstep::ranks {

// Where a rank's collectives run, and how long it waits for the others.
struct Setup {
  int device = kHost;  // whose memory the collectives take
  double timeout_seconds = 600;
};

// The arguments of one collective. offstep.h describes each kind, as offstep_collective.
struct Collective {
  enum Kind { reduce_scatter, all_gather, broadcast };

  Kind kind;
  int slot;
  const std::byte* input;
  std::byte* output;
  std::int64_t count;   // elements when reducing, and otherwise bytes
  simd::Format format;  // when reducing
  void* stream;
  int root = 0;      // of a broadcast
  double scale = 1;  // when reducing: multiplies every input, so that the sums cannot overflow
};

// The interface to NCCL, MPI or torch.distributed, which is all that offstep knows of them. Its
// failures are thrown.
class Collectives {
 public:
  virtual ~Collectives() = default;
  virtual RankPosition position() const = 0;
  // If not, it is only ever given a scale of 1.
  virtual bool applies_scale() const = 0;
  virtual void start(const Collective& collective) = 0;
  // On a GPU, the collective has ended once this is true and its stream has got past it.
  virtual bool is_done(const Collective& collective) = 0;
  // Says whether the collectives in flight were stopped, so that their memory may be freed.
  virtual bool abort() noexcept = 0;
};

}  // namespace offstep::ranks
