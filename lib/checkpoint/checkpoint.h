// Saves and loads the state that one rank holds, together with the other ranks.
#pragma once

#include "lib/checkpoint/file.h"
#include "lib/checkpoint/shard.h"
#include "lib/ranks/rank_group.h"

namespace offstep::checkpoint {

// The part of one tensor's state that this rank has in memory.
struct HeldTensor {
  TensorRecord record;  // with no parts
  Range part;
  PerArray<std::byte*> arrays;
};

// Everything that this rank saves or loads.
struct State {
  std::vector<HeldTensor> tensors;  // by index
  std::map<int, ParamGroup> groups;
  bool has_dropped_ema = false;  // a load found an average, and no array for it
};

void save(const Path& folder, const State& state, const std::string& notes,
          ranks::RankGroup& rank_group, int threads);

Manifest read_manifest(const Path& folder);

// Thrown by a load that failed while it was overwriting a state that had been stepped.
class StateLost : public Error {
  using Error::Error;
};

// Fills the arrays, and sets the step counts, the clipping history and the groups in `state`.
void load(const Path& folder, State& state, bool allows_new_tensors, ranks::RankGroup& rank_group,
          int threads);

}  // namespace offstep::checkpoint
