// NCCL's arithmetic.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <span>

namespace simgpu {

std::size_t size_of(ncclDataType_t type);                  // 0 for one that is not known
double value_at(const void* scalar, ncclDataType_t type);  // of fp16, bf16 or fp32
bool can_reduce(ncclDataType_t type, ncclRedOp_t op);

// `rows` has one row for each rank, each as long as `result`. As in NCCL's ring, every partial
// result is rounded to the type, and a mean of floats scales its terms before it adds them.
// Any other operation multiplies them by `scale`.
void reduce_rows(std::span<const std::byte> rows, std::span<std::byte> result, ncclDataType_t type,
                 ncclRedOp_t op, double scale);

}  // namespace simgpu
