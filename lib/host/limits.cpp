#include "lib/host/limits.h"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

namespace offstep::host {
namespace {

namespace fs = std::filesystem;

// The first number in a file; nothing for "max", or if the file is missing.
std::optional<std::int64_t> read_number(const fs::path& file) {
  std::int64_t value = 0;
  if (std::ifstream(file) >> value) return value;
  return std::nullopt;
}

// From a file of "key value" lines.
std::optional<std::int64_t> read_field(const fs::path& file, const std::string& key) {
  std::ifstream in(file);
  for (std::string line; std::getline(in, line);) {
    std::string name;
    std::int64_t value = 0;
    if (std::istringstream(line) >> name >> value && name == key) return value;
  }
  return std::nullopt;
}

// The folders of this process's cgroup and its ancestors, any of which may set the limit. Inside a
// container the mount starts at the container's own group, and the deeper folders do not exist.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream in(root / "proc/self/cgroup");
  for (std::string line; std::getline(in, line);) {
    std::istringstream fields(line);
    std::string id;
    std::string controllers;
    std::string group;
    std::getline(std::getline(std::getline(fields, id, ':'), controllers, ':'), group);
    const bool listed = ("," + controllers + ",").find("," + controller + ",") != std::string::npos;
    if (!listed && !controllers.empty()) continue;
    fs::path folder = root / "sys/fs/cgroup" / (listed ? controller : "");
    folders.push_back(folder);
    for (const fs::path& part : fs::path(group).relative_path()) folders.push_back(folder /= part);
  }
  return folders;
}

std::optional<std::int64_t> cgroup_free_bytes(const fs::path& folder) {
  const auto limit_v2 = read_number(folder / "memory.max");
  const auto limit = limit_v2 ? limit_v2 : read_number(folder / "memory.limit_in_bytes");
  if (!limit) return std::nullopt;
  const std::string prefix = limit_v2 ? "" : "total_";
  std::int64_t used =
      read_number(folder / (limit_v2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0);
  for (const char* cache : {"inactive_file", "active_file"}) {
    used -= read_field(folder / "memory.stat", prefix + cache).value_or(0);
  }
  return *limit - std::clamp<std::int64_t>(used, 0, *limit);
}

}  // namespace

std::optional<FreeMemory> free_memory(const fs::path& root) {
  std::optional<FreeMemory> least;
  if (const auto kibibytes = read_field(root / "proc/meminfo", "MemAvailable:")) {
    least = {*kibibytes * 1024, "this machine"};
  }
  for (const fs::path& folder : cgroup_folders(root, "memory")) {
    const auto bytes = cgroup_free_bytes(folder);
    if (bytes && (!least || *bytes < least->bytes)) least = {*bytes, "this cgroup"};
  }
  return least;
}

std::optional<int> cpu_quota(const fs::path& root) {
  std::optional<int> least;
  for (const fs::path& folder : cgroup_folders(root, "cpu")) {
    std::int64_t quota = 0;
    std::int64_t period = 0;
    if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
      quota = read_number(folder / "cpu.cfs_quota_us").value_or(0);
      period = read_number(folder / "cpu.cfs_period_us").value_or(0);
    }
    if (quota <= 0 || period <= 0) continue;
    const auto cpus = static_cast<int>(std::clamp<std::int64_t>(quota / period, 1, 1 << 20));
    least = std::min(cpus, least.value_or(cpus));
  }
  return least;
}

}  // namespace offstep::host
