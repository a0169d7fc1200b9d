// Divides a machine's cores between the ranks that run on it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "lib/plan/types.h"

namespace offstep::host {

class Topology;

// The cores that one rank could use, each named by its first hardware thread in every process.
struct CoreClaim {
  std::vector<int> allowed;  // in the machine's order
  std::vector<int> near;     // those on the socket of the rank's GPU
};

// The share of the rank that made `claims[own]`. Shares are runs of neighbouring cores, and
// disjoint unless there are too few. A core that is near some ranks goes to one of them.
CoreShare deal_cores(std::span<const CoreClaim> claims, std::size_t own);

// For ranks that never communicate, as under DDP: what torchrun or mpirun says in the environment.
// None if the process has been confined to some cores, since that has probably divided them
// already.
std::optional<CoreShare> share_from_launcher(const Topology& topology);

// The same for processes that share their cores and memory.
std::uint64_t machine_id();

}  // namespace offstep::host
