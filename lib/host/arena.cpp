#include "lib/host/arena.h"

#include <oneapi/tbb/global_control.h>
#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_scheduler_observer.h>

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>

namespace offstep::host {
namespace {

// Binds oneTBB's workers to a node while they are in its arena, since they are shared with any
// other user of oneTBB. Its own NUMA constraint silently does nothing without tbbbind.
class BindWorkers : public tbb::task_scheduler_observer {
 public:
  BindWorkers(tbb::task_arena& arena, const Topology& topology, const Node& node)
      : task_scheduler_observer(arena), topology_(topology), node_(node) {
    for (int slot = 0; slot < arena.max_concurrency(); ++slot) {
      saved_.push_back(Topology::empty_bitmap());
    }
    observe(true);
  }

  // A worker that is still inside would never hear of its exit. They leave soon after the work
  // ends.
  ~BindWorkers() override {
    for (int patience = 10000; inside_ > 0 && patience > 0; --patience) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    observe(false);
  }

  void on_scheduler_entry(bool is_worker) override {
    if (!is_worker) return;
    ++inside_;
    const Bitmap* saved = slot();
    if (saved != nullptr && topology_.read_this_thread(*saved)) {
      topology_.bind_this_thread(node_.cpus);
    }
  }

  void on_scheduler_exit(bool is_worker) override {
    if (!is_worker) return;
    if (const Bitmap* saved = slot()) topology_.bind_this_thread(*saved);
    --inside_;
  }

 private:
  const Bitmap* slot() const {
    const auto index = static_cast<std::size_t>(tbb::this_task_arena::current_thread_index());
    return index < saved_.size() ? &saved_[index] : nullptr;
  }

  const Topology& topology_;
  const Node& node_;
  std::vector<Bitmap> saved_;
  std::atomic<int> inside_ = 0;
};

}  // namespace

// The members that need the headers of oneTBB.
struct Arena::Parts {
  std::optional<tbb::global_control> limit;
  tbb::task_arena arena;
  std::optional<BindWorkers> binding;
};

Arena::Arena(const Topology& topology, const Node& node, int threads, int pool_threads)
    : parts_(std::make_unique<Parts>()) {
  // oneTBB stops at one thread for each CPU unless told otherwise. Of several limits it takes the
  // smallest, so every arena asks for the same.
  if (pool_threads > tbb::info::default_concurrency()) {
    parts_->limit.emplace(tbb::global_control::max_allowed_parallelism, kMaxThreads);
  }
  parts_->arena.initialize(threads);
  parts_->binding.emplace(parts_->arena, topology, node);
}

Arena::~Arena() = default;

void Arena::run(void (*work)(void*), void* context) noexcept {
  const int threads = parts_->arena.max_concurrency();
  try {
    parts_->arena.execute([&] {
      tbb::parallel_for(
          0, threads, [&](int) { work(context); }, tbb::simple_partitioner());
    });
  } catch (const std::exception&) {  // the caller does what is left
  }
}

}  // namespace offstep::host
