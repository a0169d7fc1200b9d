#include "test/simgpu/libnccl/reduction.h"

#include <algorithm>
#include <cstdint>
#include <type_traits>

namespace simgpu {
namespace {

template <class T, class Wide = T>
void reduce_as(std::span<const std::byte> rows, std::span<std::byte> result, ncclRedOp_t op,
               double factor) {
  const std::size_t count = result.size() / sizeof(T), ranks = rows.size() / result.size();
  const auto* terms = reinterpret_cast<const T*>(rows.data());
  const auto rounded = [](Wide value) { return static_cast<Wide>(static_cast<T>(value)); };
  const bool scales_first = op == ncclAvg && !std::is_integral_v<T>;
  const Wide scale =
      scales_first ? rounded(static_cast<Wide>(1.0 / ranks)) : static_cast<Wide>(factor);
  for (std::size_t i = 0; i < count; ++i) {
    Wide x = rounded(static_cast<Wide>(terms[i]) * scale);
    for (std::size_t rank = 1; rank < ranks; ++rank) {
      const Wide y = rounded(static_cast<Wide>(terms[rank * count + i]) * scale);
      x = rounded(op == ncclMax    ? std::max(x, y)
                  : op == ncclMin  ? std::min(x, y)
                  : op == ncclProd ? x * y
                                   : x + y);
    }
    if (op == ncclAvg && !scales_first) x /= static_cast<Wide>(ranks);
    reinterpret_cast<T*>(result.data())[i] = static_cast<T>(x);
  }
}

struct Type {
  std::size_t bytes;
  decltype(&reduce_as<float>) reduce;
};

Type describe(ncclDataType_t type) {
  switch (type) {
    case ncclInt8: return {1, reduce_as<std::int8_t>};
    case ncclUint8: return {1, reduce_as<std::uint8_t>};
    case ncclInt32: return {4, reduce_as<std::int32_t>};
    case ncclUint32: return {4, reduce_as<std::uint32_t>};
    case ncclInt64: return {8, reduce_as<std::int64_t>};
    case ncclUint64: return {8, reduce_as<std::uint64_t>};
    case ncclFloat16: return {2, reduce_as<__half, float>};
    case ncclBfloat16: return {2, reduce_as<__nv_bfloat16, float>};
    case ncclFloat32: return {4, reduce_as<float>};
    case ncclFloat64: return {8, reduce_as<double>};
    case ncclFloat8e4m3:
    case ncclFloat8e5m2: return {1, nullptr};
    default: return {0, nullptr};
  }
}

}  // namespace

std::size_t size_of(ncclDataType_t type) {
  return describe(type).bytes;
}

double value_at(const void* scalar, ncclDataType_t type) {
  if (type == ncclFloat16) return static_cast<float>(*static_cast<const __half*>(scalar));
  if (type == ncclBfloat16) return static_cast<float>(*static_cast<const __nv_bfloat16*>(scalar));
  return *static_cast<const float*>(scalar);
}

bool can_reduce(ncclDataType_t type, ncclRedOp_t op) {
  return describe(type).reduce != nullptr && op <= ncclAvg;
}

void reduce_rows(std::span<const std::byte> rows, std::span<std::byte> result, ncclDataType_t type,
                 ncclRedOp_t op, double scale) {
  if (!result.empty()) describe(type).reduce(rows, result, op, scale);
}

}  // namespace simgpu
