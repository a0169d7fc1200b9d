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
  double link_gigabytes = 0;  // a second; 0: measure it, or assume it
};

void run_step(const Workload& workload, const StepArguments& arguments, bool json);
void run_tune(const Workload& workload, double seconds, bool json);
void run_plan(const PlanArguments& arguments, bool json);

}  // namespace offstep::bench
