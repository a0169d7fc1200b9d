// How long an iteration takes beside its compute, from the bytes that it moves. Pure.
// docs/tuning.md explains the arithmetic, and `tools/dev bench iteration` is held against it.
#pragma once

#include "lib/plan/types.h"

namespace offstep::bench {

// Some time for which the GPU waits, or offstep works, and what sets it.
struct Delay {
  double seconds = 0;
  const char* bound = "none";  // as stats()["bound"] names it
};

// The GPU's work on one micro-batch.
struct Compute {
  double forward_seconds, backward_seconds;
  double embedding_share;  // of the parameters, in the tensor that is used first and finished last
  double head_share;       // of the compute, in the tensor that gets its gradient first
};

// How long the whole model takes through each resource.
struct Traffic {
  double host_seconds_per_byte;  // for each byte that every parameter moves in host memory
  double link_seconds;           // one way
  double collective_seconds;     // one reduce-scatter or all-gather; 0 on one GPU
  double core_seconds;           // the update's arithmetic
};

// The bytes of one parameter.
struct ParameterBytes {
  double gradient;  // also those of the weight
  double sum;       // of gradients, on the host
  double update;    // all that it reads and writes
};

// What paging moves in each micro-batch, in multiples of the trained weights' size.
struct Paging {
  double forward, backward;  // the weights that each fetches
  double activations;        // which forward sends to the host, and backward brings back
  double backlog;  // the gradients that the host has room for, while they wait for their update
};

// How the training loop is set up.
struct Schedule {
  GradientModeTraits mode;
  int micro_batches;
  bool fsdp;
  double gpu_sum_share;  // of the parameters, whose sums stay on the GPU between micro-batches
  std::optional<Paging> paging;
  double adamw_share = 1;  // of the parameters, that the workers update
};

// How much longer than its compute an iteration takes, with what accounts for most of that.
Delay iteration_delay(const Compute& compute, const Traffic& traffic, const ParameterBytes& bytes,
                      const Schedule& schedule);

// The bytes of GPU memory that kernels beside forward and backward move in an iteration, for each
// parameter: checksums, norms, and the additions of gradients.
double extra_gpu_bytes(const ParameterBytes& bytes, const Schedule& schedule);

}  // namespace offstep::bench
