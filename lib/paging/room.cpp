#include "lib/paging/room.h"

#include <algorithm>
#include <limits>

namespace offstep::paging {

std::optional<std::int64_t> choose_room(std::span<const Occupant> occupants, std::int64_t capacity,
                                        std::int64_t bytes, std::size_t least_distance) {
  std::optional<std::int64_t> best;
  std::size_t best_distance = least_distance;
  std::int64_t best_evicted = std::numeric_limits<std::int64_t>::max();
  // Any room can slide down until it starts where an occupant ends, and evict no more.
  for (std::size_t first = 0; first <= occupants.size(); ++first) {
    const std::int64_t start =
        first > 0 ? occupants[first - 1].offset + occupants[first - 1].bytes : 0;
    if (start + bytes > capacity) break;
    std::size_t nearest = std::numeric_limits<std::size_t>::max();
    std::int64_t evicted = 0;
    for (const Occupant& occupant : occupants.subspan(first)) {
      if (occupant.offset >= start + bytes || nearest < best_distance) break;
      nearest = std::min(nearest, occupant.distance);
      evicted += occupant.bytes;
    }
    if (nearest > best_distance || (nearest == best_distance && evicted < best_evicted)) {
      best = start;
      best_distance = nearest;
      best_evicted = evicted;
    }
  }
  return best;
}

}  // namespace offstep::paging
