#include <doctest/doctest.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <future>
#include <map>
#include <set>
#include <thread>

#include "lib/host/limits.h"
#include "lib/host/pool.h"
#include "lib/host/slab.h"
#include "test/cpp/support/environment.h"

using namespace offstep::host;
namespace fs = std::filesystem;

namespace {

// A made-up /proc and /sys.
struct Root {
  fs::path path = fs::temp_directory_path() / ("offstep-root-" + std::to_string(getpid()));

  explicit Root(const std::map<std::string, std::string>& files) {
    for (const auto& [name, contents] : files) {
      fs::create_directories((path / name).parent_path());
      std::ofstream(path / name) << contents;
    }
  }
  ~Root() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }
};

std::set<int> allowed_cpus() {
  cpu_set_t mask;
  sched_getaffinity(0, sizeof mask, &mask);
  std::set<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.insert(cpu);
  }
  return cpus;
}

// Notes where its tasks ran. Each waits until `company` threads have come, or for ten seconds.
struct Census final : Job {
  std::size_t company = 1;
  std::mutex mutex;
  std::condition_variable arrived;
  std::map<std::thread::id, std::set<int>> threads;
  std::vector<int> runs = std::vector<int>(64);
  std::promise<void> done;

  std::int64_t task_count() const override { return std::ssize(runs); }
  void run(std::int64_t task) noexcept override {
    std::unique_lock lock(mutex);
    ++runs[task];
    threads[std::this_thread::get_id()] = allowed_cpus();
    arrived.notify_all();
    if (!arrived.wait_for(lock, std::chrono::seconds(10),
                          [&] { return threads.size() >= company; }))
      company = 0;
  }
  void finish() noexcept override { std::promise<void>(std::move(done)).set_value(); }

  void run_on(Pool& pool, int node) {
    company = pool.threads_on(node);
    const std::future<void> finished = done.get_future();
    pool.submit(node, *this);
    finished.wait();
  }
};

}  // namespace

TEST_CASE("the tightest version 2 cgroup sets the limits, and its file cache counts as free") {
  const Root root(
      {{"proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n"},
       {"proc/self/cgroup", "0::/jobs/one\n"},
       {"sys/fs/cgroup/jobs/memory.max", "5000000\n"},
       {"sys/fs/cgroup/jobs/memory.current", "3000000\n"},
       {"sys/fs/cgroup/jobs/memory.stat", "anon 1\ninactive_file 400000\nactive_file 100000\n"},
       {"sys/fs/cgroup/jobs/cpu.max", "250000 100000\n"},
       {"sys/fs/cgroup/jobs/one/memory.max", "max\n"},
       {"sys/fs/cgroup/jobs/one/cpu.max", "max 100000\n"}});
  CHECK(free_memory(root.path)->bytes == 2500000);
  CHECK(free_memory(root.path)->holder == std::string("this cgroup"));
  CHECK(cpu_quota(root.path) == 2);
}

TEST_CASE("a container's version 1 cgroup is found at the root of its mount") {
  const Root root({{"proc/self/cgroup", "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n"},
                   {"sys/fs/cgroup/memory/memory.limit_in_bytes", "900\n"},
                   {"sys/fs/cgroup/memory/memory.usage_in_bytes", "500\n"},
                   {"sys/fs/cgroup/memory/memory.stat", "total_inactive_file 100\n"},
                   {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n"},
                   {"sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n"}});
  CHECK(free_memory(root.path)->bytes == 500);
  CHECK(cpu_quota(root.path) == 1);
}

TEST_CASE("with no cgroup the machine sets the limit, and with no /proc there is none") {
  const Root root(std::map<std::string, std::string>{{"proc/meminfo", "MemAvailable: 8 kB\n"}});
  CHECK(free_memory(root.path)->bytes == 8192);
  CHECK(!cpu_quota(root.path));
  CHECK(!free_memory(root.path / "nowhere"));
}

TEST_CASE("threads are dealt to nodes in proportion to their cores") {
  CHECK(share_threads(std::vector{6, 2}, 4) == std::vector{3, 1});
  CHECK(share_threads(std::vector{4, 4}, 1) == std::vector{1, 0});
  CHECK(share_threads(std::vector{1, 1}, 5) == std::vector{3, 2});
}

TEST_CASE("a pool runs every task once on all its threads, even more than there are cores") {
  const Topology topology;
  for (const int threads : {1, 2, 5}) {
    Pool pool(topology, threads);
    Census census;
    census.run_on(pool, 0);
    CHECK(pool.thread_count() == threads);
    CHECK(std::ssize(census.threads) == pool.threads_on(0));
    CHECK(!census.threads.contains(std::this_thread::get_id()));
    CHECK(std::ranges::count(census.runs, 1) == 64);
  }
}

TEST_CASE(
    "128 threads on four nodes can all be inside tasks at once, and share long jobs exactly") {
  const Variable shape("HWLOC_SYNTHETIC", "pack:2 numa:2 core:32 pu:1");
  const Topology topology;
  Pool pool(topology, 128);
  REQUIRE(pool.node_count() == 4);
  for (int node = 0; node < 4; ++node) {
    // Both sides of each size at which a worker starts to claim more tasks at a time.
    for (const int tasks : {32, 511, 512, 1023, 4099}) {
      Census census;
      census.runs.assign(tasks, 0);
      census.run_on(pool, node);
      CHECK(census.threads.size() == 32);
      CHECK(std::ranges::count(census.runs, 1) == tasks);
    }
  }
}

TEST_CASE("each node's workers are bound to it, and the caller is left alone") {
  const std::set<int> before = allowed_cpus();
  const int first = *before.begin();
  const int last = *before.rbegin();
  // Two nodes of one real CPU each, or one node if that is all that there is.
  const Variable shape("HWLOC_SYNTHETIC",
                       first == last
                           ? "pu:1(indexes=" + std::to_string(first) + ")"
                           : "pack:2 numa:1 core:1 pu:1(indexes=" + std::to_string(first) + "," +
                                 std::to_string(last) + ")");
  const Variable real("HWLOC_THISSYSTEM", "1");
  const Topology topology;
  Pool pool(topology, 4);
  REQUIRE(pool.node_count() == (first == last ? 1 : 2));
  for (int node = 0; node < pool.node_count(); ++node) {
    Census census;
    census.run_on(pool, node);
    CHECK(census.threads.size() >= 2);
    for (const auto& thread : census.threads)
      CHECK(thread.second == std::set{node == 0 ? first : last});
  }
  CHECK(allowed_cpus() == before);
}

TEST_CASE("OFFSTEP_THREADS sets the default, and a malformed value is refused") {
  const Topology topology;
  {
    const Variable threads("OFFSTEP_THREADS", "3");
    CHECK(Pool(topology, 0).thread_count() == 3);
    CHECK(Pool(topology, 1).thread_count() == 1);
  }
  for (const char* value : {"0", "-1", "two", "3x", "99999999999"}) {
    const Variable threads("OFFSTEP_THREADS", value);
    CHECK_THROWS_WITH(Pool(topology, 0), doctest::Contains("OFFSTEP_THREADS"));
  }
}

TEST_CASE("a slab starts on a huge page, is not rounded up, and is not inherited") {
  const Slab slab(5'000'000);
  CHECK(reinterpret_cast<std::uintptr_t>(slab.bytes().data()) % (2 << 20) == 0);
  CHECK(std::ssize(slab.bytes()) < 5'000'000 + sysconf(_SC_PAGESIZE));
  CHECK(msync(slab.bytes().data(), 1, MS_ASYNC) == 0);
  const pid_t child = fork();
  if (child == 0) _exit(msync(slab.bytes().data(), 1, MS_ASYNC) == 0 ? 1 : 0);
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
}
