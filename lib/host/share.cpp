#include "lib/host/share.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <fstream>
#include <map>
#include <set>
#include <string>

#include "lib/base/error.h"
#include "lib/host/topology.h"

namespace offstep::host {
namespace {

using Ranks = std::vector<std::size_t>;

Ranks claimants(std::span<const CoreClaim> claims, std::vector<int> CoreClaim::*list, int core) {
  Ranks found;
  for (std::size_t rank = 0; rank < claims.size(); ++rank) {
    if (std::ranges::count(claims[rank].*list, core) > 0) found.push_back(rank);
  }
  return found;
}

int number_in(const char* variable) {
  const std::string_view digits = or_empty(std::getenv(variable));
  int number = -1;
  return std::from_chars(digits.begin(), digits.end(), number).ptr == digits.end() ? number : -1;
}

}  // namespace

CoreShare deal_cores(std::span<const CoreClaim> claims, std::size_t own) {
  // Cores by who competes for them, the least contested first.
  std::map<std::pair<std::size_t, Ranks>, std::vector<int>> contests;
  std::set<int> seen;
  for (const CoreClaim& claim : claims) {
    for (const int core : claim.allowed) {
      if (!seen.insert(core).second) continue;
      Ranks rivals = claimants(claims, &CoreClaim::near, core);
      if (rivals.empty()) rivals = claimants(claims, &CoreClaim::allowed, core);
      contests[{rivals.size(), rivals}].push_back(core);
    }
  }

  CoreShare share{.cores = {}, .rank_count = static_cast<int>(claims.size())};
  std::vector<std::size_t> dealt(claims.size());
  for (const auto& [contest, cores] : contests) {
    Ranks rivals = contest.second;
    std::ranges::stable_sort(rivals, {}, [&](std::size_t rank) { return dealt[rank]; });
    std::span<const int> rest = cores;
    for (std::size_t place = 0; place < rivals.size(); ++place) {
      const auto run = rest.first((cores.size() + rivals.size() - 1 - place) / rivals.size());
      if (rivals[place] == own) share.cores.insert(share.cores.end(), run.begin(), run.end());
      dealt[rivals[place]] += run.size();
      rest = rest.subspan(run.size());
    }
  }
  const std::vector<int>& allowed = claims[own].allowed;
  if (share.cores.empty() && !allowed.empty()) share.cores = {allowed[own % allowed.size()]};
  return share;
}

std::optional<CoreShare> share_from_launcher(const Topology& topology) {
  constexpr int kMostRanks = 1024;
  for (const auto& [rank_name, count_name] :
       {std::pair("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
        std::pair("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE")}) {
    const int rank = number_in(rank_name);
    const int count = number_in(count_name);
    if (rank < 0 || rank >= count || count > kMostRanks || topology.is_confined()) continue;
    return deal_cores(std::vector(count, topology.claim(std::nullopt)), rank);
  }
  return std::nullopt;
}

std::uint64_t machine_id() {
  std::string boot;
  std::string name;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::ifstream("/proc/sys/kernel/hostname") >> name;
  return std::hash<std::string>()(boot + name);
}

}  // namespace offstep::host
