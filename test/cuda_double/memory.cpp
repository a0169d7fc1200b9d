// Device memory, pinned memory and copies.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "test/cuda_double/state.h"

namespace cuda_double {
namespace {

std::uintptr_t address_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

void* map_lazily(std::size_t bytes, int protection) {
  void* memory =
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  return memory;
}

// Addresses that fault when touched. Allocations follow each other with no gap, as real ones can.
// They go round the space, so that a freed address comes back as late as it can.
std::uintptr_t take_device_addresses(std::size_t bytes) {
  constexpr std::size_t kSpace = std::size_t{1} << 38;
  static const std::uintptr_t start = address_of(map_lazily(kSpace, PROT_NONE));
  static std::uintptr_t next = start;
  const auto end_of = [](std::uintptr_t address, std::size_t length) {
    return address + (length + 255) / 256 * 256;
  };
  const Regions& live = state().device_memory;
  for (std::uintptr_t address : {next, start}) {
    auto above = live.lower_bound(address);
    for (; above != live.end() && above->first < end_of(address, bytes); ++above) {
      address = end_of(above->first, above->second->bytes);
    }
    if (end_of(address, bytes) > start + kSpace) continue;
    next = end_of(address, bytes);
    return address;
  }
  throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
}

Span pinned(const Call& call, const void* pointer, std::size_t bytes) {
  const auto* found = region_at(state().pinned_memory, address_of(pointer));
  if (found == nullptr) call.violation("an asynchronous copy of memory that is not pinned");
  call.require(address_of(pointer) + bytes <= found->first + found->second->bytes,
               "the copy leaves its pinned range");
  call.require(found->second->context == call.context(), "pinned for another context");
  return {found->second, static_cast<std::byte*>(const_cast<void*>(pointer))};
}

void queue_copy(const Call& call, CUstream stream, const Span& to, const Span& from,
                std::size_t bytes) {
  const Settings& settings = state().settings;
  Operation copy = timed_copy(to, from, bytes);
  copy.work = [to = to.data, from = from.data, moved = settings.moves_data ? bytes : 0] {
    std::memcpy(to, from, moved);
  };
  copy.uses = {to.region, from.region};
  // A test that slows only the link wants offstep's copies within a GPU to be slow too.
  if (to.is_on_device() && from.is_on_device() && settings.gpu_bytes_per_second == 0)
    copy.seconds = seconds_at(settings.link_bytes_per_second, bytes);
  call.stream(stream).push(std::move(copy));
}

// Returns the range's bytes.
std::size_t release(const Call& call, Regions& regions, std::uintptr_t address) {
  const auto found = regions.find(address);
  call.require(found != regions.end(), "not the start of a live range");
  const std::shared_ptr<Region> region = found->second;
  regions.erase(found);
  call.require(region->context == call.context(), "the memory belongs to another context");
  call.require(region->copies_in_flight == 0, "memory freed under a copy");
  call.require_no_capture();
  return region->bytes;
}

void require_room_to_pin(const Call& call, std::size_t bytes) {
  call.require_no_capture();
  if (bytes_in(state().pinned_memory) + bytes > state().settings.most_pinned_bytes) {
    throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
  }
}

void pin(const Call& call, const void* memory, std::size_t bytes) {
  Regions& regions = state().pinned_memory;
  const auto next = regions.lower_bound(address_of(memory));
  call.require(region_at(regions, address_of(memory)) == nullptr &&
                   (next == regions.end() || next->first >= address_of(memory) + bytes),
               "pinned twice");
  regions[address_of(memory)] = std::make_shared<Region>(Region{bytes, call.context()});
}

void answer(CUpointer_attribute question, void* answer, std::uintptr_t address, const Call& call) {
  const auto* found = region_at(state().device_memory, address);
  const bool is_device = found != nullptr;
  if (!is_device) found = region_at(state().pinned_memory, address);
  const bool known = found != nullptr;
  switch (question) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      *static_cast<unsigned*>(answer) = is_device ? CU_MEMORYTYPE_DEVICE
                                        : known   ? CU_MEMORYTYPE_HOST
                                                  : 0;
      break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      *static_cast<int*>(answer) = known ? found->second->context->ordinal : -2;
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      *static_cast<CUdeviceptr*>(answer) = known ? found->first : 0;
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      *static_cast<std::size_t*>(answer) = known ? found->second->bytes : 0;
      break;
    default: call.violation("the double does not know this attribute");
  }
}

}  // namespace

Regions::value_type* region_at(Regions& regions, std::uintptr_t address) {
  auto found = regions.upper_bound(address);
  if (found == regions.begin()) return nullptr;
  --found;
  return address < found->first + found->second->bytes ? &*found : nullptr;
}

std::size_t bytes_in(const Regions& regions, CUcontext context) {
  std::size_t bytes = 0;
  for (const auto& [address, region] : regions) {
    if (context == nullptr || region->context == context) bytes += region->bytes;
  }
  return bytes;
}

double seconds_at(double bytes_per_second, std::size_t bytes) {
  return bytes_per_second > 0 ? static_cast<double>(bytes) / bytes_per_second : 0;
}

Operation timed_copy(const Span& to, const Span& from, std::size_t bytes) {
  const Settings& settings = state().settings;
  if (to.is_on_device() == from.is_on_device())
    return {.seconds =
                to.is_on_device() ? seconds_at(settings.gpu_bytes_per_second, 2 * bytes) : 0};
  if (settings.host_bytes_per_second == 0)
    return {.seconds = seconds_at(settings.link_bytes_per_second, bytes)};
  return {.crossing = {from.is_on_device() ? to.data : from.data, bytes, from.is_on_device()}};
}

Span on_device(const Call& call, CUdeviceptr address, std::size_t bytes) {
  const auto* found = region_at(state().device_memory, address);
  if (found == nullptr) call.violation("not device memory");
  Region& region = *found->second;
  call.require(address + bytes <= found->first + region.bytes, "the copy leaves its allocation");
  call.require(region.context == call.context(), "the memory belongs to another context");
  return {found->second, region.contents.get() + (address - found->first)};
}

}  // namespace cuda_double

using namespace cuda_double;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's
CUresult cuMemAlloc(CUdeviceptr* address, std::size_t bytes) {
  return driver_call("cuMemAlloc", [&](Call& call) {
    call.require(bytes > 0, "an empty allocation");
    call.require_no_capture();
    if (bytes_in(state().device_memory, call.context()) + bytes > state().settings.device_bytes) {
      throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
    }
    const std::shared_ptr<std::byte> contents(
        static_cast<std::byte*>(map_lazily(bytes, PROT_READ | PROT_WRITE)),
        [bytes](std::byte* memory) { munmap(memory, bytes); });
    *address = take_device_addresses(bytes);
    state().device_memory[*address] =
        std::make_shared<Region>(Region{bytes, call.context(), contents});
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return releasing_call("cuMemFree",
                        [&](Call& call) { release(call, state().device_memory, address); });
}

CUresult cuMemHostAlloc(void** memory, std::size_t bytes, unsigned /*flags*/) {
  return driver_call("cuMemHostAlloc", [&](Call& call) {
    call.context();
    require_room_to_pin(call, bytes);
    // As the driver's, it has its pages to itself, so no neighbour's pin can take in part of it.
    pin(call, *memory = map_lazily(bytes, PROT_READ | PROT_WRITE), bytes);
  });
}

CUresult cuMemFreeHost(void* memory) {
  return releasing_call("cuMemFreeHost", [&](Call& call) {
    munmap(memory, release(call, state().pinned_memory, address_of(memory)));
  });
}

CUresult cuMemHostRegister(void* memory, std::size_t bytes, unsigned /*flags*/) {
  return driver_call("cuMemHostRegister", [&](Call& call) {
    call.require(state().collectives_in_flight[call.context()->ordinal] == 0,
                 "pinning while a collective is in flight can deadlock");
    require_room_to_pin(call, bytes);
    if (bytes > state().settings.largest_registration_bytes)
      throw Refusal{CUDA_ERROR_OUT_OF_MEMORY};
    pin(call, memory, bytes);
  });
}

CUresult cuMemHostUnregister(void* memory) {
  return releasing_call("cuMemHostUnregister", [&](Call& call) {
    release(call, state().pinned_memory, address_of(memory));
    call.require(msync(memory, 1, MS_ASYNC) == 0, "the memory was unmapped while pinned");
  });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* questions, void** answers,
                                CUdeviceptr address) {
  return driver_call("cuPointerGetAttributes", [&](Call& call) {
    for (unsigned i = 0; i < count; ++i) answer(questions[i], answers[i], address, call);
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return driver_call("cuMemcpyDtoHAsync", [&](Call& call) {
    queue_copy(call, stream, pinned(call, to, bytes), on_device(call, from, bytes), bytes);
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
  return driver_call("cuMemcpyHtoDAsync", [&](Call& call) {
    queue_copy(call, stream, on_device(call, to, bytes), pinned(call, from, bytes), bytes);
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  return driver_call("cuMemcpyDtoDAsync", [&](Call& call) {
    queue_copy(call, stream, on_device(call, to, bytes), on_device(call, from, bytes), bytes);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t bytes, CUstream stream) {
  return driver_call("cuMemsetD8Async", [&](Call& call) {
    const Span span = on_device(call, to, bytes);
    call.stream(stream).push({.work = [=, data = span.data] { std::memset(data, value, bytes); },
                              .uses = {span.region}});
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
