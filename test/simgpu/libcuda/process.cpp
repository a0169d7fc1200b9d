// What becomes of the simulated GPU when its process forks or ends, and what it has to report.
#include "test/simgpu/libcuda/process.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

using cuda_double::state;

namespace {

[[gnu::constructor]] void watch_forks() {
  pthread_atfork([] { state().mutex.lock(); }, [] { state().mutex.unlock(); },
                 [] {
                   state().forked = simgpu::has_context(state());
                   state().violations.clear();
                   state().mutex.unlock();
                 });
}

// A caller may swallow the error of a broken rule. Its process still does not pass.
[[gnu::destructor]] void fail_on_broken_rules() {
  const std::vector<std::string> broken = cuda_double::take_violations();
  if (broken.empty()) return;
  for (const std::string& rule : broken) {
    std::fprintf(stderr, "simgpu: a rule was broken: %s\n", rule.c_str());
  }
  std::fflush(nullptr);
  _exit(70);
}

}  // namespace

bool simgpu::has_context(const cuda_double::State& state) {
  return std::ranges::any_of(state.contexts, [](const CUctx_st& one) { return one.retained > 0; });
}

void simgpu_refuse(const char* name) {
  cuda_double::last_complaint() = std::string(name) + " is not simulated";
  std::fprintf(stderr, "simgpu: %s\n", cuda_double::last_complaint().c_str());
}

// Each ends with a form feed, since one may have many lines.
extern "C" const char* simgpu_take_violations() {
  static thread_local std::string text;
  text.clear();
  for (const std::string& rule : cuda_double::take_violations()) text += rule + '\f';
  return text.c_str();
}
