#pragma once

#include <map>

#include "lib/pipeline/tensor.h"
#include "lib/ranks/rank_group.h"

namespace offstep::zero {

// A view of what all ranks must have in common when they train together: the request, the
// hyperparameters, and each tensor's step count and sum.
struct ReplicatedSettings {
  StepOptions& request;
  std::map<int, ParamGroup>& groups;
  std::span<Tensor* const> tensors;
  std::span<const int> used_groups;
  bool at_rest;  // no step is in flight, so step counts can be read

  void write(ranks::Payload& payload) const;
  // These consume the settings from the front of the payloads.
  void adopt(std::string_view& payload) const;
  void require_same(int rank, std::string_view& payload, int other_rank,
                    std::string_view& other) const;
};

}  // namespace offstep::zero
