// Compiles the kernels once for each instruction set, and chooses among them. The choice is a
// value, not Highway's process-wide dispatch table, so it cannot disturb another user of Highway.
#include <algorithm>
#include <array>
#include <cctype>
#include <stdexcept>
#include <string>

// Only the sets listed below are built. Sizeless vectors (SVE, RVV) cannot be struct members.
#define OFFSTEP_NEVER_BUILT \
  (HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#ifdef OFFSTEP_FEW_TARGETS
#define HWY_DISABLED_TARGETS (OFFSTEP_NEVER_BUILT | HWY_AVX3 | HWY_SSE4 | HWY_SSSE3)
#else
#define HWY_DISABLED_TARGETS OFFSTEP_NEVER_BUILT
#endif

// Makes scalar code the baseline with every compiler. From GCC 12.3 on, Highway would emulate
// vectors there, which takes twice as long to compile as all the real sets together.
#define HWY_BROKEN_EMU128 1

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "simd/targets.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "simd/adamw-inl.h"
#include "simd/copy-inl.h"
#include "simd/gradients-inl.h"
#include "simd/roof-inl.h"

namespace offstep::simd::HWY_NAMESPACE {

inline Target target(std::string_view name) {
  return {name,     adamw_blocks, accumulate_blocks, scale_blocks, sum_squares_blocks,
          copy_far, roof_blocks,  average_blocks};
}

}  // namespace offstep::simd::HWY_NAMESPACE

#if HWY_ONCE
namespace offstep::simd {
namespace {

// An instruction set that the kernels may have been compiled for.
struct Candidate {
  std::string_view name;
  std::int64_t bit;
  Target (*make)(std::string_view);  // null where the compiler did not build it
};

// Best first. The last runs on any CPU of the architecture.
constexpr std::array kCandidates = {
#if HWY_ARCH_X86
    Candidate{"avx512", HWY_AVX3, HWY_CHOOSE_AVX3(target)},
    Candidate{"avx2", HWY_AVX2, HWY_CHOOSE_AVX2(target)},
    Candidate{"sse4", HWY_SSE4, HWY_CHOOSE_SSE4(target)},
    Candidate{"ssse3", HWY_SSSE3, HWY_CHOOSE_SSSE3(target)},
#elif HWY_ARCH_ARM
    Candidate{"neon", HWY_NEON, HWY_CHOOSE_NEON(target)},
#endif
    Candidate{"baseline", HWY_STATIC_TARGET, &HWY_STATIC_DISPATCH(target)},
};

std::vector<Target> supported_from(const Candidate* widest) {
  const std::int64_t supported = hwy::SupportedTargets() | HWY_STATIC_TARGET;
  std::vector<Target> targets;
  for (const Candidate* candidate = widest; candidate != kCandidates.end(); ++candidate) {
    if (candidate->make != nullptr && (supported & candidate->bit) != 0) {
      targets.push_back(candidate->make(candidate->name));
    }
  }
  return targets;
}

}  // namespace

std::vector<Target> supported_targets() {
  return supported_from(kCandidates.begin());
}

Target choose_target(std::string_view cap) {
  if (cap.empty()) return supported_targets().front();
  std::string wanted;
  for (const unsigned char letter : cap) {
    if (letter != '-') wanted += static_cast<char>(std::tolower(letter));
  }
  if (wanted == "avx3") wanted = "avx512";  // Highway's name for it

  std::string names;
  for (const Candidate& candidate : kCandidates) {
    if (candidate.name == wanted) return supported_from(&candidate).front();
    names.append(names.empty() ? "" : ", ").append(candidate.name);
  }
  throw std::invalid_argument("\"" + std::string(cap) + "\" is not one of " + names);
}

}  // namespace offstep::simd
#endif
