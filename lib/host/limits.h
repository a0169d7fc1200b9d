// What the machine and this process's cgroups (version 1 or 2) leave to it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace offstep::host {

struct FreeMemory {
  std::int64_t bytes;
  const char* holder;  // "this machine" or "this cgroup"
};

// `root` is where /proc and /sys are found. Swap does not count; cached files do, as free.
std::optional<FreeMemory> free_memory(const std::filesystem::path& root = "/");

// In whole CPUs, at least one.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace offstep::host
