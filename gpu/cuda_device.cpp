#include "gpu/cuda_device.h"

#include <array>
#include <bit>
#include <cctype>
#include <fstream>

#include "gpu/cuda_stream.h"
#include "lib/base/error.h"

namespace offstep::gpu {
namespace {

class Allocation final : public device::Buffer {
 public:
  Allocation(const Context& context, std::size_t bytes) : context_(context) {
    context.must("allocate memory (for collectives, a smaller bucket_bytes needs less)",
                 &Driver::cuMemAlloc, &address_, bytes);
  }
  ~Allocation() override { context_.attempt(&Driver::cuMemFree, address_); }
  std::byte* data() override { return std::bit_cast<std::byte*>(address_); }

 private:
  const Context& context_;
  CUdeviceptr address_ = 0;
};

class CudaDevice final : public device::Device {
 public:
  explicit CudaDevice(int ordinal) : context_(ordinal) {}

  std::unique_ptr<device::Stream> make_stream(device::Direction direction) override {
    return gpu::make_stream(context_, pinning_, direction);
  }

  std::unique_ptr<device::Event> make_event() override { return gpu::make_event(context_); }

  std::unique_ptr<device::Buffer> allocate(std::size_t bytes) override {
    return std::make_unique<Allocation>(context_, bytes);
  }

  std::unique_ptr<device::Pin> pin(std::span<std::byte> memory) override {
    return pinning_.pin(memory);
  }

  void require_not_capturing(void* caller_stream) override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    const CUresult result = context_.attempt(&Driver::cuStreamIsCapturing,
                                             static_cast<CUstream>(caller_stream), &status);
    // The null stream answers so while a stream that is ordered with it captures.
    if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE) {
      fail(Fault::invalid_state, "your stream on GPU ", context_.ordinal(),
           " is capturing a CUDA graph, which cannot replay work on the host. Nothing has changed: "
           "call offstep outside the capture");
    }
    context_.check(result, "look at the caller's stream (is it this GPU's?)");
  }

  const char* fault_in(const std::byte* memory, std::size_t bytes) override {
    const PointerFacts first = look_up(context_, memory);
    if (first.memory_type != CU_MEMORYTYPE_DEVICE) return "it is not GPU memory";
    if (first.ordinal != context_.ordinal()) return "it is on another GPU";
    // For memory mapped in pieces, as by PyTorch's expandable segments, this is the whole range.
    if (first.bytes_to_end > 0 && bytes > first.bytes_to_end)
      return "its allocation ends before the tensor does";
    return nullptr;
  }

  std::optional<std::int64_t> memory_bytes() const override {
    std::size_t bytes = 0;
    context_.check(context_.driver().cuDeviceTotalMem(&bytes, context_.device()), "give its size");
    return static_cast<std::int64_t>(bytes);
  }

  std::optional<int> numa_node() const override {
    std::array<char, 32> bus_id{};
    if (context_.driver().cuDeviceGetPCIBusId(bus_id.data(), static_cast<int>(bus_id.size()) - 1,
                                              context_.device()) != CUDA_SUCCESS) {
      return std::nullopt;
    }
    for (char& letter : bus_id) letter = static_cast<char>(std::tolower(letter));
    int node = -1;
    std::ifstream(std::string("/sys/bus/pci/devices/") + bus_id.data() + "/numa_node") >> node;
    return node >= 0 ? std::optional(node) : std::nullopt;
  }

 private:
  Context context_;
  Pinning pinning_{context_};
};

}  // namespace

std::unique_ptr<device::Device> open_cuda(int ordinal) {
  return std::make_unique<CudaDevice>(ordinal);
}

}  // namespace offstep::gpu
