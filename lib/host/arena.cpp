#include "lib/host/arena.h"

#include <oneapi/tbb/task_arena.h>
#include <oneapi/tbb/task_group.h>

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

namespace offstep::host {
namespace {

// The leader's own tasks are all of one type, so that each reuses the memory of an earlier one.
struct Task {
  void (*work)(void*);
  void* context;
  void operator()() const { work(context); }
};

}  // namespace

// The members that need the headers of oneTBB, and the signal that a round of tasks has begun.
struct Arena::Parts {
  explicit Parts(int slots) : arena(slots, slots) {}

  // Idle threads sleep here, and not in oneTBB. That lists its sleepers on their stacks, which a
  // forked child would reuse.
  bool await_round(std::uint64_t& seen) {
    // Rounds often come back to back, and waking takes longer than this.
    for (int spins = 0; spins < 200 && round == seen; ++spins) std::this_thread::yield();
    if (round == seen) {
      std::unique_lock lock(mutex);
      begun.wait(lock, [&] { return round != seen; });
    }
    seen = round;
    return !closed;
  }

  void begin_round() {
    std::unique_lock lock(mutex);
    ++round;
    lock.unlock();
    begun.notify_all();
  }

  tbb::task_arena arena;
  tbb::task_group tasks;
  std::mutex mutex;
  std::condition_variable begun;
  std::atomic<std::uint64_t> round = 0;
  std::atomic<bool> closed = false;
  std::atomic<int> follower_count = 0;
};

Arena::Arena(int slots) : parts_(std::make_unique<Parts>(slots)) {
  // A task that oneTBB has no memory to queue is waited for in vain. So its queue is grown now, to
  // more than a round needs.
  constexpr int kQueueSlack = 64;
  try {
    parts_->arena.execute([&] {
      for (int task = 0; task < slots + kQueueSlack; ++task)
        parts_->tasks.run(Task{[](void*) {}, nullptr});
      parts_->tasks.wait();
    });
  } catch (...) {
    static_cast<void>(parts_.release());  // destroying the group would wait for that task
    throw;
  }
}

Arena::~Arena() = default;

void Arena::admit(const std::function<void()>& recruit) {
  parts_->arena.execute(recruit);
}

// These threads only take the leader's tasks, so they allocate nothing once they are inside.
void Arena::serve(const std::function<void()>& entered) {
  parts_->arena.execute([&] {
    ++parts_->follower_count;
    entered();
    for (std::uint64_t seen = 0; parts_->await_round(seen);) parts_->tasks.wait();
  });
}

void Arena::close() {
  parts_->closed = true;
  parts_->begin_round();
}

void Arena::run(void (*work)(void*), void* context) noexcept {
  parts_->arena.execute([&] {
    try {
      for (int task = 0; task <= parts_->follower_count; ++task)
        parts_->tasks.run(Task{work, context});
    } catch (const std::bad_alloc&) {  // the caller does what is left
    }
    parts_->begin_round();
    parts_->tasks.wait();
  });
}

}  // namespace offstep::host
