// Times the step beside the memory roof.
#include <algorithm>

#include "tools/offload-bench/commands.h"
#include "tools/offload-bench/report.h"
#include "tools/offload-bench/roof.h"

namespace offstep::bench {
namespace {

// One workload's measured step, and the memory roof that it is compared with.
struct Timing {
  Workload workload;
  Stats stats;
  double step_seconds, roof_seconds;

  // On the host backend a copy is a read and a write of host memory, and from a GPU one of the two.
  double moved_bytes() const {
    const Precision precision = choose_precision(workload.spec(), workload.options);
    const int copied = !precision.streamed ? 0 : workload.device == kHost ? 4 : 2;
    return static_cast<double>(update_bytes(precision, workload.dtype, workload.params) +
                               copied * workload.spec().bytes());
  }
};

std::vector<Workload> every_precision(const Workload& given) {
  std::vector<Workload> workloads;
  for (const Transfer transfer : {Transfer::automatic, Transfer::stream}) {
    if (given.device != kHost && transfer == Transfer::stream) break;
    for (const NamedPrecision& precision : kPrecisions) {
      workloads.push_back(
          {given.params, precision.dtype, given.device, precision.applied_to(given.options)});
      workloads.back().options.transfer = transfer;
    }
  }
  return workloads;
}

Timing time_step(const Workload& workload, int repeats, const std::optional<LinkSpeed>& link,
                 Status& status) {
  status.show(workload.description() + ": setting up");
  const Model model(workload);
  Stepper stepper(model, workload.options);
  const Roof roof = stepper.roof();
  std::vector<double> steps;
  std::vector<double> roofs;
  for (int round = 1; round <= repeats; ++round) {
    status.show(text(workload.description(), ": round ", round, " of ", repeats));
    steps.push_back(stepper.step_seconds());
    roofs.push_back(roof.seconds());
  }
  const double copying = link ? static_cast<double>(model.spec().bytes()) / link->both : 0;
  return {workload, stepper.stats(), median(steps), std::max(median(roofs), copying)};
}

Json json_of(const Timing& timing, const std::optional<LinkSpeed>& link) {
  const Workload& workload = timing.workload;
  const Precision precision = choose_precision(workload.spec(), workload.options);
  Json json = {{"params", workload.params},
               {"dtype", name_of(workload.dtype)},
               {"master_weights", precision.element_bytes[kMaster] > 0},
               {"moments", name_of(precision.moments)},
               {"transfer", precision.streamed ? "stream" : "in_place"},
               {"backend", timing.stats.backend},
               {"threads", timing.stats.threads},
               {"numa_nodes", timing.stats.numa_nodes},
               {"simd_target", timing.stats.simd_target},
               {"bucket_bytes", timing.stats.bucket_bytes},
               {"host_bytes", timing.stats.host_bytes},
               {"moved_bytes", timing.moved_bytes()},
               {"step_seconds", timing.step_seconds},
               {"roof_seconds", timing.roof_seconds},
               {"params_per_second", static_cast<double>(workload.params) / timing.step_seconds},
               {"roof_fraction", timing.roof_seconds / timing.step_seconds}};
  if (link) {
    json["link_bytes_per_second"] = {
        {"to_host", link->to_host}, {"to_device", link->to_device}, {"both", link->both}};
  }
  return json;
}

void print_timings(const std::vector<Timing>& timings, int repeats,
                   const std::optional<LinkSpeed>& link) {
  const Stats& stats = timings.front().stats;
  const std::int64_t params = timings.front().workload.params;
  std::printf("%s parameters; SIMD target %s, threads %d, NUMA nodes %d; medians of %d\n\n",
              count_text(params).c_str(), stats.simd_target, stats.threads, stats.numa_nodes,
              repeats);
  std::printf("%-42s %9s %9s %7s %9s %8s\n", "", "step ms", "Gparams/s", "GB/s", "roof ms",
              "of roof");
  for (const Timing& timing : timings) {
    const double seconds = timing.step_seconds;
    std::printf("%-42s %9.2f %9.2f %7.1f %9.2f %7.0f%%\n", timing.workload.description().c_str(),
                seconds * 1e3, static_cast<double>(params) / seconds / 1e9,
                timing.moved_bytes() / seconds / 1e9, timing.roof_seconds * 1e3,
                100 * timing.roof_seconds / seconds);
  }
  std::printf("\nThe roof is the same memory traffic with no arithmetic%s.\n",
              link ? ", or the copies if they take longer" : "");
  if (link) {
    std::printf(
        "The link carries %.1f GB/s to the host, %.1f to the GPU, and %.1f each way at once.\n",
        link->to_host / 1e9, link->to_device / 1e9, link->both / 1e9);
  }
  warn_if_small(params);
}

}  // namespace

void run_step(const Workload& workload, const StepArguments& arguments, bool json) {
  const std::vector<Workload> workloads =
      arguments.all ? every_precision(workload) : std::vector{workload};
  std::ranges::max(workloads, {}, [](const Workload& one) {
    return one.host_bytes();
  }).require_room();
  std::optional<LinkSpeed> link;
  if (workload.device != kHost) link = measure_link(workload.device);

  std::vector<Timing> timings;
  timings.reserve(workloads.size());
  for (Status status; const Workload& one : workloads) {
    timings.push_back(time_step(one, arguments.repeats, link, status));
  }
  if (!json) return print_timings(timings, arguments.repeats, link);
  Json all = Json::array();
  for (const Timing& timing : timings) all.push_back(json_of(timing, link));
  print_json(arguments.all ? all : all.front());
}

}  // namespace offstep::bench
