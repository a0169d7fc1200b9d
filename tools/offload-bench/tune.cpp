// Searches one setting at a time. Memory's speed drifts, so a candidate takes turns with the best
// so far, and only their ratio counts.
#include <sched.h>

#include <set>

#include "tools/offload-bench/commands.h"
#include "tools/offload-bench/report.h"

namespace offstep::bench {
namespace {

constexpr double kLeastGain = 1.03;  // anything less is within the noise
constexpr int kFewestRounds = 3, kMostRounds = 31;

// Settings that the tuner may recommend.
struct Candidate {
  Options options;
  std::string nodes = {};  // as numactl takes them; empty: offstep's own choice
};

using Change = std::function<void(Candidate&)>;

std::vector<Change> placements() {
  const host::Topology topology;
  std::map<int, Candidate> sockets;
  for (const host::Node& node : topology.nodes()) {
    Candidate& socket = sockets[node.socket];
    socket.nodes += text(socket.nodes.empty() ? "" : ",", node.os_index);
    socket.options.share = {.cores = topology.claim(node.os_index).near};
  }
  std::vector<Change> changes;
  for (const auto& entry : sockets) {
    if (sockets.size() == 1) break;
    changes.emplace_back([socket = entry.second](Candidate& candidate) {
      candidate.nodes = socket.nodes;
      candidate.options.share = socket.options.share;
    });
  }
  return changes;
}

std::vector<Change> thread_counts(int usual) {
  cpu_set_t allowed;
  const int cpus =
      sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : usual;
  std::set<int, std::greater<>> counts = {cpus, usual - 1, usual * 3 / 4, usual / 2, usual / 4};
  std::erase_if(counts, [&](int count) { return count < 1 || count == usual; });
  std::vector<Change> changes;
  changes.reserve(counts.size());
  for (const int count : counts) {
    changes.emplace_back([count](Candidate& candidate) { candidate.options.threads = count; });
  }
  return changes;
}

std::vector<Change> bucket_sizes() {
  std::vector<Change> changes;
  for (const std::int64_t mebibytes : {4, 64, 1, 8, 32}) {
    changes.emplace_back(
        [mebibytes](Candidate& candidate) { candidate.options.bucket_bytes = mebibytes << 20; });
  }
  return changes;
}

// The result of timing one candidate against another.
struct Trial {
  Candidate candidate;
  Stats stats;
  double step_seconds;
  double speedup;  // over its rival
};

Trial duel(const Model& model, const Candidate& candidate, const Candidate& rival,
           double deadline) {
  Stepper ours(model, candidate.options);
  Stepper theirs(model, rival.options);
  std::vector<double> times;
  std::vector<double> ratios;
  while (std::ssize(times) < kFewestRounds ||
         (std::ssize(times) < kMostRounds && now_seconds() < deadline)) {
    times.push_back(ours.step_seconds());
    ratios.push_back(theirs.step_seconds() / times.back());
  }
  return {candidate, ours.stats(), median(times), median(ratios)};
}

Json json_of(const Trial& trial) {
  return {{"threads", trial.stats.threads},
          {"bucket_bytes", trial.stats.bucket_bytes},
          {"cpunodebind", trial.candidate.nodes.empty() ? Json() : Json(trial.candidate.nodes)},
          {"step_seconds", trial.step_seconds},
          {"speedup", trial.speedup}};
}

void print_trials(const Workload& workload, const std::vector<Trial>& trials, std::size_t untried,
                  const Trial& chosen, std::optional<double> last_check) {
  std::printf("%s parameters: %s\n\n%8s %11s %11s %9s   %s\n", count_text(workload.params).c_str(),
              workload.description().c_str(), "threads", "bucket MiB", "NUMA nodes", "step ms",
              "speed against the best so far");
  for (const Trial& trial : trials) {
    const std::string& nodes = trial.candidate.nodes;
    std::printf("%8d %11g %11s %9.2f   %.2fx\n", trial.stats.threads,
                static_cast<double>(trial.stats.bucket_bytes) / (1 << 20),
                nodes.empty() ? "any" : nodes.c_str(), trial.step_seconds * 1e3, trial.speedup);
  }
  if (untried > 0) std::printf("Time ran out with %zu untried; give it more --seconds.\n", untried);
  warn_if_small(workload.params);
  if (!last_check) {
    std::printf("\nNothing beat the defaults (%.2f ms) by more than 3%%. They are:\n",
                chosen.step_seconds * 1e3);
  } else if (*last_check < kLeastGain) {
    std::printf(
        "\nThe gain did not repeat: in a last check the winner was %.2fx as fast as the "
        "defaults.\nThe machine may be busy. The defaults (%.2f ms) are:\n",
        *last_check, chosen.step_seconds * 1e3);
  } else {
    std::printf("\nIn a last check, these were %.2fx as fast as the defaults:\n", *last_check);
  }
  const int threads = chosen.stats.threads;
  const std::int64_t bucket = chosen.stats.bucket_bytes;
  std::puts(text("  offstep.AdamW       threads=", threads, ", bucket_bytes=", bucket,
                 "\n  python -m offstep   --threads ", threads, " --bucket-bytes ", bucket,
                 "\n  hooks.h             OFFSTEP_THREADS=", threads,
                 " OFFSTEP_BUCKET_BYTES=", bucket)
                .c_str());
  if (!chosen.candidate.nodes.empty()) {
    std::printf("  and start with      numactl --cpunodebind=%s\n", chosen.candidate.nodes.c_str());
  }
}

}  // namespace

void run_tune(const Workload& workload, double seconds, bool json) {
  const double start = now_seconds();
  workload.require_room(2);
  const Model model(workload);
  const Candidate defaults{workload.options};

  std::vector<Change> changes = placements();
  for (const auto& more :
       {thread_counts(Engine(defaults.options, nullptr).stats().threads), bucket_sizes()}) {
    changes.insert(changes.end(), more.begin(), more.end());
  }
  Candidate best = defaults;
  bool has_winner = false;
  std::optional<double> last_check;  // its speed against the defaults
  std::vector<Trial> trials;
  Trial chosen{};
  {
    Status status;
    for (const Change& change : changes) {
      // Two shares are kept for the last duel, which guards against a lucky winner.
      const auto shares = static_cast<double>(changes.size() - trials.size() + 2);
      const double left = start + seconds - now_seconds();
      if (left < seconds / 8 && !trials.empty()) break;
      status.show(text("trial ", trials.size() + 1, " of ", changes.size()));
      Candidate candidate = best;
      change(candidate);
      trials.push_back(duel(model, candidate, best, now_seconds() + left / shares));
      if (trials.back().speedup < kLeastGain) continue;
      best = candidate;
      has_winner = true;
    }
    status.show("checking against the defaults");
    if (has_winner) {
      chosen = duel(model, best, defaults, start + seconds);
      last_check = chosen.speedup;
    }
    if (last_check.value_or(1) < kLeastGain) {
      Stepper stepper(model, defaults.options);
      const double step =
          median({stepper.step_seconds(), stepper.step_seconds(), stepper.step_seconds()});
      chosen = {defaults, stepper.stats(), step, 1};
    }
  }

  const std::size_t untried = changes.size() - trials.size();
  if (!json) return print_trials(workload, trials, untried, chosen, last_check);
  Json result = json_of(chosen);
  result["untried"] = untried;
  for (const Trial& trial : trials) result["trials"].push_back(json_of(trial));
  print_json(result);
}

}  // namespace offstep::bench
