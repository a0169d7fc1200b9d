// libFuzzer's entry: loads the version-1 fixture under a manifest of the fuzzer's making.
#include "test/fuzz/load_any.h"

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  static const Folder folder;
  load_any({data, size}, folder);
  return 0;
}
