#include "lib/host/pool.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <future>
#include <numeric>
#include <string_view>

#include "lib/base/error.h"
#include "lib/base/mailbox.h"
#include "lib/base/thread.h"
#include "lib/host/limits.h"

namespace offstep::host {
namespace {

int default_threads(int core_count, int rank_count) {
  const std::string_view value = or_empty(std::getenv("OFFSTEP_THREADS"));
  if (value.empty()) {
    const int quota = std::max(1, cpu_quota().value_or(core_count * rank_count) / rank_count);
    return std::min({core_count, quota, kMaxThreads});
  }
  int threads = 0;
  const char* end = std::from_chars(value.begin(), value.end(), threads).ptr;
  if (end != value.end() || threads < 1 || threads > kMaxThreads) {
    fail(Fault::invalid_argument, "OFFSTEP_THREADS must be a whole number from 1 to ", kMaxThreads,
         ", not \"", value, "\"");
  }
  return threads;
}

}  // namespace

// The threads of one NUMA node. Their leader sleeps until jobs come, then works beside the others.
class NodeWorkers {
 public:
  NodeWorkers(const Topology& topology, const Node& node, int threads, int pool_threads)
      : node(node), threads(threads) {
    std::future<void> started = started_.get_future();
    leader_ = start_thread("offstep-step",
                           [this, &topology, pool_threads] { lead(topology, pool_threads); });
    started.get();
  }
  ~NodeWorkers() { jobs.close(); }

  const Node& node;
  const int threads;
  Mailbox<Job> jobs;

 private:
  void lead(const Topology& topology, int pool_threads) {
    std::optional<Arena> arena;
    try {
      arena.emplace(topology, node, threads, pool_threads);
      started_.set_value();
    } catch (...) {
      return started_.set_exception(std::current_exception());
    }
    topology.bind_this_thread(node.cpus);

    while (Job* first = jobs.take()) {
      gather(first);
      if (threads > 1 && ends_[job_count_ - 1] > 1) {
        arena->run([](void* workers) { static_cast<NodeWorkers*>(workers)->work(); }, this);
      }
      // Does whatever is left. Its claim also acquires all that the workers did.
      work();
    }
  }

  // A round is every job that waits, so that no worker idles at the end of each.
  void gather(Job* job) {
    std::int64_t task_count = 0;
    for (job_count_ = 0; job != nullptr;) {
      job->unfinished_.store(job->task_count(), std::memory_order_relaxed);
      task_count += job->task_count();
      round_[job_count_] = job;
      ends_[job_count_++] = task_count;
      job = job_count_ < round_.size() ? jobs.try_take() : nullptr;
    }
    next_task_.store(0, std::memory_order_release);
  }

  // Tasks are claimed in order, so that the first job, which is needed first, finishes first.
  void work() {
    // oneTBB has ordered this after gather() already, but not so that ThreadSanitizer can see it.
    static_cast<void>(next_task_.load(std::memory_order_acquire));
    std::size_t index = 0;
    while (true) {
      const std::int64_t task = next_task_.fetch_add(1, std::memory_order_acq_rel);
      while (index < job_count_ && task >= ends_[index]) ++index;
      if (index == job_count_) break;
      Job& job = *round_[index];
      job.run(task - (index == 0 ? 0 : ends_[index - 1]));
      if (job.unfinished_.fetch_sub(1, std::memory_order_acq_rel) == 1) job.finish();
    }
    next_task_.fetch_add(1, std::memory_order_release);
  }

  static constexpr std::size_t kRoundJobs = 1024;
  std::array<Job*, kRoundJobs> round_{};
  std::array<std::int64_t, kRoundJobs> ends_{};
  std::size_t job_count_ = 0;
  alignas(64) std::atomic<std::int64_t> next_task_{0};
  std::promise<void> started_;
  std::jthread leader_;
};

Pool::Pool(const Topology& topology, int threads) {
  std::vector<int> core_counts;
  for (const Node& node : topology.nodes()) core_counts.push_back(node.core_count);
  const int core_count = std::reduce(core_counts.begin(), core_counts.end());
  if (threads == 0) threads = default_threads(core_count, topology.rank_count());
  thread_count_ = threads;

  const std::vector<int> shares = share_threads(core_counts, threads);
  for (std::size_t at = 0; at < shares.size(); ++at) {
    if (shares[at] == 0) continue;
    const Node& node = topology.nodes()[at];
    node_workers_.push_back(std::make_unique<NodeWorkers>(topology, node, shares[at], threads));
    capacities_.push_back({node.os_index, node.socket, shares[at], node.memory_bytes});
  }
}

Pool::~Pool() = default;

const Node& Pool::node(int index) const {
  return node_workers_.at(index)->node;
}

void Pool::reserve(std::size_t more_jobs) {
  for (const auto& workers : node_workers_) workers->jobs.reserve(more_jobs);
}

void Pool::submit(int node, Job& job) {
  node_workers_[node]->jobs.post(&job);
}

}  // namespace offstep::host
