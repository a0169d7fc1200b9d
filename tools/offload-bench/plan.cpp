// Measures this machine's rates and limits, and prints the forecast for every precision and mode.
#include <filesystem>
#include <limits>
#include <numeric>

#include "lib/host/limits.h"
#include "tools/offload-bench/commands.h"
#include "tools/offload-bench/forecast.h"
#include "tools/offload-bench/model_files.h"
#include "tools/offload-bench/report.h"
#include "tools/offload-bench/roof.h"

namespace offstep::bench {
namespace {

constexpr std::int64_t kSampleParams = std::int64_t{1} << 26;
constexpr double kAssumedLinkBytes = 25e9;  // PCIe 4.0 x16
// A bare count is taken as this many tensors. An embedding is about that share of a model.
constexpr int kAssumedTensors = 16;

// What the plan knows or assumes about the memory and the link.
struct Machine {
  std::optional<FreeMemory> free = host::free_memory();
  std::optional<std::int64_t> gpu_bytes = first_gpu_bytes();
  Rates rates;  // those of the host are 0 if they are to be measured
  const char* link_source = "assumed";
};

// One line of the plan's table.
struct Row {
  const NamedPrecision* precision;
  NamedMode mode;
  Forecast forecast;
  bool fits_host, fits_gpu;

  bool fits() const { return fits_host && fits_gpu; }
  bool is_default() const { return precision == kPrecisions.data(); }
};

ModelSizes sizes_of(const std::string& model) {
  if (const auto count = parse_count(model); count && !std::filesystem::is_directory(model)) {
    std::vector<std::int64_t> sizes(kAssumedTensors, *count / kAssumedTensors);
    sizes.front() += *count % kAssumedTensors;
    return {.tensors = sizes, .embedding = sizes.back(), .head = sizes.back()};
  }
  if (!std::filesystem::exists(model)) {
    fail(Fault::invalid_argument,
         "the model (--params) must be a count such as 350M, 1.5B or 7e9, or a folder, and there "
         "is no folder \"",
         model, "\". Hugging Face keeps its downloads in ~/.cache/huggingface/hub");
  }
  return read_model_sizes(model);
}

Rates measure_rates(const NamedPrecision& precision, std::int64_t params, const Machine& machine) {
  Rates rates = machine.rates;
  if (rates.memory_bytes_per_second > 0) return rates;
  Workload sample{std::min(params, kSampleParams), precision.dtype, kHost,
                  precision.applied_to({})};
  while (machine.free && sample.params > 1 && sample.host_bytes() > machine.free->bytes / 2)
    sample.params /= 2;
  const Model model(sample);
  Stepper stepper(model, sample.options);
  const Roof roof = stepper.roof();
  std::vector<double> steps;
  std::vector<double> roofs;
  for (int round = 0; round < 3; ++round) {
    steps.push_back(stepper.step_seconds());
    roofs.push_back(roof.seconds());
  }
  const std::int64_t bytes =
      update_bytes(choose_precision(sample.spec(), sample.options), sample.dtype, sample.params);
  rates.params_per_second = static_cast<double>(sample.params) / median(steps);
  rates.memory_bytes_per_second = static_cast<double>(bytes) / median(roofs);
  return rates;
}

std::vector<Row> rows_for(const Job& job, std::int64_t params, const Machine& machine) {
  std::vector<Row> rows;
  for (Status status; const NamedPrecision& precision : kPrecisions) {
    status.show(text("measuring: ", precision.name));
    const Rates rates = measure_rates(precision, params, machine);
    for (const NamedMode& mode : modes_for(job)) {
      const Forecast found = forecast(job, precision, mode, rates);
      rows.push_back({&precision, mode, found,
                      !machine.free || found.host_bytes <= machine.free->bytes / job.ranks,
                      !machine.gpu_bytes || found.gpu_bytes <= *machine.gpu_bytes});
    }
  }
  return rows;
}

// The first that fits: the default precision if it can, and else the smallest.
const Row* advised(const std::vector<Row>& rows) {
  const auto found = std::ranges::find_if(rows, &Row::fits);
  return found != rows.end() ? &*found : nullptr;
}

Json json_of(const Row& row) {
  return {{"precision", row.precision->name},
          {"mode", row.mode.name},
          {"host_bytes", row.forecast.host_bytes},
          {"gpu_bytes", row.forecast.gpu_bytes},
          {"fits", row.fits()},
          {"step_seconds", row.forecast.step_seconds},
          {"backward_seconds", row.forecast.backward_seconds},
          {"seconds_to_hide", row.forecast.seconds_to_hide},
          {"iteration_ratio", row.forecast.iteration_ratio},
          {"least_ratio", row.forecast.least_ratio},
          {"bound", row.forecast.bound}};
}

void print_plan_json(const Job& job, std::int64_t params, const Machine& machine,
                     const std::vector<Row>& rows) {
  const Row* best = advised(rows);
  Json json = json_of(best != nullptr && best->is_default() ? *best : rows.front());
  json.update({{"params", params},
               {"ranks", job.ranks},
               {"accumulation", job.accumulation},
               {"tokens", job.tokens},
               {"compute_seconds", rows.front().forecast.compute_seconds},
               {"free_host_bytes", machine.free ? Json(machine.free->bytes) : Json()},
               {"total_gpu_bytes", machine.gpu_bytes ? Json(*machine.gpu_bytes) : Json()},
               {"link_bytes_per_second", machine.rates.link_bytes_per_second},
               {"link_source", machine.link_source}});
  for (const Row& row : rows) json["options"].push_back(json_of(row));
  print_json(json);
}

std::string time_text(double seconds) {
  return seconds == 0 ? "-" : scaled_text(seconds * 1e3, {" ms", " s"});
}

void print_verdict(const Job& job, const Machine& machine, const std::vector<Row>& rows) {
  const auto host_need = [&](const Row& row) {
    return text(bytes_text(row.forecast.host_bytes * job.ranks), " of host memory",
                job.ranks > 1 ? " for all the ranks" : "");
  };
  std::string verdict;
  if (const Row* best = advised(rows)) {
    verdict =
        text("It fits with ", best->is_default() ? "the default precision" : "moments=\"int8\"",
             ", in ", host_need(*best), ". ",
             machine.gpu_bytes ? text("The first mode that fits the GPU is ", best->mode.name)
                               : "Choose a mode by your GPU's memory");
  } else if (std::ranges::any_of(rows, &Row::fits_host)) {
    verdict = "It does not fit the GPU. Add GPUs (--ranks)";
  } else {
    const auto host_bytes = [](const Row& row) { return row.forecast.host_bytes; };
    verdict = text("It does not fit: even with int8 moments it needs ",
                   host_need(std::ranges::min(rows, {}, host_bytes)),
                   ".\nFreeze some parameters, or add memory or machines");
  }
  std::puts((verdict + '.').c_str());
}

void print_plan(const Job& job, std::int64_t params, const Machine& machine,
                const std::vector<Row>& rows) {
  if (!job.sizes.source.empty()) std::puts(text("Counted ", job.sizes.source).c_str());
  std::puts(
      text(count_text(params), " parameters on ", job.ranks,
           job.ranks == 1 ? " GPU" : " GPUs of this machine", ", with ", job.accumulation,
           job.accumulation == 1 ? " micro-batch" : " micro-batches", " of ", job.tokens,
           " tokens a step\n", "Host: ",
           machine.free ? text(bytes_text(machine.free->bytes), " free in ", machine.free->holder)
                        : "unknown",
           ". GPU: ", machine.gpu_bytes ? bytes_text(*machine.gpu_bytes) : "none found",
           ". Link: ", std::setprecision(3), machine.rates.link_bytes_per_second / 1e9, " GB/s, ",
           machine.link_source, ".\nForward and backward take ",
           time_text(rows.front().forecast.compute_seconds), " an iteration, at an assumed ",
           std::setprecision(6), machine.rates.flops_per_second / 1e12, " TFLOP/s (--tflops).\n")
          .c_str());
  const char* layout = "%-28s %9s %9s %9s %9s %9s %9s  %-11s  %s\n";
  std::printf(layout, "", "host", "GPU", "step", "backward", "to hide", "iteration", "bound",
              "fits");
  for (const Row& row : rows) {
    if (&row == rows.data() || row.precision != (&row - 1)->precision)
      std::puts(row.precision->name);
    const Forecast& found = row.forecast;
    std::printf(layout, text("  ", row.mode.name).c_str(), bytes_text(found.host_bytes).c_str(),
                bytes_text(found.gpu_bytes).c_str(), time_text(found.step_seconds).c_str(),
                time_text(found.backward_seconds).c_str(), time_text(found.seconds_to_hide).c_str(),
                text(std::fixed, std::setprecision(2), found.iteration_ratio, 'x').c_str(),
                found.bound,
                row.fits()      ? "yes"
                : row.fits_host ? "no: GPU"
                : row.fits_gpu  ? "no: host"
                                : "no: both");
  }
  std::puts(
      "\nMemory is each rank's, for a bf16 model unless the row says otherwise. Add activations to "
      "the\n"
      "GPU's. Times are estimates, from a short run here. \"backward\" is the work on each "
      "micro-batch's\n"
      "gradients, and \"to hide\" the compute that an iteration needs for all the work to "
      "overlap.\n"
      "\"iteration\" is an iteration's time over that of forward and backward, with "
      "overlap_forward\n"
      "where gradients are offloaded, and \"bound\" is what the GPU mostly waits for.\n");
  print_verdict(job, machine, rows);
  if (params < 1000) std::puts(text("For billions of parameters, write ", params, "B.").c_str());
}

}  // namespace

void run_plan(const PlanArguments& arguments, bool json) {
  const Job job{sizes_of(arguments.model), arguments.ranks,      arguments.accumulation,
                arguments.tokens,          arguments.recomputes, arguments.gpu_gradient_bytes};
  const std::int64_t params = std::reduce(job.sizes.tensors.begin(), job.sizes.tensors.end());
  // A host whose bandwidth is given is taken to have cores enough to use it.
  Machine machine{.rates = {.params_per_second = std::numeric_limits<double>::infinity(),
                            .memory_bytes_per_second = arguments.host_gigabytes * 1e9,
                            .link_bytes_per_second = kAssumedLinkBytes,
                            .peer_bytes_per_second = arguments.peer_gigabytes * 1e9,
                            .gpu_bytes_per_second = arguments.gpu_gigabytes * 1e9,
                            .flops_per_second = arguments.teraflops * 1e12}};
  Rates& rates = machine.rates;
  if (arguments.link_gigabytes > 0) {
    rates.link_bytes_per_second = arguments.link_gigabytes * 1e9;
    machine.link_source = "given";
  } else if (machine.gpu_bytes) {
    rates.link_bytes_per_second = measure_link(0).both;
    machine.link_source = "measured";
  }
  if (rates.peer_bytes_per_second == 0) rates.peer_bytes_per_second = rates.link_bytes_per_second;
  (json ? print_plan_json : print_plan)(job, params, machine, rows_for(job, params, machine));
}

}  // namespace offstep::bench
