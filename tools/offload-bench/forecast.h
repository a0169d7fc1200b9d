// What training a model would take. Memory is by the engine's own arithmetic. Pure.
#pragma once

#include "tools/offload-bench/iteration.h"
#include "tools/offload-bench/memory.h"
#include "tools/offload-bench/workload.h"

namespace offstep::bench {

// How fast the whole machine works, in one precision.
struct Rates {
  double params_per_second;  // of the update alone
  double memory_bytes_per_second;
  double link_bytes_per_second;  // each way, for each GPU
  double peer_bytes_per_second;  // that each GPU sends to the others
  double gpu_bytes_per_second;   // of each GPU's own memory
  double flops_per_second;       // of each GPU
};

// Those that the job can use, with its weights on the GPU, and with them paged.
std::vector<NamedMode> resident_modes_for(const Job& job);
std::vector<NamedMode> paged_modes_for(const Job& job);

// The memory and the time that a job would take in one precision and mode.
struct Forecast {
  Memory memory;
  double step_seconds;
  double backward_seconds;  // the work that gradients make in each backward
  double seconds_to_hide;   // the compute that a whole iteration needs, for all of that to overlap
  double compute_seconds;   // of forward and backward, in a whole iteration
  // The iteration over its compute: as expected, and the least that the bandwidths allow.
  double iteration_ratio, least_ratio;
  const char* bound;
};

Forecast forecast(const Job& job, const NamedPrecision& precision, const NamedMode& mode,
                  const Rates& rates);

}  // namespace offstep::bench
