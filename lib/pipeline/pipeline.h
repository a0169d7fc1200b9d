#pragma once

#include <map>

#include "lib/pipeline/copy_engine.h"

namespace offstep {

using StateLease = std::vector<std::shared_ptr<const host::Slab>>;

// The buckets that carry one device's tensors to the workers, and the engine that copies them.
struct DeviceQueue {
  std::unique_ptr<CopyEngine> copy_engine;       // null if the tensors are updated in place
  std::vector<std::unique_ptr<Bucket>> buckets;  // used in turn
  std::size_t next = 0;
  std::int64_t model_bytes = 0, state_bytes = 0;  // of the tensors that it has buckets for
};

// Owns the tensors' host memory and the threads, and runs passes over tensors. The caller's thread
// launches a pass, and then waits for it through progress().
class Pipeline final : device::WaitMeter::Owner {
 public:
  Pipeline(const Options& options, device::Opener open_device);
  ~Pipeline() { progress_.quiesce(); }  // lets what is in flight end

  // Takes the memory for all of these tensors, or for none.
  std::vector<std::unique_ptr<Tensor>> allocate(std::span<const TensorSpec> specs);
  // Frees what the last allocate() took. Its tensors must not have been used.
  void undo_allocate() { memory_.resize(memory_before_); }
  // Gives an array for its gradient to each of these that has none. Waits for what is in flight.
  // If the memory is lacking, the error ends with `remedy`.
  void allocate_sums(std::span<Tensor* const> tensors, const char* remedy);

  // These start each tensor's PassPlan, in the order given, and do not wait for it. The first needs
  // its tensor to be at rest, and the second needs all tensors to be.
  void launch(Tensor& tensor, void* caller_stream);
  void launch(std::span<Tensor* const> tensors);
  // For an update in backward. Its buckets wait in the scheduler, which must have begun a step.
  void launch_scheduled(Tensor& tensor, void* caller_stream);
  // Progress::begin_pass() must have been called. The set must outlive its buckets.
  void launch(PieceSet& piece_set, void* caller_stream);

  // These throw unless this is memory of the tensor's GPU. The first also probes host memory, which
  // would cost too much for every gradient.
  void require_weights(const TensorSpec& tensor, const std::byte* weights);
  void require_on_device(const TensorSpec& tensor, const std::byte* memory, std::int64_t bytes,
                         const char* what);
  void set_caller_stream(int device, void* stream) { caller_streams_[device] = stream; }
  void* caller_stream(int device) { return caller_streams_[device]; }

  // Throws unless each stream given to set_caller_stream() can be used on its device.
  void require_streams();

  host::Pool& pool() { return pool_; }
  Progress& progress() { return progress_; }
  Scheduler& scheduler() { return scheduler_; }
  const simd::Target& target() const { return target_; }
  bool measures_waits() const { return options_.measure_waits; }
  StateLease lease_state() const;
  Stats stats(PagingWaits paging);

 private:
  // The host memory that one allocate() took for the tensors of one device.
  struct Memory {
    std::array<std::shared_ptr<host::Slab>, kSlabKinds> slabs;
    std::unique_ptr<device::Pin> pin;
    std::unique_ptr<host::Slab> norms;  // each tensor's landed_norm
    std::unique_ptr<device::Pin> norms_pin;
  };

  void mark_streams() override;
  bool have_streams_reached_marks() override;
  void note_idle(device::Holdup holdup, double start_seconds, double end_seconds) override {
    progress_.trace_idle(holdup, start_seconds, end_seconds);
  }
  const char* bound(const device::WaitMeter::Totals& waits);

  void begin_pass(Tensor& tensor, void* caller_stream);
  void submit(std::span<const Piece> pieces, std::optional<void*> caller_stream,
              bool is_scheduled = false);
  Memory map(const Layout& layout);
  DeviceQueue& queue_for(const TensorSpec& spec);
  void add_buckets_for(const Tensor& tensor);
  Memory allocate_on_one_device(std::span<const TensorSpec> specs,
                                std::vector<std::unique_ptr<Tensor>>& tensors);
  void allocate_sums_on_one_device(std::span<Tensor* const> tensors);
  void pin_for_copies(Memory& memory, CopyEngine& copy_engine, int device);

  const Options& options_;
  device::Opener open_device_;
  simd::Target target_;
  host::Topology topology_;
  Progress progress_;
  Scheduler scheduler_{pool_, progress_};  // before the queues, whose threads call it
  std::map<int, void*> caller_streams_;
  std::map<int, DeviceQueue> queues_;
  std::vector<Memory> memory_;     // unpinned before its device closes
  std::size_t memory_before_ = 0;  // how much of it is older than the last allocate()
  std::vector<Piece> schedule_;
  host::Pool pool_;  // last, so that no worker is still inside a device queue when that goes
};

}  // namespace offstep
