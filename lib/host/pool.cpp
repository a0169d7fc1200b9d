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
#include "lib/host/arena.h"
#include "lib/host/headroom.h"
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
// NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): next_task_ starts a cache line
class NodeWorkers {
 public:
  // Starts as many of the threads as the system allows. Throws if that is none.
  NodeWorkers(const Topology& topology, const Node& node, int wanted) : node(node) {
    const std::future<void> started = started_.get_future();
    leader_ = start_thread("offstep-step", [this, &topology, wanted] { lead(topology, wanted); });
    started.wait();
  }
  ~NodeWorkers() { jobs.close(); }

  int thread_count() const { return 1 + static_cast<int>(followers_.size()); }

  Mailbox<Job> jobs;
  const Node& node;

 private:
  void lead(const Topology& topology, int wanted) {
    std::optional<Arena> arena;
    try {
      if (wanted > 1) arena.emplace(wanted);
    } catch (const std::exception&) {  // the leader works alone
    }
    // The followers inherit this. oneTBB's own constraint silently does nothing without tbbbind.
    topology.bind_this_thread(node.cpus);
    if (arena) recruit(*arena, wanted);
    started_.set_value();

    while (Job* first = jobs.take()) {
      gather(first);
      if (arena && ends_[job_count_ - 1] > 1) {
        arena->run([](void* workers) { static_cast<NodeWorkers*>(workers)->work(); }, this);
      }
      // Does whatever is left. Its first load also acquires all that the workers did.
      work();
    }
    if (arena) arena->close();
    followers_.clear();
  }

  void recruit(Arena& arena, int wanted) noexcept {
    try {
      followers_.reserve(wanted - 1);
      arena.admit([&] {
        while (thread_count() < wanted && add_follower(arena)) {
        }
      });
    } catch (const std::bad_alloc&) {  // those that have entered will do
    }
  }

  bool add_follower(Arena& arena) {
    const auto entered = std::make_shared<std::promise<bool>>();
    std::future<bool> has_entered = entered->get_future();
    auto thread = try_start_thread("offstep-step", [&arena, entered] {
      try {
        arena.serve([&] { entered->set_value(true); });
      } catch (const std::exception&) {
        entered->set_value(false);
      }
    });
    if (!thread || !has_entered.get()) return false;
    followers_.push_back(std::move(*thread));
    return true;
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
    std::int64_t task = next_task_.load(std::memory_order_acquire);
    const std::int64_t task_count = ends_[job_count_ - 1];
    std::size_t index = 0;
    while (task < task_count) {
      const std::int64_t claimed = claim_size(task_count - task);
      task = next_task_.fetch_add(claimed, std::memory_order_acq_rel);
      for (const std::int64_t end = std::min(task + claimed, task_count); task < end; ++task) {
        while (task >= ends_[index]) ++index;
        Job& job = *round_[index];
        job.run(task - (index == 0 ? 0 : ends_[index - 1]));
        if (job.unfinished_.fetch_sub(1, std::memory_order_acq_rel) == 1) job.finish();
      }
    }
    next_task_.fetch_add(1, std::memory_order_release);
  }

  // Neighbouring tasks have neighbouring memory, so a core that takes several keeps its prefetches
  // useful. Towards a round's end they are taken singly, so that all workers finish together.
  std::int64_t claim_size(std::int64_t tasks_left) const {
    return std::clamp<std::int64_t>(tasks_left / (8 * thread_count()), 1, 4);
  }

  static constexpr std::size_t kRoundJobs = 1024;
  std::array<Job*, kRoundJobs> round_{};
  std::array<std::int64_t, kRoundJobs> ends_{};
  std::size_t job_count_ = 0;
  std::vector<std::jthread> followers_;  // the leader starts and joins them
  alignas(64) std::atomic<std::int64_t> next_task_{0};
  std::promise<void> started_;
  std::jthread leader_;
};

Pool::Pool(const Topology& topology, int threads) {
  std::vector<int> core_counts;
  for (const Node& node : topology.nodes()) core_counts.push_back(node.core_count);
  const int core_count = std::reduce(core_counts.begin(), core_counts.end());
  wanted_thread_count_ = threads > 0 ? threads : default_threads(core_count, topology.rank_count());
  const std::vector<int> shares = share_threads(core_counts, wanted_thread_count_);
  node_workers_.reserve(shares.size());
  capacities_.reserve(shares.size());

  if (wanted_thread_count_ > 1) {
    const Headroom headroom;
    try {
      for (std::size_t at = 0; at < shares.size() && headroom.is_held(); ++at) {
        if (shares[at] > 0) add_node(topology, topology.nodes()[at], shares[at]);
      }
    } catch (const std::exception&) {  // the nodes that have threads will do
    }
  }
  if (node_workers_.empty()) add_node(topology, topology.nodes().front(), 1);
}

void Pool::add_node(const Topology& topology, const Node& node, int threads) {
  node_workers_.push_back(std::make_unique<NodeWorkers>(topology, node, threads));
  const int started = node_workers_.back()->thread_count();
  capacities_.push_back({node.os_index, node.socket, started, node.memory_bytes});
  thread_count_ += started;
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
