// Saves and loads the state that one rank holds, together with the other ranks.
#pragma once

#include <algorithm>

#include "lib/checkpoint/file.h"
#include "lib/checkpoint/shard.h"
#include "lib/ranks/team.h"

namespace offstep::checkpoint {

struct HeldTensor {
  TensorRecord record;  // with no parts
  Range part;
  std::array<std::byte*, kEveryArray.size()> arrays;
};

struct State {
  std::vector<HeldTensor> tensors;  // by index
  std::map<int, Group> groups;
};

// The ranks, or else this process alone.
class Party {
 public:
  Party(ranks::Team* team, ranks::Call call, int threads)
      : team_(team), call_(call), threads_(std::clamp(threads, kFewestThreads, kMostThreads)) {}

  int rank() const { return team_ != nullptr ? team_->rank() : 0; }
  int size() const { return team_ != nullptr ? team_->size() : 1; }
  int threads() const { return threads_; }

  // Throws on all ranks if `work(Note&)` does on any.
  template <class Work>
  void together(Work work) {
    if (team_ != nullptr) return team_->meet(call_, work);
    own_.clear();
    work(own_);
  }
  std::string_view note_of(int rank) const {
    return team_ != nullptr ? team_->note_of(rank) : own_;
  }
  void require_same_lines() const {
    if (team_ != nullptr) team_->require_same_lines();
  }

 private:
  // They mostly wait for the disk, and each has a chunk in memory.
  static constexpr int kFewestThreads = 2, kMostThreads = 16;

  ranks::Team* team_;
  ranks::Call call_;
  int threads_;
  ranks::Note own_;
};

void save(const Path& folder, const State& state, const std::string& notes, Party& party);

Manifest read_manifest(const Path& folder);

// Thrown by a load that failed while it was overwriting a state that had been stepped.
class StateLost : public Error {
  using Error::Error;
};

// Fills the arrays, and sets the step counts and groups in `state`.
void load(const Path& folder, State& state, bool allows_new_tensors, Party& party);

}  // namespace offstep::checkpoint
