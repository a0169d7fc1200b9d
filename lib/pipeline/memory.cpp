// The half of Pipeline that takes the memory and makes the buckets for new tensors.
#include <unistd.h>

#include "lib/base/numbers.h"
#include "lib/host/limits.h"
#include "lib/pipeline/pipeline.h"

namespace offstep {
namespace {

std::unique_ptr<Tensor> make_tensor(const TensorSpec& spec, const TensorLayout& layout,
                                    std::span<const std::shared_ptr<host::Slab>> slabs,
                                    DeviceQueue& queue) {
  auto tensor = std::make_unique<Tensor>();
  tensor->spec = spec;
  tensor->precision = layout.precision;
  tensor->queue = &queue;
  tensor->weights_stale = !spec.paged && !spec.external;
  for (std::size_t array = 0; array < kArrayCount; ++array) {
    if (layout.precision.element_bytes[array] == 0) continue;
    const SlabOffset& place = layout.arrays[array];
    tensor->arrays[array] = slabs[place.slab]->bytes().data() + place.offset;
  }
  tensor->pieces.reserve(layout.pieces.size());
  for (const PieceRange& piece : layout.pieces) tensor->pieces.push_back({piece, tensor.get()});
  tensor->pass.cleared.set();
  tensor->block_squares.resize(divide_up(spec.element_count, simd::kNormElements));
  return tensor;
}

}  // namespace

std::vector<std::unique_ptr<Tensor>> Pipeline::allocate(std::span<const TensorSpec> specs) {
  if (const auto free = host::free_memory()) require_room(specs, options_, *free);
  // The trace starts only here, so that an optimizer that never trains leaves the file alone.
  if (!options_.trace_path.empty()) progress_.start_trace(options_.trace_path);
  std::map<int, std::vector<TensorSpec>> by_device;
  for (const TensorSpec& spec : specs) by_device[spec.device].push_back(spec);

  std::vector<std::unique_ptr<Tensor>> tensors;
  memory_before_ = memory_.size();
  std::vector<int> new_queues;
  for (const auto& [device, unused] : by_device) {
    if (!queues_.contains(device)) new_queues.push_back(device);
  }
  try {
    for (const auto& [device, on_device] : by_device) {
      memory_.push_back(allocate_on_one_device(on_device, tensors));
    }
    std::size_t piece_count = 0;
    for (const auto& tensor : tensors) piece_count += tensor->pieces.size();
    schedule_.reserve(schedule_.capacity() + piece_count);
  } catch (...) {
    undo_allocate();
    for (const int device : new_queues) queues_.erase(device);
    throw;
  }
  return tensors;
}

DeviceQueue& Pipeline::queue_for(const TensorSpec& spec) {
  DeviceQueue& queue = queues_[spec.device];
  if (!queue.copy_engine && choose_precision(spec, options_).streamed) {
    queue.copy_engine =
        std::make_unique<CopyEngine>(open_device_(spec.device), scheduler_, progress_);
  }
  caller_streams_.try_emplace(spec.device, nullptr);
  return queue;
}

// Adds enough buckets that all of this tensor can be in flight beside the others.
void Pipeline::add_buckets_for(const Tensor& tensor) {
  DeviceQueue& queue = *tensor.queue;
  std::int64_t limit = options_.bucket_bytes;
  if (queue.copy_engine && queue.copy_engine->staging().slot_bytes > 0)
    limit = std::min(limit, queue.copy_engine->staging().slot_bytes);
  for (std::span rest(tensor.pieces); !rest.empty();
       rest = rest.subspan(bucket_length(rest, limit))) {
    auto bucket = std::make_unique<Bucket>();
    bucket->pipeline = this;
    if (queue.copy_engine) queue.copy_engine->prepare(*bucket);
    pool_.reserve(1);
    queue.buckets.push_back(std::move(bucket));
  }
  queue.model_bytes += tensor.spec.bytes();
  queue.state_bytes += tensor.precision.bytes_for(tensor.spec.element_count);
}

Pipeline::Memory Pipeline::map(const Layout& layout) {
  Memory memory;
  for (std::size_t kind = 0; kind < kSlabKinds; ++kind) {
    memory.slabs[kind] = std::make_shared<host::Slab>(layout.slab_bytes[kind]);
  }
  const std::int64_t page_bytes = sysconf(_SC_PAGESIZE);
  for (const NodeRange& range : layout.node_ranges) {
    const std::int64_t begin = range.start.offset / page_bytes * page_bytes;
    const std::int64_t end = round_up(range.start.offset + range.bytes, page_bytes);
    // Where binding is forbidden, being touched by its own node's workers still places a page.
    topology_.bind_memory(memory.slabs[range.start.slab]->bytes().subspan(begin, end - begin),
                          pool_.node(range.node));
  }
  return memory;
}

// The order matters: map, bind, touch, and only then pin.
Pipeline::Memory Pipeline::allocate_on_one_device(std::span<const TensorSpec> specs,
                                                  std::vector<std::unique_ptr<Tensor>>& tensors) {
  DeviceQueue& queue = queue_for(specs.front());
  for (const TensorSpec& spec : specs) require_weights(spec, spec.weights);
  const auto nearest = queue.copy_engine ? queue.copy_engine->device().numa_node() : std::nullopt;
  const std::int64_t bytes = queue.state_bytes + host_bytes_for(specs, options_);
  const Layout layout =
      plan_layout(specs, options_, choose_nodes(pool_.capacities(), nearest, bytes));
  const StagingPlan staging = plan_staging(specs, options_, queue.model_bytes);
  // The slots grow only by half or more, since pinning them is slow.
  if (staging.bytes() > 0 && 2 * staging.bytes() > 3 * queue.copy_engine->staging().bytes())
    queue.copy_engine->resize_staging(staging);

  Memory memory = map(layout);
  const std::size_t first = tensors.size();
  const std::size_t buckets_before = queue.buckets.size();
  for (std::size_t i = 0; i < specs.size(); ++i) {
    tensors.push_back(make_tensor(specs[i], layout.tensors[i], memory.slabs, queue));
    add_buckets_for(*tensors.back());
  }
  if (options_.mode().steps_on_arrival) {
    scheduler_.reserve(queue.buckets.size() - buckets_before);
    if (specs.front().device != kHost) {
      memory.norms = std::make_unique<host::Slab>(specs.size() * sizeof(float));
      memory.norms_pin = queue.copy_engine->device().pin(memory.norms->bytes());
      auto* norm = reinterpret_cast<float*>(memory.norms->bytes().data());
      for (std::size_t i = first; i < tensors.size(); ++i) tensors[i]->landed_norm = norm++;
    }
  }
  for (std::size_t i = first; i < tensors.size(); ++i) launch(*tensors[i], nullptr);
  progress_.wait_all();  // pinning must not be what first touches a page

  if (CopyEngine* copy_engine = queue.copy_engine.get())
    pin_for_copies(memory, *copy_engine, specs.front().device);
  return memory;
}

void Pipeline::allocate_sums(std::span<Tensor* const> tensors, const char* remedy) {
  progress_.wait_all();  // passes in flight read each tensor's list of arrays
  std::map<int, std::vector<Tensor*>> by_device;
  std::int64_t bytes = 0;
  for (Tensor* tensor : tensors) {
    if (tensor->has_array(kGradient)) continue;
    by_device[tensor->spec.device].push_back(tensor);
    bytes += tensor->spec.element_count * size_of(tensor->precision.gradient);
  }
  if (const auto free = host::free_memory(); free && bytes > free->bytes) {
    fail(Fault::out_of_memory, "to keep gradients, step_in_backward needs ", bytes_text(bytes),
         " more host memory, but ", free->holder, " has ", bytes_text(free->bytes), " free. ",
         remedy);
  }
  for (const auto& [device, on_device] : by_device) allocate_sums_on_one_device(on_device);
}

void Pipeline::allocate_sums_on_one_device(std::span<Tensor* const> tensors) {
  std::vector<TensorSpec> specs;
  std::vector<TensorLayout> laid_out;
  for (const Tensor* tensor : tensors) {
    specs.push_back(tensor->spec);
    laid_out.push_back({tensor->precision, {}, {tensor->pieces.begin(), tensor->pieces.end()}});
  }
  const Layout layout = plan_sums(specs, std::move(laid_out));
  Memory& memory = memory_.emplace_back(map(layout));
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    Tensor& tensor = *tensors[i];
    const SlabOffset& place = layout.tensors[i].arrays[kGradient];
    tensor.precision = layout.tensors[i].precision;
    tensor.arrays[kGradient] = memory.slabs[place.slab]->bytes().data() + place.offset;
    tensor.pass = {.work = Work::clear, .cleared = 1U << kGradient};
    launch(tensor, nullptr);
  }
  progress_.wait_all();  // pinning must not be what first touches a page
  if (CopyEngine* copy_engine = tensors.front()->queue->copy_engine.get())
    pin_for_copies(memory, *copy_engine, specs.front().device);
}

void Pipeline::pin_for_copies(Memory& memory, CopyEngine& copy_engine, int device) {
  const std::span<std::byte> copied = memory.slabs[kTransferSlab]->bytes();
  memory.pin = copy_engine.device().pin(copied);
  const std::int64_t wanted = std::ssize(copied) + copy_engine.staging_bytes();
  const std::int64_t pinned = memory.pin->bytes() + copy_engine.pinned_staging_bytes();
  if (pinned == wanted || device == kHost) return;
  options_.warn(text("cannot pin ", bytes_text(wanted - pinned), " of the ", bytes_text(wanted),
                     " of host memory that GPU ", device,
                     " copies, as happens under WSL2 and in some containers. ", bytes_text(pinned),
                     " is pinned; the rest goes through a small pinned buffer, which is slower"));
}

StateLease Pipeline::lease_state() const {
  StateLease lease;
  for (const Memory& memory : memory_) lease.push_back(memory.slabs[kStateSlab]);
  return lease;
}

Stats Pipeline::stats(PagingWaits paging) {
  Stats stats = progress_.stats();
  stats.size = sizeof stats;
  stats.backend = !queues_.empty() && queues_.rbegin()->first != kHost ? "cuda" : "host";
  stats.simd_target = target_.name.data();
  stats.threads = pool_.thread_count();
  stats.numa_nodes = pool_.node_count();
  stats.bucket_bytes = options_.bucket_bytes;
  device::WaitMeter::Totals waits = progress_.meter().last_iteration();
  waits.seconds[static_cast<std::size_t>(device::Holdup::workers)] += paging.for_steps;
  waits.seconds[static_cast<std::size_t>(device::Holdup::link)] += paging.for_link;
  stats.waited_seconds = waits.waited_seconds();
  stats.bound = bound(waits);
  for (const Memory& memory : memory_) {
    for (const auto& slab : memory.slabs) stats.host_bytes += std::ssize(slab->bytes());
    if (memory.pin) stats.pinned_bytes += memory.pin->bytes();
  }
  for (const auto& [device, queue] : queues_) {
    if (!queue.copy_engine) continue;
    stats.host_bytes += queue.copy_engine->staging_bytes();
    stats.pinned_bytes += queue.copy_engine->pinned_staging_bytes();
  }
  return stats;
}

}  // namespace offstep
