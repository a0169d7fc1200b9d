// Everything that the rest of offstep calls in gpu/. The driver and NCCL are loaded at run time.
#pragma once

#include "gpu/nccl_abi.h"
#include "lib/device/device.h"
#include "lib/ranks/collectives.h"

namespace offstep::gpu {

// Loads the CUDA driver, and shares the GPU's primary context with the CUDA runtime.
std::unique_ptr<device::Device> open_cuda(int ordinal);

inline std::unique_ptr<device::Device> open_device(int number) {
  return number == kHost ? device::open_host() : open_cuda(number);
}

nccl::UniqueId make_nccl_id();

// The caller's communicator. It stays the caller's, but is aborted if a collective fails.
std::unique_ptr<ranks::Collectives> borrow_nccl(nccl::Comm comm, const ranks::Setup& setup);

// A new communicator, which every rank opens with the same id.
std::unique_ptr<ranks::Collectives> open_nccl(const nccl::UniqueId& id, RankPosition position,
                                              const ranks::Setup& setup);

}  // namespace offstep::gpu
