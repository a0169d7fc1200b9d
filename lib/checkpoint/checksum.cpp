#include "lib/checkpoint/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace offstep::checkpoint {

std::uint64_t checksum_of_joined(std::span<const Bytes> parts) {
  XXH3_state_t state{};
  XXH3_64bits_reset(&state);
  for (const Bytes part : parts) XXH3_64bits_update(&state, part.data(), part.size());
  return XXH3_64bits_digest(&state);
}

}  // namespace offstep::checkpoint
