// How the pager foresees the uses of weights.
#include "lib/paging/use_order.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace {

using offstep::paging::UseOrder;
using Uses = std::vector<int>;

// Forward; and then backward, which computes each block's forward again. Weight 0 is tied.
Uses recomputing_pass(int blocks, int weights_in_block) {
  Uses uses(1 + blocks * weights_in_block);
  std::iota(uses.begin(), uses.end(), 0);
  uses.insert(uses.end(), {0, 0});
  for (int block = blocks - 1; block >= 0; --block) {
    const int first = 1 + block * weights_in_block;
    for (int i = 0; i < weights_in_block; ++i) uses.push_back(first + i);
    for (int i = weights_in_block - 1; i >= 0; --i) uses.push_back(first + i);
  }
  uses.push_back(UseOrder::kEndOfPass);
  return uses;
}

UseOrder expecting(int weight_count) {
  UseOrder order;
  for (int index = 0; index < weight_count; ++index) order.expect(index);
  return order;
}

// Notes the uses, and returns those that were neither next nor in an expected run.
Uses surprises_in(UseOrder& order, const Uses& uses) {
  Uses surprises;
  for (const int index : uses) {
    if (order.distance(index) > 1) surprises.push_back(index);
    order.note(index);
  }
  return surprises;
}

}  // namespace

TEST_CASE("the first forward is expected in the order in which the weights were added") {
  UseOrder order = expecting(5);
  CHECK(order.distance(4) == 5);
  CHECK(order.distance(5) == UseOrder::kNever);
  CHECK(surprises_in(order, {0, 1, 2, 3, 4}).empty());
}

TEST_CASE("a pass with recomputation is foreseen exactly from its second time on") {
  std::mt19937_64 random(3);
  for (int trial = 0; trial < 60; ++trial) {
    const int blocks = 1 + trial % 20;
    const int weights_in_block = 1 + trial % 7;
    INFO(blocks, " blocks of ", weights_in_block);
    Uses names(1 + blocks * weights_in_block);  // so that they were added in another order
    std::iota(names.begin(), names.end(), 0);
    if (trial % 2 == 1) std::ranges::shuffle(names, random);
    Uses pass = recomputing_pass(blocks, weights_in_block);
    for (int& index : pass) index = index >= 0 ? names[index] : index;
    Uses runs = pass;
    runs.erase(std::unique(runs.begin(), runs.end()), runs.end());

    UseOrder order = expecting(static_cast<int>(names.size()));
    surprises_in(order, pass);
    for (int round = 0; round < 3; ++round) {
      REQUIRE(std::ranges::equal(order.upcoming(), runs, {}, &UseOrder::Entry::index));
      for (const int index : names)
        REQUIRE(order.distance(index) == std::ranges::find(runs, index) - runs.begin() + 1);
      REQUIRE(surprises_in(order, pass).empty());
    }
  }
}

TEST_CASE("skipped weights cost one surprise, or two if they are many, and an extra one its own") {
  Uses pass(100);
  std::iota(pass.begin(), pass.end(), 0);
  pass.push_back(UseOrder::kEndOfPass);
  const auto surprises_after_two_passes = [&](const Uses& changed) {
    UseOrder order = expecting(100);
    for (int round = 0; round < 2; ++round) surprises_in(order, pass);
    Uses surprises = surprises_in(order, changed);
    CHECK(surprises_in(order, changed).empty());
    return surprises;
  };
  const auto without = [&](int first, int end) {
    Uses uses = pass;
    uses.erase(uses.begin() + first, uses.begin() + end);
    return uses;
  };
  CHECK(surprises_after_two_passes(without(10, 15)) == Uses{15});
  CHECK(surprises_after_two_passes(without(10, 70)) == Uses{70, 71});
  Uses with_extra = pass;
  with_extra.insert(with_extra.begin() + 50, 200);
  CHECK(surprises_after_two_passes(with_extra) == Uses{200});
}

TEST_CASE("a long run forgets its older uses, and still foresees every one") {
  const Uses pass = recomputing_pass(10, 5);
  UseOrder order = expecting(51);
  surprises_in(order, pass);
  int times_forgotten = 0;
  for (std::size_t noted = 0; noted < 900'000; noted += pass.size()) {
    const std::size_t logged = order.logged_count();
    if (!surprises_in(order, pass).empty()) FAIL("surprised after ", noted, " uses");
    times_forgotten += order.logged_count() < logged ? 1 : 0;
  }
  CHECK(times_forgotten == 2);
}
