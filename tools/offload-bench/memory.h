// The memory that training takes, with activations and logits. Pure.
// docs/tuning.md explains the arithmetic, and test_plan_paged.py holds it against a real model.
#pragma once

#include "tools/offload-bench/job.h"

namespace offstep::bench {

// The bytes that one rank takes.
struct Memory {
  std::int64_t host_bytes;
  std::int64_t peak_host_bytes;   // also the sums that stepping in backward makes if it accumulates
  std::int64_t gpu_bytes;         // weights, gradients and buffers
  std::int64_t activation_bytes;  // the most that are on the GPU
  std::int64_t logit_bytes;
  std::int64_t peak_gpu_bytes;  // less than the sum of those three, which peak at different times
  std::int64_t pager_bytes;     // the part of gpu_bytes that paged weights pass through
  std::int64_t parked_bytes;    // the part of host_bytes that is activations
  std::int64_t backlog_bytes;   // the part in which gradients can wait for their update
};

// The share of the trained parameters whose fp32 sums fit in what is left of gpu_gradient_bytes.
double gpu_sum_share(const Job& job, Format dtype, const Options& options);

Memory memory_for(const Job& job, Format dtype, const NamedMode& mode, const Options& options);

}  // namespace offstep::bench
