// How the ranks on one machine divide its cores.
#include "lib/host/share.h"

#include <doctest/doctest.h>

#include <set>

#include "lib/host/topology.h"
#include "test/cpp/support/environment.h"

using namespace offstep;
using host::CoreClaim;

TEST_CASE("ranks get runs of the cores on their GPU's socket") {
  const std::vector all = {0, 1, 2, 3, 4, 5, 6, 7};
  const std::vector<CoreClaim> claims = {
      {all, {4, 5, 6, 7}}, {all, {0, 1, 2, 3}}, {all, {4, 5, 6, 7}}};
  CHECK(host::deal_cores(claims, 0).cores == std::vector{4, 5});
  CHECK(host::deal_cores(claims, 1).cores == std::vector{0, 1, 2, 3});
  CHECK(host::deal_cores(claims, 2).cores == std::vector{6, 7});
  const std::vector<CoreClaim> confined = {{{0, 1}, {}}, {{1}, {}}};
  CHECK(host::deal_cores(confined, 0).cores == std::vector{0});
  CHECK(host::deal_cores(confined, 1).cores == std::vector{1});
}

TEST_CASE("equal ranks get equal and disjoint shares, and at least one core") {
  for (std::size_t count = 1; count <= 12; ++count) {
    const std::vector<CoreClaim> claims(count, {{0, 1, 2, 3, 4, 5, 6, 7, 8}, {}});
    std::multiset<int> dealt;
    for (std::size_t rank = 0; rank < count; ++rank) {
      const CoreShare share = host::deal_cores(claims, rank);
      CHECK(share.cores.size() >= std::max<std::size_t>(1, 9 / count));
      dealt.insert(share.cores.begin(), share.cores.end());
    }
    CHECK(dealt.size() == std::max<std::size_t>(9, count));
    CHECK(std::set(dealt.begin(), dealt.end()).size() == 9);
  }
}

TEST_CASE("ranks that never communicate divide the machine as their launcher numbers them") {
  const Variable machine("HWLOC_SYNTHETIC", "pack:2 numa:1 core:4 pu:2");
  const Variable count("LOCAL_WORLD_SIZE", "4");
  const Variable rank("LOCAL_RANK", "2");
  host::Topology topology;
  const auto share = host::share_from_launcher(topology);
  REQUIRE(share);
  CHECK(share->cores == std::vector{8, 10});
  topology.keep_only(*share);
  REQUIRE(topology.nodes().size() == 1);
  CHECK(topology.nodes()[0].socket == 1);
  CHECK(topology.nodes()[0].core_count == 2);
  const Variable nonsense("LOCAL_RANK", "4");
  CHECK(!host::share_from_launcher(topology));
}
