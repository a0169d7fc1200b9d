// offload-bench's command line.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdio>
#include <span>

#include "tools/offload-bench/commands.h"
#include "tools/offload-bench/model_files.h"

namespace offstep::bench {
namespace {

// CLI11's own range takes NaN, and names the type where a user wants the rule.
CLI::Validator between(double least, double most, bool whole = true) {
  const auto check = [=](const std::string& word) {
    double value = 0;
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    const bool is_digits = word.find_first_not_of("0123456789") == std::string::npos &&
                           (word == "0" || !word.starts_with('0'));
    if (error == std::errc() && *end == 0 && value >= least && value <= most &&
        (is_digits || !whole))
      return std::string();
    return text("must be a ", whole ? "whole " : "", "number from ", least, " to ", most,
                ", not \"", word, '"');
  };
  return {check, ""};
}

template <class Value>
CLI::Option* add_choice(CLI::App& command, const char* flag, Value& value,
                        const std::map<std::string, Value>& choices, const char* help) {
  const auto set = [&value, choices](const std::string& name) { value = choices.at(name); };
  return command.add_option_function<std::string>(flag, set, help)
      ->check(CLI::IsMember(choices).description(""))
      ->type_name(CLI::detail::join(
          choices, [](const auto& choice) { return choice.first; }, "|"));
}

void add_count(CLI::App& command, const std::string& names, std::int64_t& count, const char* help) {
  const auto set = [&count, flag = names.substr(0, names.find(','))](const std::string& word) {
    const auto parsed = parse_count(word);
    if (!parsed)
      fail(Fault::invalid_argument, flag, " must be a count such as 350M, 1.5B or 7e9, not \"",
           word, '"');
    count = *parsed;
  };
  command.add_option_function<std::string>(names, set, help)->type_name("COUNT");
}

// The power of 1000 or 1024 that a unit such as GB, GiB or g stands for, or 0 for B.
std::optional<int> power_of(const std::string& typed) {
  const std::string unit = CLI::detail::to_lower(CLI::detail::trim_copy(typed));
  for (int power = 0; const std::string prefix : {"", "k", "m", "g", "t"}) {
    if (unit == prefix || unit == prefix + "b" ||
        (power > 0 && (unit == prefix + "ib" || unit == prefix + "i")))
      return power;
    ++power;
  }
  return std::nullopt;
}

// With `is_memory`, a GB is 2^30 bytes, as memory is sold. Otherwise only a GiB is.
void add_size(CLI::App& command, const std::string& flag, std::int64_t& bytes, double least,
              const char* help, bool is_memory = false) {
  const auto set = [=, &bytes](const std::string& word) {
    double value = 0;
    const auto [rest, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    const std::optional<int> power = power_of(rest);
    if (is_memory && error == std::errc() && *rest == 0 && value > 0 && value < 1 << 30) {
      fail(Fault::invalid_argument, flag, " ", word,
           " could be in GB, MB or kB. Give a unit, as in ", word, value < 2048 ? "GB" : "MB");
    }
    const bool is_binary = is_memory || word.find_first_of("iI") != word.npos;
    value *= std::pow(is_binary ? 1024 : 1000, power.value_or(0));
    if (error != std::errc() || !power || !(value >= least && value <= 1e18)) {
      fail(Fault::invalid_argument, flag, " must be a size such as ", is_memory ? "24GB" : "4MiB",
           ", of at least ", static_cast<std::int64_t>(least), " bytes, not \"", word, '"');
    }
    bytes = std::llround(value);
  };
  command.add_option_function<std::string>(flag, set, help)->type_name("SIZE");
}

void add_bucket_bytes(CLI::App& command, std::int64_t& bytes) {
  add_size(command, "--bucket-bytes", bytes, 16384, "Such as 4194304 or 4MiB (default: 16MiB)");
}

// A shell splits 24 GiB into two words. CLI11 takes the words in reverse.
std::vector<std::string> words_of(int argc, char** argv) {
  std::vector<std::string> words;
  for (const std::string word : std::span(argv, argc).subspan(std::min(argc, 1))) {
    const auto is_size_flag = [&](std::size_t back, const char* ending) {
      if (words.size() < back) return false;
      const std::string& flag = words[words.size() - back];
      return flag.starts_with("--") &&
             (back == 1 ? flag.find(text(ending, '=')) != flag.npos : flag.ends_with(ending));
    };
    const bool follows_size = is_size_flag(1, "-memory") || is_size_flag(2, "-memory") ||
                              is_size_flag(1, "-bytes") || is_size_flag(2, "-bytes");
    if (follows_size && power_of(word) > 0) {
      words.back() += word;
    } else {
      words.push_back(word);
    }
  }
  std::ranges::reverse(words);
  return words;
}

// Returns the flags that choose a precision and a route.
std::vector<CLI::Option*> add_workload(CLI::App& command, Workload& workload) {
  add_count(command, "--params,params", workload.params, "Such as 350M or 1.5B (default: 134M)");
  command.add_option("--gpu", workload.device, "Keep the model on this GPU")
      ->check(between(0, 1023));
  Options& options = workload.options;
  command.add_option("--ema-decay", options.ema_decay, "Also keep an average of the weights");
  return {
      add_choice(command, "--dtype", workload.dtype,
                 {{"bf16", Format::bf16}, {"fp16", Format::fp16}, {"fp32", Format::fp32}},
                 "Of the model (default: bf16)"),
      command.add_flag("--master-weights", options.master_weights, "As in offstep.AdamW"),
      add_choice(command, "--moments", options.moments,
                 {{"bf16", Format::bf16}, {"fp32", Format::fp32}, {"int8", Format::int8}},
                 "Default: the model's type"),
      add_choice(command, "--transfer", options.transfer,
                 {{"auto", Transfer::automatic},
                  {"stream", Transfer::stream},
                  {"in_place", Transfer::in_place}},
                 "With stream, host memory goes through the pipeline too"),
  };
}

int run(int argc, char** argv) {
  CLI::App app("Measures offstep's AdamW step on this machine.", "offload-bench");
  app.set_version_flag("--version", OFFSTEP_VERSION);
  app.require_subcommand(0, 1);
  Workload workload;
  workload.options.warn = [](const std::string& message) {
    std::fprintf(stderr, "offload-bench: %s\n", message.c_str());
  };

  StepArguments stepping;
  CLI::App& step = *app.add_subcommand("step", "Time the step beside this machine's memory roof");
  std::vector<CLI::Option*> single = add_workload(step, workload);
  step.add_option("--threads", workload.options.threads, "Default: one for each core")
      ->check(between(1, kMaxThreads));
  add_bucket_bytes(step, workload.options.bucket_bytes);
  step.add_option("--repeats", stepping.repeats, "Timed rounds (default: 15)")
      ->check(between(1, 100000));
  single.push_back(step.add_option("--trace", workload.options.trace_path,
                                   "Write a timeline for ui.perfetto.dev")
                       ->type_name("FILE"));
  CLI::Option* all = step.add_flag("--all", stepping.all, "Every precision, in place and streamed");

  double seconds = 30;
  CLI::App& tune = *app.add_subcommand(
      "tune", "Search threads, NUMA placement and bucket size, on GPU 0 if there is one");
  add_workload(tune, workload);
  tune.add_option("--seconds", seconds, "The time budget (default: 30)")
      ->check(between(0.1, 86400, false));

  PlanArguments planning;
  CLI::App& plan =
      *app.add_subcommand("plan", "Say whether a model fits, and how long its step would take");
  plan.add_option("--params,params", planning.model,
                  "A count such as 8B, a folder of safetensors files, or a config.json")
      ->required()
      ->type_name("MODEL");
  plan.add_option("--ranks", planning.ranks, "GPUs, all in this machine (default: 1)")
      ->check(between(1, 65536));
  plan.add_option("--accumulation", planning.accumulation, "Micro-batches a step (default: 1)")
      ->check(between(1, 100000));
  plan.add_option("--tokens", planning.tokens, "In each GPU's micro-batch (default: 2048)")
      ->transform(CLI::AsSizeValue(false).description(""))
      ->check(between(1, 1e9));
  plan.add_flag("--recompute", planning.recomputes, "Backward repeats forward (checkpointing)");
  plan.add_flag("--chunked-loss", planning.chunks_loss, "The loss takes 1024 tokens at a time");
  plan.add_flag("--page-activations", planning.pages_activations,
                "The paged rows keep saved activations on the host");
  add_count(plan, "--trainable", planning.trainable,
            "The model is frozen, and adapters of this size are trained, as with LoRA");
  add_size(plan, "--gpu-memory", planning.gpu_memory_bytes, 1 << 20,
           "Of each GPU, such as 24GB (default: GPU 0's)", true);
  add_size(plan, "--host-memory", planning.host_memory_bytes, 1 << 20,
           "The machine's RAM, of which 4 GiB is left to the system (default: what is free)", true);
  add_bucket_bytes(plan, planning.bucket_bytes);
  add_size(plan, "--gpu-gradient-bytes", planning.gpu_gradient_bytes, 0,
           "As in offstep.AdamW, such as 40GB");
  const auto add_rate = [&](const char* flag, double& rate, const char* help) {
    plan.add_option(flag, rate, help)->check(between(0.01, 100000, false));
  };
  add_rate("--tflops", planning.teraflops, "TFLOP/s that each GPU achieves (default: 140)");
  add_rate("--gpu-bandwidth", planning.gpu_gigabytes, "GB/s of a GPU's memory (default: 850)");
  add_rate("--host-bandwidth", planning.host_gigabytes, "GB/s of host memory (default: measured)");
  add_rate("--peer-bandwidth", planning.peer_gigabytes,
           "GB/s that a GPU sends to the others (default: the link's)");
  add_rate("--link", planning.link_gigabytes,
           "GB/s each way (default: measured, or with no GPU 25)");

  bool json = false;
  for (CLI::App* command : {&step, &tune, &plan}) command->add_flag("--json", json, "Print JSON");
  try {
    app.parse(words_of(argc, argv));
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ExtrasError&) {  // whose own message has the words backwards
    const auto given = app.get_subcommands();
    fail(Fault::invalid_argument, '"', app.remaining(true).at(0), "\" is not ",
         given.empty() ? "a command: use step, tune or plan"
                       : text("an argument of ", given.front()->get_name()),
         ". See --help");
  }
  for (const CLI::Option* flag : single) {
    if (*all && *flag)
      fail(Fault::invalid_argument, "--all cannot be used with ", flag->get_name());
  }

  if (step) {
    run_step(workload, stepping, json);
  } else if (tune) {
    if (tune.count("--gpu") == 0 && workload.options.transfer == Transfer::automatic &&
        first_gpu_bytes())
      workload.device = 0;
    run_tune(workload, seconds, json);
  } else if (plan) {
    run_plan(planning, json);
  } else {
    fail(Fault::invalid_argument, "name a command: step, tune or plan. See --help");
  }
  if (std::fflush(stdout) != 0) fail(Fault::system, "cannot write the result");
  return 0;
}

}  // namespace
}  // namespace offstep::bench

int main(int argc, char** argv) {
  try {
    return offstep::bench::run(argc, argv);
  } catch (const std::exception& error) {
    std::string line = error.what();
    std::ranges::replace(line, '\n', ' ');
    std::fprintf(stderr, "offload-bench: %s\n", line.c_str());
    return 2;
  }
}
