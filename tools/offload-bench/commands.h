// Each measures, and prints a table or JSON.
#pragma once

#include "tools/offload-bench/workload.h"

namespace offstep::bench {

// The flags of `offload-bench step`.
struct StepArguments {
  int repeats = 15;
  bool all = false;
};

// The arguments of `offload-bench plan`.
struct PlanArguments {
  std::string model;  // a count, or a path
  int ranks = 1;
  int accumulation = 1;
  std::int64_t tokens = 2048;
  bool recomputes = false;
  bool chunks_loss = false;
  bool pages_activations = false;
  std::int64_t trainable = 0;  // in adapters; 0: the model itself is trained
  std::int64_t gpu_gradient_bytes = 0;
  std::int64_t bucket_bytes = Options().bucket_bytes;
  std::int64_t gpu_memory_bytes = 0;   // 0: that of GPU 0, if there is one
  std::int64_t host_memory_bytes = 0;  // 0: what is free here
  // These rates are for a second.
  double teraflops = 0;       // 0: assume it
  double gpu_gigabytes = 0;   // 0: assume it
  double link_gigabytes = 0;  // 0: measure it, or assume it
  double host_gigabytes = 0;  // 0: measure it
  double peer_gigabytes = 0;  // 0: the link's
};

void run_step(const Workload& workload, const StepArguments& arguments, bool json);
void run_tune(const Workload& workload, double seconds, bool json);
void run_plan(const PlanArguments& arguments, bool json);

}  // namespace offstep::bench
