// The simulated machine, as the SIMGPU_* variables and simgpu.control describe it.
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <string_view>

#include "test/simgpu/libcuda/process.h"

using cuda_double::Lock;
using cuda_double::state;

namespace {

struct Setting {
  double value, least, most;
  bool is_whole = false;
};

std::map<std::string, Setting>& settings() {
  static auto* const table = new std::map<std::string, Setting>{
      {"DEVICES", {1, 1, cuda_double::kMostDevices, true}},
      {"SEED", {0, 0, 1e15, true}},
      {"DELAY_US", {100, 0, 1e7, true}},
      {"LINK_GBPS", {0, 0, 1e6}},
      {"HOST_GBPS", {0, 0, 1e6}},
      {"GPU_GBPS", {0, 0, 1e6}},
      {"PEER_GBPS", {0, 0, 1e6}},
      {"MEMORY_GB", {24, 0, 256}},
      {"PIN_LIMIT_GB", {1e6, 0, 1e6}},
  };
  return *table;
}

std::vector<int>& visible() {
  static auto* const devices = new std::vector<int>;
  return *devices;
}

// As in CUDA, the list ends at the first entry that is not a GPU.
void read_visible_devices() {
  const auto count = static_cast<int>(settings().at("DEVICES").value);
  const char* chosen = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(chosen != nullptr ? chosen : "0,1,2,3,4,5,6,7");
  visible().clear();
  for (int device = 0; list >> device && device >= 0 && device < count; list.ignore()) {
    visible().push_back(device);
  }
  state().settings.device_count = static_cast<int>(visible().size());
}

void apply_settings() {
  const auto get = [](const char* name) { return settings().at(name).value; };
  cuda_double::Settings& to = state().settings;
  to.seed = static_cast<std::uint64_t>(get("SEED"));
  to.most_delay_microseconds = static_cast<int>(get("DELAY_US"));
  to.link_bytes_per_second = get("LINK_GBPS") * 1e9;
  to.host_bytes_per_second = get("HOST_GBPS") * 1e9;
  to.gpu_bytes_per_second = get("GPU_GBPS") * 1e9;
  to.peer_bytes_per_second = get("PEER_GBPS") * 1e9;
  to.device_bytes = static_cast<std::size_t>(get("MEMORY_GB") * 1e9);
  to.most_pinned_bytes = static_cast<std::size_t>(get("PIN_LIMIT_GB") * 1e9);
  if (!simgpu::has_context(state())) read_visible_devices();
}

// Returns what is wrong, or nothing.
std::string change_setting(const std::string& name, const char* text) {
  std::ostringstream problem;
  const auto found = settings().find(name);
  if (found == settings().end()) {
    problem << "there is no setting SIMGPU_" << name << "; there are";
    for (const auto& [known, setting] : settings()) problem << " SIMGPU_" << known;
    return problem.str();
  }
  Setting& setting = found->second;
  char* end = nullptr;
  const double value = std::strtod(text, &end);
  if (end == text || *end != '\0' || !(value >= setting.least && value <= setting.most) ||
      (setting.is_whole && value != std::floor(value))) {
    problem << "SIMGPU_" << name << " must be a " << (setting.is_whole ? "whole " : "")
            << "number from " << setting.least << " to " << setting.most << ", not \"" << text
            << '"';
    return problem.str();
  }
  setting.value = value;
  return "";
}

[[gnu::constructor]] void read_environment() {
  constexpr std::string_view kPrefix = "SIMGPU_";
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    if (!variable.starts_with(kPrefix)) continue;
    const std::size_t equals = variable.find('=');
    const std::string name(variable.substr(kPrefix.size(), equals - kPrefix.size()));
    const std::string problem = change_setting(name, *entry + equals + 1);
    if (problem.empty()) continue;
    std::fprintf(stderr, "simgpu: %s\n", problem.c_str());
    _exit(2);
  }
  apply_settings();
}

}  // namespace

int simgpu::physical_device(int ordinal) {
  return visible().at(ordinal);
}

int simgpu::visible_device_count() {
  const Lock lock(state().mutex);
  if (!has_context(state())) read_visible_devices();
  return state().settings.device_count;
}

// Returns what is wrong, or an empty text.
extern "C" const char* simgpu_set(const char* name, const char* value) {
  static thread_local std::string problem;
  const Lock lock(state().mutex);
  problem = change_setting(name, value);
  apply_settings();
  return problem.c_str();
}

extern "C" double simgpu_get(const char* name) {
  const Lock lock(state().mutex);
  const auto found = settings().find(name);
  return found == settings().end() ? NAN : found->second.value;
}
