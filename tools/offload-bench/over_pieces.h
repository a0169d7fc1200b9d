// Times work on a tensor's pieces, on the threads that would step them.
#pragma once

#include <deque>
#include <future>

#include "lib/base/numbers.h"
#include "lib/engine/engine.h"

namespace offstep::bench {

// Visits one node's pieces.
template <class Visit>
struct PiecesJob final : host::Job {
  const Visit* visit = nullptr;
  std::vector<const Piece*> pieces;
  std::promise<void> done;

  std::int64_t task_count() const override { return std::ssize(pieces); }
  void run(std::int64_t task) noexcept override { (*visit)(*pieces[task]); }
  void finish() noexcept override { std::promise<void>(std::move(done)).set_value(); }
};

// The pieces are those of the engine's first tensor.
template <class Visit>
double seconds_over_pieces(Engine& engine, const Visit& visit) {
  std::deque<PiecesJob<Visit>> jobs(engine.pool().node_count());
  for (const Piece& piece : engine.state(0).pieces) jobs[piece.node].pieces.push_back(&piece);
  std::vector<std::future<void>> running;
  running.reserve(jobs.size());
  const double start = now_seconds();
  for (int node = 0; node < std::ssize(jobs); ++node) {
    if (jobs[node].pieces.empty()) continue;
    jobs[node].visit = &visit;
    running.push_back(jobs[node].done.get_future());
    engine.pool().submit(node, jobs[node]);
  }
  for (auto& job : running) job.wait();
  return now_seconds() - start;
}

}  // namespace offstep::bench
