// The part of NCCL's binary interface that offstep uses, unchanged since NCCL 2.14. It is declared
// here so that building needs no NCCL; the test double checks it against nccl.h.
#pragma once

#include <array>
#include <climits>
#include <cstddef>

namespace offstep::gpu::nccl {

using Comm = void*;
using Result = int;

inline constexpr Result kSuccess = 0, kInProgress = 7;
inline constexpr int kUint8 = 1, kFloat16 = 6, kFloat32 = 7, kBfloat16 = 9;
inline constexpr int kSum = 0, kScalarHostImmediate = 1;
inline constexpr int kOldestVersion = 21400;

// The same bytes as ncclUniqueId.
struct UniqueId {
  std::array<char, 128> bytes;
};

// The first version of ncclConfig_t. NCCL gives the later fields their defaults.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xCAFEBEEF;
  unsigned version = kOldestVersion;
  int blocking = 0;
  int unset = INT_MIN;
};

// NCCL's functions, which are looked up at run time.
struct Calls {
  const char* (*error_string)(Result);
  Result (*unique_id)(UniqueId*);
  Result (*init)(Comm*, int rank_count, UniqueId, int rank, Config*);
  Result (*count)(Comm, int*);
  Result (*user_rank)(Comm, int*);
  Result (*device)(Comm, int*);
  Result (*async_error)(Comm, Result*);
  Result (*finalize)(Comm);
  Result (*destroy)(Comm);
  Result (*abort)(Comm);
  Result (*create_scaled_sum)(int* op, void* scalar, int type, int residence, Comm);
  Result (*destroy_op)(int op, Comm);
  Result (*reduce_scatter)(const void*, void*, std::size_t, int type, int op, Comm, void* stream);
  Result (*all_gather)(const void*, void*, std::size_t, int type, Comm, void* stream);
  Result (*broadcast)(const void*, void*, std::size_t, int type, int root, Comm, void* stream);
};

}  // namespace offstep::gpu::nccl
