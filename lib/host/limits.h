// What the machine and this process's cgroups (version 1 or 2) leave to it.
#pragma once

#include <filesystem>
#include <optional>

#include "lib/plan/budget.h"

namespace offstep::host {

// `root` is where /proc and /sys are found. Swap does not count; cached files do, as free.
std::optional<FreeMemory> free_memory(const std::filesystem::path& root = "/");

// In whole CPUs, at least one.
std::optional<int> cpu_quota(const std::filesystem::path& root = "/");

}  // namespace offstep::host
