// Files and folders. A failure is thrown as Fault::system, with the path and the system's reason.
#pragma once

#include <filesystem>
#include <functional>
#include <vector>

#include "lib/checkpoint/checksum.h"

namespace offstep::checkpoint {

using Path = std::filesystem::path;

// An open file or folder, which is closed and unlocked with this.
class File {
 public:
  enum Mode { read, create, rewrite, folder };

  // Never waits, even for a pipe; all but a folder must be regular files.
  File(Path path, Mode mode);
  ~File();
  File(const File&) = delete;
  File& operator=(const File&) = delete;

  std::int64_t size() const;
  // Any number of threads may use these three at once.
  void read_at(std::int64_t offset, std::span<std::byte> bytes) const;
  void write_at(std::int64_t offset, Bytes bytes) const;
  void start_flushing(std::int64_t offset, std::int64_t bytes) const;
  std::string read_start(std::int64_t most_bytes) const;
  void sync() const;

  // Until this is closed, other processes cannot save here, nor load if `exclusive`. Where the
  // filesystem has no locks it does nothing. Says whether the lock is sure to bind every process:
  // on a network filesystem it may bind only this machine's.
  bool lock(bool exclusive) const;

 private:
  [[noreturn]] void fail_to(const char* action) const;

  Path path_;
  int descriptor_;
};

// False only if the system says that there is no such file.
bool is_there(const Path& path);

// Makes the folder and its parents, so that they outlast a loss of power.
void make_folders(const Path& folder);

// Calls task(number, scratch) for each number below `count`, roughly in order, on threads that each
// have their own scratch. If none can start, the caller's does it all. Throws the first failure,
// once all have stopped.
void in_parallel(int threads, std::int64_t count,
                 const std::function<void(std::int64_t, std::vector<std::byte>&)>& task);

}  // namespace offstep::checkpoint
