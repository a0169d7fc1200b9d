// XXH3's 64-bit hash. The only code that includes xxHash, which is compiled in.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace offstep::checkpoint {

using Bytes = std::span<const std::byte>;

std::uint64_t checksum_of_joined(std::span<const Bytes> parts);

}  // namespace offstep::checkpoint
