// A copy whose stores do not first read their lines, which saves a third of its traffic.
#if defined(OFFSTEP_SIMD_COPY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef OFFSTEP_SIMD_COPY_INL_H
#undef OFFSTEP_SIMD_COPY_INL_H
#else
#define OFFSTEP_SIMD_COPY_INL_H
#endif

#include <cstring>

#include "simd/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace offstep::simd::HWY_NAMESPACE {

inline void copy_far(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = HWY_MIN(bytes, -reinterpret_cast<std::uintptr_t>(to) % 64);
  std::memcpy(to, from, done);
  for (; kLanes > 1 && done + 64 <= bytes; done += 64) {
    hwy::Prefetch(from + done + kPrefetchBytes);
    for (std::size_t in_line = 0; in_line < 64; in_line += 4 * kLanes) {
      hn::Stream(load_words(from + done + in_line), Words(),
                 reinterpret_cast<std::uint32_t*>(to + done + in_line));
    }
  }
  hwy::FlushStream();
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace offstep::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif
