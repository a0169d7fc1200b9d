// Loads the fixture's shards under any manifest. Shared by the fuzzer and the tests of its finds.
#pragma once

#include <deque>

#include "lib/checkpoint/checkpoint.h"
#include "test/cpp/support/folder.h"

inline const std::filesystem::path kFixture = OFFSTEP_SOURCE_ROOT "/test/python/checkpoint-v1";

// Returns the refusal, or nothing if it loaded. Any other exception is a fault, and escapes.
inline std::string load_any(std::string json, const Folder& folder) {
  using namespace offstep::checkpoint;
  using offstep::Format;
  if (folder.names().empty()) std::filesystem::copy(kFixture, folder.path());
  seal(json);  // or no input would get past the checksum
  folder.write(kManifestName, json);

  // The second half of each tensor, in another precision, in arrays that the sanitizer guards.
  static const Manifest original = read_manifest(kFixture);
  std::deque<std::vector<std::byte>> arrays;
  State state;
  for (const TensorRecord& record : original.tensors) {
    const std::int64_t half = record.element_count / 2;
    HeldTensor& held =
        state.tensors.emplace_back(HeldTensor{record, {half, record.element_count - half}, {}});
    held.record.moments = std::array{Format::fp32, Format::bf16, Format::int8}.at(record.index % 3);
    held.record.steps = 0;
    for (const offstep::Array array : kSavedArrays) {
      held.arrays.at(array) =
          arrays.emplace_back(array_bytes(held.record, array, held.part.count)).data();
    }
  }
  try {
    offstep::ranks::RankGroup alone;
    load(folder.path(), state, true, alone, 2);
    return "";
  } catch (const offstep::Error& error) {
    return error.what();
  }
}
