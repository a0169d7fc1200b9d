// The size of a model, from what a user types.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace offstep::bench {

// "8B", "1.5b", "350M", "7e9" or "134217728".
std::optional<std::int64_t> parse_count(const std::string& word);

// The element count of each parameter in a safetensors file, or in a model folder. Reads only
// headers.
std::vector<std::int64_t> read_tensor_sizes(const std::string& path);

}  // namespace offstep::bench
