// What changes when offstep.Offloaded gives the blocks' matrices to Muon. Pure.
// docs/tuning.md explains the arithmetic.
#pragma once

#include "tools/offload-bench/job.h"

namespace offstep::bench {

// The tensors that Muon steps. AdamW has the embeddings and the vectors.
struct MuonShare {
  std::vector<bool> is_matrix;  // for each trained tensor
  std::int64_t params = 0, largest = 0;
  double flops = 0;  // of the Newton-Schulz iterations in one step
};

MuonShare muon_share(const Job& job);

inline constexpr std::int64_t kMuonStateBytes = 4;  // for each parameter
// The GPU memory that its elementwise kernels, and offstep's around them, move for each parameter.
inline constexpr double kMuonKernelBytes = 160;

// The GPU memory that a step borrows: three matrices on their way, and the work on one.
std::int64_t muon_working_bytes(const MuonShare& share, const NamedMode& mode);

}  // namespace offstep::bench
