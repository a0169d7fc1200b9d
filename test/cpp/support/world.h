// Ranks as threads: on GPUs over NCCL, and in host memory over collectives of the test's own.
#pragma once

#include <functional>

#include "test/cpp/support/trainer.h"

// `body` gets this rank's Setup, whose ranks may still be changed. A REQUIRE in it ends that rank.
using RankBody = std::function<void(Setup setup, offstep_ranks& ranks)>;
void on_ranks(const Setup& like, int world_size, const RankBody& body);

// Two and three in host memory, and otherwise one for each GPU.
std::vector<int> world_sizes(const Route& route);

// The elements of a gradient that fall to one rank, so that the ranks' sum is exact.
reference::Bytes share_of(reference::Bytes gradient, reference::Format format,
                          const offstep_ranks& ranks);

// One snapshot from those of every rank. Fails unless their weights and step counts are the same.
Snapshot joined(const std::vector<Snapshot>& parts);
