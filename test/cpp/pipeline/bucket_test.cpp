#include "lib/pipeline/bucket.h"

#include <doctest/doctest.h>

using namespace offstep;

TEST_CASE("a bucket takes what fits, from one node, and never nothing") {
  Tensor tensor;
  const std::vector<Piece> pieces = {
      {{0, 50, 0}, &tensor}, {{50, 50, 0}, &tensor}, {{100, 50, 1}, &tensor}};
  CHECK(bucket_length(pieces, 1) == 1);
  CHECK(bucket_length(pieces, 199) == 1);
  CHECK(bucket_length(pieces, 200) == 2);
  CHECK(bucket_length(pieces, 1000) == 2);
}
