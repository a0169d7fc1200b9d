// Allocation, pinning and copies.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "test/simgpu/libcudart/runtime.h"

using namespace simgpu;
using cuda_double::region_at;

std::atomic<std::int64_t> simgpu::copies;

namespace {

std::uintptr_t number_of(const void* pointer) {
  return reinterpret_cast<std::uintptr_t>(pointer);
}

// As in CUDA, freeing waits for the GPU that the memory belongs to.
cudaError_t wait_and_erase(const char* name, cuda_double::Regions& regions, void* pointer,
                           int (*give_back)(void*, std::size_t) = nullptr) {
  return waiting_call(name, [&](Call& call) {
    if (pointer == nullptr) return;
    call.require(regions.contains(number_of(pointer)), "not the start of a live range");
    call.require_no_capture();
    const auto region = regions[number_of(pointer)];
    drain_device(call, region->context);
    regions.erase(number_of(pointer));
    if (give_back != nullptr) give_back(pointer, region->bytes);
  });
}

}  // namespace

Span simgpu::span_at(const Call& call, const void* pointer, std::size_t bytes) {
  const std::uintptr_t address = number_of(pointer);
  auto* const host = static_cast<std::byte*>(const_cast<void*>(pointer));
  const auto* found = region_at(state().device_memory, address);
  if (found == nullptr) found = region_at(state().pinned_memory, address);
  if (found == nullptr) return {nullptr, host};
  const auto& [start, region] = *found;
  call.require(address + bytes <= start + region->bytes, "this leaves its allocation");
  return {region, region->contents ? region->contents.get() + (address - start) : host};
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the declarations are NVIDIA's
cudaError_t cudaMalloc(void** pointer, std::size_t bytes) {
  *pointer = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (const auto error = forward_to(cuMemAlloc, reinterpret_cast<CUdeviceptr*>(pointer), bytes)) {
    return error;
  }
  // What is read before it is written is NaN. Beyond this much, pages cost nothing until used.
  constexpr std::size_t kMostPoisoned = std::size_t{256} << 20;
  return runtime_call(__func__, [&](Call& call) {
    std::byte* const contents = span_at(call, *pointer, bytes).data;
    call.lock.unlock();
    std::memset(contents, 0xFF, std::min(bytes, kMostPoisoned));
  });
}

cudaError_t cudaFree(void* pointer) {
  return wait_and_erase(__func__, state().device_memory, pointer);
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return runtime_call(__func__, [&](Call& call) {
    *total = state().settings.device_bytes;
    *free = *total - std::min(*total, bytes_in(state().device_memory, call.context()));
  });
}

cudaError_t cudaHostAlloc(void** pointer, std::size_t bytes, unsigned flags) {
  return forward_to(cuMemHostAlloc, pointer, bytes, flags);
}

cudaError_t cudaMallocHost(void** pointer, std::size_t bytes) {
  return cudaHostAlloc(pointer, bytes, 0);
}

cudaError_t cudaFreeHost(void* pointer) {
  return wait_and_erase(__func__, state().pinned_memory, pointer, munmap);
}

cudaError_t cudaHostRegister(void* pointer, std::size_t bytes, unsigned flags) {
  return forward_to(cuMemHostRegister, pointer, bytes, flags);
}

cudaError_t cudaHostUnregister(void* pointer) {
  return wait_and_erase(__func__, state().pinned_memory, pointer);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* answer, const void* pointer) {
  return runtime_call(__func__, [&](Call& call) {
    const Span span = span_at(call, pointer, 0);
    *answer = {};
    answer->device = span.region ? span.region->context->ordinal : cudaInvalidDeviceId;
    answer->type = span.is_on_device() ? cudaMemoryTypeDevice
                   : span.region       ? cudaMemoryTypeHost
                                       : cudaMemoryTypeUnregistered;
  });
}

// Pageable memory is read at the call, and written before the call returns.
cudaError_t cudaMemcpyAsync(void* target, const void* source, std::size_t bytes,
                            cudaMemcpyKind /*kind*/, cudaStream_t handle) {
  ++copies;
  return waiting_call(__func__, [&](Call& call) {
    CUstream_st& stream = stream_of(call, handle);
    const Span to = span_at(call, target, bytes), from = span_at(call, source, bytes);
    if (!to.region) call.require_not_captured(stream.capture);
    const auto staged =
        from.region ? nullptr
                    : std::make_shared<std::vector<std::byte>>(from.data, from.data + bytes);
    cuda_double::Operation copy = timed_copy(to, from, bytes);
    copy.work = [=] { std::memmove(to.data, staged ? staged->data() : from.data, bytes); };
    stream.push(std::move(copy));
    if (!to.region) stream.drain(call.lock);
  });
}

cudaError_t cudaMemcpy(void* target, const void* source, std::size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(target, source, bytes, kind, nullptr);
  return error != cudaSuccess ? error : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* target, int /*to*/, const void* source, int /*from*/,
                                std::size_t bytes, cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemsetAsync(void* target, int value, std::size_t bytes, cudaStream_t stream) {
  return runtime_call(__func__, [&](Call& call) {
    const Span to = span_at(call, target, bytes);
    call.require(bytes == 0 || to.region, "not device memory");
    stream_of(call, stream).push({.work = [=] { std::memset(to.data, value, bytes); }});
  });
}

cudaError_t cudaMemset(void* target, int value, std::size_t bytes) {
  return cudaMemsetAsync(target, value, bytes, nullptr);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
