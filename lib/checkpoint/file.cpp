#include "lib/checkpoint/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>

#include "lib/base/error.h"
#include "lib/base/poll.h"
#include "lib/base/thread.h"

namespace offstep::checkpoint {

File::File(Path path, Mode mode) : path_(std::move(path)) {
  constexpr std::array kFlags = {O_RDONLY, O_WRONLY | O_CREAT | O_EXCL, O_WRONLY, O_DIRECTORY};
  descriptor_ = open(path_.c_str(), kFlags.at(mode) | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666);
  if (descriptor_ < 0) fail_to(mode == create ? "create" : "open");
  struct stat facts {};
  if (mode != folder && (fstat(descriptor_, &facts) != 0 || !S_ISREG(facts.st_mode))) {
    close(descriptor_);
    fail(Fault::system, "cannot open ", path_.string(), ": it is not a regular file");
  }
  if (mode == read) posix_fadvise(descriptor_, 0, 0, POSIX_FADV_SEQUENTIAL);
}

File::~File() {
  flock(descriptor_, LOCK_UN);  // a forked child would keep it
  close(descriptor_);
}

void File::fail_to(const char* action) const {
  const std::string reason = std::generic_category().message(errno);
  fail(Fault::system, "cannot ", action, " ", path_.string(), ": ", reason);
}

std::int64_t File::size() const {
  struct stat facts {};
  if (fstat(descriptor_, &facts) != 0) fail_to("examine");
  return facts.st_size;
}

void File::read_at(std::int64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = pread(descriptor_, bytes.data(), bytes.size(), offset);
    if (done == 0) fail(Fault::system, "cannot read ", path_.string(), ": it has become shorter");
    if (done < 0 && errno != EINTR) fail_to("read");
    bytes = bytes.subspan(std::max<ssize_t>(done, 0));
    offset += std::max<ssize_t>(done, 0);
  }
}

void File::write_at(std::int64_t offset, Bytes bytes) const {
  while (!bytes.empty()) {
    const ssize_t done = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (done < 0 && errno != EINTR) fail_to("write");
    bytes = bytes.subspan(std::max<ssize_t>(done, 0));
    offset += std::max<ssize_t>(done, 0);
  }
}

// Only a hint: sync() reports any error.
void File::start_flushing(std::int64_t offset, std::int64_t bytes) const {
  sync_file_range(descriptor_, offset, bytes, SYNC_FILE_RANGE_WRITE);
}

std::string File::read_start(std::int64_t most_bytes) const {
  std::string start(std::min(size(), most_bytes), '\0');
  read_at(0, std::as_writable_bytes(std::span(start)));
  return start;
}

void File::sync() const {
  // Some network and FUSE filesystems cannot sync a folder.
  if (fsync(descriptor_) != 0 && errno != EINVAL && errno != ENOTSUP) fail_to("write");
}

bool File::lock(bool exclusive) const {
  constexpr double kPatienceSeconds = 1800;
  const int kind = (exclusive ? LOCK_EX : LOCK_SH) | LOCK_NB;
  bool held = false;
  const auto settled = [&] {
    held = flock(descriptor_, kind) == 0;
    return held || errno != EWOULDBLOCK;
  };
  if (!poll(kPatienceSeconds, settled)) {
    fail(Fault::system, "another process has been saving or loading ", path_.string(), " for ",
         kPatienceSeconds, " s");
  }
  constexpr std::uint32_t kZfs = 0x2FC12FC1;
  constexpr auto kLocal =
      std::to_array<std::uint32_t>({EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC,
                                    F2FS_SUPER_MAGIC, TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC, kZfs});
  struct statfs facts {};
  return held && fstatfs(descriptor_, &facts) == 0 &&
         std::ranges::count(kLocal, static_cast<std::uint32_t>(facts.f_type)) > 0;
}

bool is_there(const Path& path) {
  return access(path.c_str(), F_OK) == 0 || errno != ENOENT;
}

void make_folders(const Path& folder) {
  Path made;
  for (const Path& part : folder) {
    const Path parent = made.empty() ? "." : made;
    made /= part;
    if (mkdir(made.c_str(), 0777) != 0) {
      const std::string reason = std::generic_category().message(errno);
      std::error_code unused;
      if (is_directory(made, unused)) continue;
      fail(Fault::system, "cannot make the folder ", made.string(), ": ", reason);
    }
    if (access(parent.c_str(), R_OK) == 0) File(parent, File::folder).sync();
  }
}

void in_parallel(int threads, std::int64_t count,
                 const std::function<void(std::int64_t, std::vector<std::byte>&)>& task) {
  std::atomic<std::int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      std::vector<std::byte> scratch;
      for (std::int64_t number = 0; !failed && (number = next++) < count;) task(number, scratch);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> workers;
    workers.reserve(threads);
    while (std::ssize(workers) < std::min<std::int64_t>(threads, count)) {
      auto worker = try_start_thread("offstep-disk", work);
      if (!worker) break;
      workers.push_back(std::move(*worker));
    }
    if (workers.empty()) {
      const DropFileSizeSignal dropped;
      work();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace offstep::checkpoint
