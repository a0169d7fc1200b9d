// Stops a save or a load at each of its system calls in turn, by a kill or by an error.
#include <sys/file.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fcntl.h>
#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>

#include "test/cpp/support/folder.h"
#include "test/cpp/support/world.h"

namespace {

std::atomic<int> calls_left = -1;
std::atomic<bool> kills = false, reads_fail = false, has_locks = true;

template <class... Arguments>
long maybe_fail(long call, Arguments... arguments) {
  if (calls_left.fetch_sub(1) != 0) return syscall(call, arguments...);
  if (kills) raise(SIGKILL);
  errno = ENOSPC;
  return -1;
}

}  // namespace

// These take the place of the C library's, for offstep too.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ssize_t pwrite(int file, const void* data, size_t bytes, off_t offset) {
  return maybe_fail(SYS_pwrite64, file, data, std::min<size_t>(bytes, 300'000), offset);
}
ssize_t pread(int file, void* data, size_t bytes, off_t offset) {
  if (reads_fail) return maybe_fail(SYS_pread64, file, data, bytes, offset);
  return syscall(SYS_pread64, file, data, std::min<size_t>(bytes, 300'000), offset);
}
int flock(int file, int operation) noexcept {
  errno = ENOSYS;
  return has_locks ? static_cast<int>(syscall(SYS_flock, file, operation)) : -1;
}
int fsync(int file) {
  return static_cast<int>(maybe_fail(SYS_fsync, file));
}
int rename(const char* from, const char* to) noexcept {
  return static_cast<int>(maybe_fail(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0));
}
int remove(const char* path) noexcept {
  const bool is_folder = std::filesystem::is_directory(path);
  return static_cast<int>(maybe_fail(SYS_unlinkat, AT_FDCWD, path, is_folder ? AT_REMOVEDIR : 0));
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

namespace {

const Setup kSetup{.bucket_bytes = 1 << 20, .sizes = {3, 600'000}};

// Two ranks take this many steps and save. Returns how many of them were told of a failure.
int save_after(int steps, const Folder& folder, int failing_call = -1) {
  std::atomic<int> failures = 0;
  calls_left = failing_call;
  on_ranks(kSetup, 2, [&](const Setup& setup, offstep_ranks& ranks) {
    ranks.reduce_gradients = 0;
    Trainer trainer(setup);
    trainer.train(steps);
    const offstep_status status = offstep_save(trainer.optimizer, folder.path(), nullptr, 0);
    if (status == OFFSTEP_OK) return;
    REFUSED(status, OFFSTEP_SYSTEM_ERROR, "No space left on device");
    ++failures;
  });
  return failures;
}

// The number of steps in the checkpoint, which must be whole.
std::int64_t steps_in(const Folder& folder) {
  calls_left = -1;
  const Trainer loaded(kSetup);
  OK(offstep_load(loaded.optimizer, folder.path(), 0));
  Trainer expected(kSetup);
  expected.train(static_cast<int>(loaded.host_state().steps[0]));
  REQUIRE((loaded.host_state() == expected.host_state()));
  return loaded.host_state().steps[0];
}

std::filesystem::file_time_type long_ago() {
  return std::filesystem::file_time_type::clock::now() - std::chrono::hours(25);
}

// Without starting a thread, so that the process can still fork.
int in_a_child(const std::function<int()>& body) {
  const pid_t child = fork();
  if (child == 0) _exit(body());
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

}  // namespace

TEST_CASE("a process that is killed at any point of a save leaves one whole checkpoint") {
  const Folder folder;
  std::vector<int> survivors;
  for (int ending = -SIGKILL; ending == -SIGKILL;) {
    // This also shows that a save clears away what the killed one left.
    for (const std::string& name : folder.names()) {
      std::filesystem::last_write_time(folder / name, long_ago());
    }
    REQUIRE(in_a_child([&] { return save_after(1, folder); }) == 0);
    REQUIRE(folder.names().size() == 3);
    ending = in_a_child([&] {
      kills = true;
      return save_after(2, folder, static_cast<int>(survivors.size()));
    });
    survivors.push_back(in_a_child([&] { return static_cast<int>(steps_in(folder)); }));
  }
  CHECK(std::ranges::is_sorted(survivors));
  CHECK(std::ranges::count(survivors, 1) > 15);
  CHECK(std::ranges::count(survivors, 2) > 2);
  CHECK(std::ranges::count(survivors, 1) + std::ranges::count(survivors, 2) ==
        std::ssize(survivors));
}

TEST_CASE("a full disk at any point of a save fails on every rank, and leaves no litter") {
  const Folder folder;
  REQUIRE(save_after(1, folder) == 0);
  const std::set<std::string> before = folder.names();
  int call = 0;
  for (;; ++call) {
    REQUIRE(save_after(2, folder, call) == 2);
    if (steps_in(folder) == 2) break;  // only the sync after the rename failed
    REQUIRE(folder.names() == before);
  }
  CHECK(call > 15);
}

TEST_CASE("without locks, a save spares what may be another's, until that is a day old") {
  const Folder folder;
  has_locks = false;
  const std::string other = "offstep-0123456789abcdef-0.safetensors";
  folder.write(other, "");
  for (const int steps : {1, 2}) REQUIRE(save_after(steps, folder) == 0);
  CHECK(folder.names().size() == 4);
  CHECK(folder.names().contains(other));
  std::filesystem::last_write_time(folder / other, long_ago());
  REQUIRE(save_after(3, folder) == 0);
  CHECK(folder.names().size() == 3);
  CHECK(steps_in(folder) == 3);
  has_locks = true;
}

TEST_CASE("a disk that fails in a load leaves the state as it was, or else says that it is lost") {
  const Folder folder;
  REQUIRE(save_after(1, folder) == 0);
  std::array<int, 2> outcomes{};
  reads_fail = true;
  for (int call = 0;; ++call) {
    Trainer trainer(kSetup);
    trainer.train(2);
    const Snapshot before = trainer.host_state();
    calls_left = call;
    if (offstep_load(trainer.optimizer, folder.path(), 0) == OFFSTEP_OK) break;
    const bool is_lost = offstep_get_step_counts(trainer.optimizer, nullptr, 0) != OFFSTEP_OK;
    ++outcomes.at(is_lost ? 1 : 0);
    if (is_lost) {
      CHECK(offstep_last_error() == doctest::Contains("partly overwritten"));
      CHECK(trainer.step() == OFFSTEP_SYSTEM_ERROR);
    } else {
      CHECK((trainer.host_state() == before));
    }
  }
  calls_left = -1;
  CHECK(outcomes[0] >= 5);  // the manifest, and each chunk
  CHECK(outcomes[1] >= 4);
}
