#include "lib/host/pool.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_scheduler_observer.h>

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

// oneTBB's own NUMA constraint silently does nothing without tbbbind, so hwloc does the binding.
// Workers are shared with any other user of oneTBB, and get their affinity back when they leave.
class BindWorkers : public tbb::task_scheduler_observer {
 public:
  BindWorkers(tbb::task_arena& arena, const Topology& topology, const Node& node)
      : task_scheduler_observer(arena), topology_(topology), node_(node) {
    for (int slot = 0; slot < arena.max_concurrency(); ++slot) {
      saved_.push_back(Topology::empty_bitmap());
    }
    observe(true);
  }
  ~BindWorkers() override { observe(false); }

  void on_scheduler_entry(bool is_worker) override {
    const Bitmap* saved = is_worker ? slot() : nullptr;
    if (saved != nullptr && topology_.read_this_thread(*saved)) {
      topology_.bind_this_thread(node_.cpus);
    }
  }

  void on_scheduler_exit(bool is_worker) override {
    if (const Bitmap* saved = is_worker ? slot() : nullptr) topology_.bind_this_thread(*saved);
  }

 private:
  const Bitmap* slot() const {
    const auto index = static_cast<std::size_t>(tbb::this_task_arena::current_thread_index());
    return index < saved_.size() ? &saved_[index] : nullptr;
  }

  const Topology& topology_;
  const Node& node_;
  std::vector<Bitmap> saved_;
};

int default_threads(int core_count) {
  const char* variable = std::getenv("OFFSTEP_THREADS");
  const std::string_view value = variable != nullptr ? variable : "";
  if (value.empty()) return std::min({core_count, cpu_quota().value_or(core_count), Pool::kMaxThreads});
  int threads = 0;
  const char* end = std::from_chars(value.begin(), value.end(), threads).ptr;
  if (end != value.end() || threads < 1 || threads > Pool::kMaxThreads) {
    fail(Fault::invalid_argument, "OFFSTEP_THREADS must be a whole number from 1 to ",
         Pool::kMaxThreads, ", not \"", value, "\"");
  }
  return threads;
}

}  // namespace

// One node's arena. Its leader sleeps until jobs come, then fills the arena's slot for a caller.
class Arena {
 public:
  Arena(const Topology& topology, const Node& node, int threads) : node(node), threads(threads) {
    std::future<void> started = started_.get_future();
    leader_ = start_thread("offstep-step", [this, &topology] { lead(topology); });
    started.get();
  }
  ~Arena() { jobs.close(); }

  const Node& node;
  const int threads;
  Mailbox<Job> jobs;

 private:
  void lead(const Topology& topology) {
    tbb::task_arena arena(threads);
    std::optional<BindWorkers> binding;
    try {
      arena.initialize();
      binding.emplace(arena, topology, node);
      started_.set_value();
    } catch (...) {
      return started_.set_exception(std::current_exception());
    }
    topology.bind_this_thread(node.cpus);

    while (Job* first = jobs.take()) {
      gather(first);
      if (threads > 1 && ends_[job_count_ - 1] > 1) {
        try {
          arena.execute([this] {
            tbb::parallel_for(0, threads, [this](int) { work(); }, tbb::simple_partitioner());
          });
        } catch (const std::exception&) {  // no memory or no threads: the leader does the rest
        }
      }
      work();
      // oneTBB has joined the workers already. This says so in a way that sanitizers can see.
      static_cast<void>(next_task_.load(std::memory_order_acquire));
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

// oneTBB stops at one thread for each CPU unless told otherwise. Of several limits it takes the
// smallest, so every pool asks for the same.
struct Pool::WorkerLimit {
  tbb::global_control control{tbb::global_control::max_allowed_parallelism, kMaxThreads};
};

Pool::Pool(const Topology& topology, int threads) {
  std::vector<int> core_counts;
  for (const Node& node : topology.nodes()) core_counts.push_back(node.core_count);
  const int core_count = std::reduce(core_counts.begin(), core_counts.end());
  if (threads == 0) threads = default_threads(core_count);
  if (threads > tbb::info::default_concurrency()) limit_ = std::make_unique<WorkerLimit>();

  const std::vector<int> shares = share_threads(core_counts, threads);
  for (std::size_t node = 0; node < shares.size(); ++node) {
    if (shares[node] == 0) continue;
    arenas_.push_back(std::make_unique<Arena>(topology, topology.nodes()[node], shares[node]));
  }
}

Pool::~Pool() = default;

const Node& Pool::node(int index) const {
  return arenas_.at(index)->node;
}

int Pool::threads_on(int node) const {
  return arenas_.at(node)->threads;
}

int Pool::thread_count() const {
  int count = 0;
  for (const auto& arena : arenas_) count += arena->threads;
  return count;
}

void Pool::reserve(std::size_t more_jobs) {
  for (const auto& arena : arenas_) arena->jobs.reserve(more_jobs);
}

void Pool::submit(int node, Job& job) {
  arenas_[node]->jobs.post(&job);
}

}  // namespace offstep::host
