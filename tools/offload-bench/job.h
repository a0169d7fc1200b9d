// What `offload-bench plan` is asked about.
#pragma once

#include <numeric>

#include "lib/plan/types.h"
#include "tools/offload-bench/model_files.h"

namespace offstep::bench {

// The training run that is being planned.
struct Job {
  ModelSizes sizes;
  ModelShape shape;
  std::vector<std::int64_t> adapters;  // if there are any, they are trained and the model is frozen
  int ranks;                           // all on this machine
  int accumulation;
  std::int64_t tokens;  // in each rank's micro-batch
  bool recomputes;      // activation checkpointing
  bool chunks_loss;
  bool pages_activations;           // in the modes that page
  std::int64_t gpu_gradient_bytes;  // 0 for the default
  std::int64_t bucket_bytes;
  bool uses_muon = false;

  bool is_frozen() const { return !adapters.empty(); }
  const std::vector<std::int64_t>& trained() const {
    return is_frozen() ? adapters : sizes.tensors;
  }
  std::int64_t params() const { return std::reduce(sizes.tensors.begin(), sizes.tensors.end()); }
  std::int64_t trained_params() const { return std::reduce(trained().begin(), trained().end()); }
  std::int64_t frozen_params() const { return is_frozen() ? params() : 0; }
};

// One way to handle weights and gradients, with the name that the plan's table gives it.
struct NamedMode {
  const char* name;
  GradientMode gradients;
  bool fsdp = false;
  bool pages = false;
};

}  // namespace offstep::bench
