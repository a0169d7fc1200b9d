// Measures this machine's rates and limits, and makes the forecast for every precision and mode.
#include "tools/offload-bench/plan.h"

#include <filesystem>
#include <limits>

#include "lib/host/limits.h"
#include "tools/offload-bench/commands.h"
#include "tools/offload-bench/muon.h"
#include "tools/offload-bench/report.h"
#include "tools/offload-bench/roof.h"

namespace offstep::bench {
namespace {

constexpr std::int64_t kSampleParams = std::int64_t{1} << 26;
constexpr double kAssumedLinkBytes = 25e9;  // PCIe 4.0 x16
constexpr double kAssumedFlops = 140e12;    // this and the next are like an RTX 4090's
constexpr double kAssumedGpuBytes = 850e9;
// A bare count is taken as this many tensors. An embedding is about that share of a model.
constexpr int kAssumedTensors = 16;
constexpr int kAdaptersInBlock = 14;  // LoRA's two for each of seven matrices

std::vector<std::int64_t> equal_tensors(std::int64_t params, std::int64_t count) {
  std::vector<std::int64_t> sizes(count, params / count);
  sizes.front() += params % count;
  return sizes;
}

ModelSizes sizes_of(const std::string& model) {
  if (const auto count = parse_count(model); count && !std::filesystem::is_directory(model)) {
    const std::vector<std::int64_t> sizes = equal_tensors(*count, kAssumedTensors);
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

Job job_of(const PlanArguments& arguments) {
  Job job{.sizes = sizes_of(arguments.model),
          .shape = {},
          .adapters = {},
          .ranks = arguments.ranks,
          .accumulation = arguments.accumulation,
          .tokens = arguments.tokens,
          .recomputes = arguments.recomputes,
          .chunks_loss = arguments.chunks_loss,
          .pages_activations = arguments.pages_activations,
          .gpu_gradient_bytes = arguments.gpu_gradient_bytes,
          .bucket_bytes = arguments.bucket_bytes};
  job.shape = job.sizes.shape.value_or(shape_for_count(job.params()));
  if (const std::int64_t count = arguments.trainable; count > job.params()) {
    fail(Fault::invalid_argument, "--trainable is ", count_text(count), ", but the model has only ",
         count_text(job.params()), " parameters");
  } else if (count > 0 && count < job.params()) {
    job.adapters = equal_tensors(count, std::min(count, kAdaptersInBlock * job.shape.layers));
  }
  if (job.pages_activations && job.ranks > 1)
    fail(Fault::invalid_argument, "--page-activations needs --ranks 1, as the paged rows do");
  return job;
}

// The pager's buffer follows from the sizes of single tensors, which a bare count does not give.
Job with_real_tensors(Job job) {
  if (job.sizes.source.empty()) job.sizes = sizes_for(job.shape, false);
  return job;
}

Machine machine_of(const PlanArguments& arguments) {
  const auto given_or = [](double given, double otherwise) {
    return given > 0 ? given : otherwise;
  };
  const auto source = [](double given, const char* otherwise) {
    return given > 0 ? "given" : otherwise;
  };
  // A host whose bandwidth is given is taken to have cores enough to use it.
  Machine machine{
      .free = host::free_memory(),
      .gpu_bytes = first_gpu_bytes(),
      .is_given = arguments.gpu_memory_bytes > 0 || arguments.host_memory_bytes > 0,
      .rates = {.params_per_second = std::numeric_limits<double>::infinity(),
                .memory_bytes_per_second = arguments.host_gigabytes * 1e9,
                .link_bytes_per_second =
                    given_or(arguments.link_gigabytes * 1e9, kAssumedLinkBytes),
                .peer_bytes_per_second = arguments.peer_gigabytes * 1e9,
                .gpu_bytes_per_second = given_or(arguments.gpu_gigabytes * 1e9, kAssumedGpuBytes),
                .flops_per_second = given_or(arguments.teraflops * 1e12, kAssumedFlops)},
      .sources = {.flops = source(arguments.teraflops, "assumed"),
                  .gpu = source(arguments.gpu_gigabytes, "assumed"),
                  .link = source(arguments.link_gigabytes, "assumed"),
                  .host = source(arguments.host_gigabytes, "measured"),
                  .cores = arguments.host_gigabytes > 0 ? "assumed" : "measured",
                  .peer = source(arguments.peer_gigabytes, "assumed")}};
  Rates& rates = machine.rates;
  if (arguments.link_gigabytes == 0 && machine.gpu_bytes) {
    try {
      rates.link_bytes_per_second = measure_link(0).both;
      machine.sources.link = "measured";
    } catch (const Error&) {
      std::fputs("offload-bench: GPU 0 is full or busy, so its link is not measured\n", stderr);
    }
  }
  if (rates.peer_bytes_per_second == 0) rates.peer_bytes_per_second = rates.link_bytes_per_second;
  if (arguments.gpu_memory_bytes > 0) machine.gpu_bytes = arguments.gpu_memory_bytes;
  if (const std::int64_t bytes = arguments.host_memory_bytes; bytes > 0) {
    constexpr std::int64_t kSystemBytes = std::int64_t{4} << 30;
    machine.free = {bytes - std::min(kSystemBytes, bytes / 4), "that machine, beside its system"};
  }
  return machine;
}

Rates measure_rates(const NamedPrecision& precision, std::int64_t params, const Machine& machine) {
  Rates rates = machine.rates;
  if (rates.memory_bytes_per_second > 0) return rates;
  Workload sample{std::min(params, kSampleParams), precision.dtype, kHost,
                  precision.applied_to({})};
  const auto free = host::free_memory();
  while (free && sample.params > 1 && sample.host_bytes() > free->bytes / 2) sample.params /= 2;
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

Row row_for(const Job& job, const NamedPrecision& precision, const NamedMode& mode,
            const Machine& machine, const Rates& rates) {
  const Forecast found = forecast(job, precision, mode, rates);
  const Memory& memory = found.memory;
  const std::int64_t room = machine.usable_gpu_bytes();
  Shortage shortage = Shortage::none;
  if (memory.peak_gpu_bytes > room) {
    Job changed = job;
    const auto would_fit = [&] {
      return forecast(changed, precision, mode, rates).memory.peak_gpu_bytes <= room;
    };
    changed.chunks_loss = true;
    const bool fits_chunked = would_fit();
    changed.tokens = 1;
    shortage = fits_chunked  ? Shortage::logits
               : would_fit() ? Shortage::activations
                             : Shortage::gpu;
  }
  const auto host_holds = [&](std::int64_t bytes) {
    return !machine.free || bytes <= machine.free->bytes / job.ranks;
  };
  if (!host_holds(memory.peak_host_bytes))
    shortage = shortage == Shortage::none ? Shortage::host : Shortage::both;
  const bool fits =
      mode.pages || machine.is_given
          ? shortage == Shortage::none
          : host_holds(memory.host_bytes) && memory.gpu_bytes <= machine.gpu_bytes.value_or(room);
  return {&precision, mode, found, shortage, fits};
}

// Muon needs whole matrices, and gains nothing from offloading an adapter's state.
std::vector<Row> muon_rows_for(Job job, const Machine& machine) {
  job.uses_muon = true;
  std::vector<Row> rows;
  if (job.is_frozen() || muon_share(job).params == 0) return rows;
  for (const auto& modes : {resident_modes_for(job), paged_modes_for(job)}) {
    for (const NamedMode& mode : modes) {
      if (!mode.fsdp)
        rows.push_back(row_for(job, kPrecisions.front(), mode, machine, machine.rates));
    }
  }
  return rows;
}

Plan plan_for(const Job& job, const Machine& machine) {
  Plan plan{job, machine, {}};
  const Job paged_job = with_real_tensors(job);
  std::vector<Row>& rows = plan.rows;
  std::vector<Row> paged;
  for (Status status; const NamedPrecision& precision : kPrecisions) {
    status.show(text("measuring: ", precision.name));
    const Rates rates = measure_rates(precision, job.trained_params(), machine);
    if (rows.empty()) plan.machine.rates = rates;
    for (const NamedMode& mode : resident_modes_for(job))
      rows.push_back(row_for(job, precision, mode, machine, rates));
    for (const NamedMode& mode : paged_modes_for(job))
      paged.push_back(row_for(paged_job, precision, mode, machine, rates));
  }
  rows.insert(rows.end(), paged.begin(), paged.end());
  plan.muon_rows = muon_rows_for(paged_job, plan.machine);
  return plan;
}

}  // namespace

void run_plan(const PlanArguments& arguments, bool json) {
  const Job job = job_of(arguments);
  (json ? print_plan_json : print_plan)(plan_for(job, machine_of(arguments)));
}

}  // namespace offstep::bench
