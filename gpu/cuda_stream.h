#pragma once

#include "gpu/pinning.h"

namespace offstep::gpu {

std::unique_ptr<device::Event> make_event(const Context& context);
std::unique_ptr<device::Stream> make_stream(const Context& context, const Pinning& pinning,
                                            device::Direction direction);

// What the driver knows of an address. All zero for memory that it has never heard of.
struct PointerFacts {
  unsigned memory_type = 0;
  int ordinal = 0;
  std::size_t bytes_to_end = 0;  // of its allocation
};
PointerFacts look_up(const Context& context, const std::byte* pointer);

}  // namespace offstep::gpu
