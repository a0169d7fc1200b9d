// The double's model of host memory, on which the simulated iterations rest.
#include "test/cuda_double/bandwidth.h"

#include <doctest/doctest.h>

#include <array>

using cuda_double::Access;
using cuda_double::RecentPasses;
using cuda_double::SharedBandwidth;
using doctest::Approx;

TEST_CASE("a flow alone moves at its own limit, or at the whole bandwidth if that is less") {
  SharedBandwidth memory(100);
  CHECK(memory.reached_at(0, memory.queue(0, 25, 50, 1)) == Approx(3));
  CHECK(memory.reached_at(0, memory.queue(0, 500, 50, 10)) == Approx(10.5));
}

TEST_CASE("flows share the bandwidth equally, and take over what one cannot use") {
  SharedBandwidth memory(100);
  const double copy = memory.queue(0, 10, 100, 0);
  const double brief = memory.queue(1, 100, 45, 0);
  const double lasting = memory.queue(2, 100, 135, 0);
  CHECK(memory.reached_at(0, copy) == Approx(10));
  CHECK(memory.reached_at(1, brief) == Approx(1));
  CHECK(memory.reached_at(2, lasting) == Approx(2));
}

TEST_CASE("bytes that are queued later delay other flows, but not earlier bytes of their own") {
  SharedBandwidth memory(100);
  const double first = memory.queue(0, 100, 100, 0);
  const double second = memory.queue(0, 100, 100, 0.25);
  CHECK(memory.reached_at(0, first) == Approx(1));
  memory.queue(1, 100, 1000, 0.5);
  CHECK(memory.reached_at(0, first) == Approx(1.5));
  CHECK(memory.reached_at(0, second) == Approx(3.5));
}

TEST_CASE("busy flows move exactly the whole bandwidth between them") {
  SharedBandwidth memory(100);
  std::array<double, 3> ends{};
  double bytes = 0;
  for (int turn = 0; turn < 300; ++turn) {
    bytes += 7 + turn % 11;
    ends.at(turn % 3) = memory.queue(turn % 3, 100, 7 + turn % 11, turn * 0.01);
  }
  double last = 0;
  for (int flow = 0; flow < 3; ++flow)
    last = std::max(last, memory.reached_at(flow, ends.at(flow)));
  CHECK(last == Approx(bytes / 100));
}

TEST_CASE("a pass pays for what its thread's last two passes did not leave in the cache") {
  const std::array<std::byte, 400> memory{};
  RecentPasses cache;
  const auto traffic = [&](std::size_t at, std::size_t bytes, bool writes) {
    return cache.traffic_of(std::array{Access{&memory.at(at), bytes, writes}});
  };
  CHECK(traffic(0, 100, false) == 100);
  for (std::size_t at = 0; at < 100; at += 25) CHECK(traffic(at, 25, false) == 0);
  CHECK(traffic(0, 100, true) == 100);
  CHECK(traffic(0, 100, true) == 0);
  CHECK(traffic(100, 100, true) == 200);
  CHECK(traffic(200, 100, false) == 100);
  CHECK(traffic(100, 100, false) == 0);
  CHECK(traffic(0, 100, false) == 100);

  cache.forget(&memory.at(50), 1);  // as when a copy refills a staging slot
  CHECK(traffic(0, 100, false) == 100);
}
