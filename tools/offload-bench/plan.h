// A forecast for every precision and mode, held against one machine's memory.
#pragma once

#include <algorithm>
#include <limits>

#include "lib/plan/budget.h"
#include "tools/offload-bench/forecast.h"

namespace offstep::bench {

// What the plan knows or assumes about the memory and the link.
struct Machine {
  std::optional<FreeMemory> free;
  std::optional<std::int64_t> gpu_bytes;
  bool is_given;  // by either of the flags for memory
  Rates rates;    // those of the host are the default precision's, or 0 until they are measured
  // Where each rate is from: "measured", "given" or "assumed".
  struct {
    const char *flops, *gpu, *link, *host, *cores, *peer;
  } sources;

  // The CUDA context, the libraries' workspaces and the allocator's gaps take the rest.
  std::int64_t usable_gpu_bytes() const {
    constexpr std::int64_t kMostReservedBytes = std::int64_t{3} << 29;
    if (!gpu_bytes) return std::numeric_limits<std::int64_t>::max();
    return *gpu_bytes - std::min(kMostReservedBytes, *gpu_bytes / 10);
  }
};

// What there is too little memory for. A user has the easiest remedy for the earliest.
enum class Shortage { none, logits, activations, gpu, host, both };

// One line of the plan's table.
struct Row {
  const NamedPrecision* precision;
  NamedMode mode;
  Forecast forecast;
  Shortage shortage;
  bool fits;  // the JSON's key, which goes by the peaks only in a paged row or on a given machine

  bool is_default() const { return precision == kPrecisions.data(); }
};

// The job, the machine, and the rows. Those that page come last.
struct Plan {
  Job job;
  Machine machine;
  std::vector<Row> rows;
  std::vector<Row> muon_rows = {};  // in the default precision; the verdict leaves them out
};

void print_plan(const Plan& plan);
void print_plan_json(const Plan& plan);

}  // namespace offstep::bench
