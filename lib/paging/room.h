// Chooses where in the device's buffer a weight goes, and so which weights it evicts. Pure.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

namespace offstep::paging {

// A weight that is in the buffer, and how far off its next use is.
struct Occupant {
  std::int64_t offset, bytes;
  std::size_t distance;
};

// The offset of the room whose occupants are needed latest, and of those the one with the fewest
// bytes to evict. It evicts none that is nearer than `least_distance`. They come sorted by offset.
std::optional<std::int64_t> choose_room(std::span<const Occupant> occupants, std::int64_t capacity,
                                        std::int64_t bytes, std::size_t least_distance);

}  // namespace offstep::paging
