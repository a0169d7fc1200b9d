// Manifests that are consistent with their checksum, and wrong in other ways.
#include <doctest/doctest.h>

#include <array>
#include <random>

#include "test/fuzz/load_any.h"

using doctest::Contains;

namespace {

std::string fixture() {
  std::ostringstream contents;
  contents << std::ifstream(kFixture / "manifest.json").rdbuf();
  return contents.str();
}

std::string with(const std::string& old, const std::string& replacement) {
  std::string json = fixture();
  REQUIRE(json.find(old) != std::string::npos);
  return json.replace(json.find(old), old.size(), replacement);
}

}  // namespace

TEST_CASE("a manifest that is wrong in any field is refused with the cause") {
  const Folder folder;
  CHECK(load_any(fixture(), folder).empty());
  const std::vector<std::array<std::string, 3>> cases = {
      {R"("version":1)", R"("version":4)", "format version 4"},
      {R"("version":1)", R"("version":"1")", R"(no valid "version")"},
      {R"("format":"offstep")", R"("format":"other")", "not offstep's"},
      {R"("generation":")", R"("generation":"../)", "hexadecimal"},
      {R"("chunk_bytes":1048576)", R"("chunk_bytes":0)", R"("chunk_bytes" is not)"},
      {R"("chunk_bytes":1048576)", R"("chunk_bytes":4098)", "multiple of 8"},
      {R"("step":2)", R"("step":-2)", R"("step" is not)"},
      {R"("step":2)", R"("step":2.5)", R"("step" is not)"},
      {R"("step":2)", R"("step":18446744073709551615)", R"("step" is not)"},
      {R"("step":2)", R"("step":2,"norm_share":1.5)", R"("norm_share" is not from 0 to 1)"},
      {R"("step":2)", R"("step":2,"norm_share":"1")", R"(no valid "norm_share")"},
      {R"("beta1":0.5)", R"("beta1":1.5)", "betas[0] must be"},
      {R"("first":[0,)", R"("first":[1,)", "do not make a whole"},
      {R"("first":[0,)", R"("first":[)", "a part for each shard"},
      {R"("moments":"fp32")", R"("moments":"bf16")", "size does not match"},
      {R"("moments":"fp32")", R"("moments":"fp64")", "no type"},
      {R"("group":0)", R"("group":7)", "in no group"},
      {R"("checksums":")", R"("checksums":"0)", "size does not match"},
      {R"("groups":[)", R"("groups":[[[[[[[[[)", "nested deeper than the limit of 8"},
      {R"("shards":[)", R"("shards":[],"were":[)", "no shards"},
  };
  for (const auto& [old, replacement, cause] : cases) {
    const std::string refusal = load_any(with(old, replacement), folder);
    CHECK(refusal.c_str() == Contains(cause.c_str()));
    CHECK(refusal.c_str() == Contains("manifest.json"));
  }
}

TEST_CASE("a manifest that is cut short anywhere is refused, and a changed digit does no harm") {
  const Folder folder;
  const std::string json = fixture();
  std::mt19937 random(1);
  int refused = 0;
  for (std::size_t at = 0; at + 1 < json.size(); at += 1 + random() % 3) {
    REQUIRE(!load_any(json.substr(0, at), folder).empty());
    if (std::isdigit(json[at]) == 0) continue;
    std::string changed = json;
    refused +=
        load_any(changed.replace(at, 1, std::to_string(random() >> random() % 32)), folder).empty()
            ? 0
            : 1;
  }
  CHECK(refused > 20);
}
