#include "lib/pipeline/pipeline.h"

#include <unistd.h>

#include <cstdlib>

#include "lib/base/error.h"
#include "lib/base/numbers.h"
#include "lib/host/limits.h"

namespace offstep {
namespace {

simd::Target target_from_environment() {
  const char* cap = std::getenv("OFFSTEP_SIMD");
  try {
    return simd::choose_target(cap != nullptr ? cap : "");
  } catch (const std::invalid_argument& error) {
    fail(Fault::invalid_argument, "OFFSTEP_SIMD: ", error.what());
  }
}

host::Topology own_part_of_machine(const Options& options) {
  host::Topology topology;
  const auto share = options.share ? options.share : host::share_from_launcher(topology);
  if (share) topology.keep_only(*share);
  return topology;
}

std::unique_ptr<Tensor> make_tensor(const TensorSpec& spec, const TensorLayout& layout,
                                    std::span<const std::shared_ptr<host::Slab>> slabs,
                                    Lane& lane) {
  auto tensor = std::make_unique<Tensor>();
  tensor->spec = spec;
  tensor->precision = layout.precision;
  tensor->lane = &lane;
  for (std::size_t array = 0; array < kArrayCount; ++array) {
    if (layout.precision.element_bytes[array] == 0) continue;
    const Placement& place = layout.arrays[array];
    tensor->arrays[array] = slabs[place.slab]->bytes().data() + place.offset;
  }
  tensor->pieces.reserve(layout.cuts.size());
  for (const Cut& cut : layout.cuts) tensor->pieces.push_back({cut, tensor.get()});
  tensor->block_squares.resize(divide_up(spec.element_count, simd::kNormElements));
  return tensor;
}

}  // namespace

Pipeline::Pipeline(const Options& options, device::Opener open_device)
    : options_(options),
      open_device_(std::move(open_device)),
      target_(target_from_environment()),
      topology_(own_part_of_machine(options)),
      pool_(topology_, options.threads) {}

Pipeline::~Pipeline() {
  progress_.quiesce();
}

std::vector<std::unique_ptr<Tensor>> Pipeline::allocate(std::span<const TensorSpec> specs) {
  if (const auto free = host::free_memory()) require_room(specs, options_, *free);
  // Not earlier, so that an optimizer that never trains leaves the file alone.
  if (!options_.trace_path.empty() && !progress_.traces())
    progress_.start_trace(options_.trace_path);
  std::map<int, std::vector<TensorSpec>> by_device;
  for (const TensorSpec& spec : specs) by_device[spec.device].push_back(spec);

  std::vector<std::unique_ptr<Tensor>> tensors;
  std::vector<Memory> taken;
  std::vector<int> new_lanes;
  for (const auto& [device, unused] : by_device) {
    if (!lanes_.contains(device)) new_lanes.push_back(device);
  }
  try {
    for (const auto& [device, on_device] : by_device) {
      taken.push_back(allocate_on_one_device(on_device, tensors));
    }
    std::size_t piece_count = 0;
    for (const auto& tensor : tensors) piece_count += tensor->pieces.size();
    schedule_.reserve(schedule_.capacity() + piece_count);
    memory_.reserve(memory_.size() + taken.size());
  } catch (...) {
    taken.clear();
    for (const int device : new_lanes) lanes_.erase(device);
    throw;
  }
  memory_before_ = memory_.size();
  for (Memory& memory : taken) memory_.push_back(std::move(memory));
  return tensors;
}

void Pipeline::undo_allocate() {
  memory_.resize(memory_before_);
}

Lane& Pipeline::lane_for(const TensorSpec& spec) {
  const int device = spec.device;
  if (const auto known = lanes_.find(device); known != lanes_.end()) return *known->second;
  std::unique_ptr<Link> link;
  if (choose_precision(spec, options_).streamed) {
    link = std::make_unique<Link>(open_device_(device), pool_, progress_);
  }
  auto lane =
      std::make_unique<Lane>(std::move(link), options_.bucket_bytes, target_, pool_, progress_);
  caller_streams_.try_emplace(device, nullptr);
  return *lanes_.emplace(device, std::move(lane)).first->second;
}

std::vector<int> Pipeline::node_threads(const Lane& lane, std::int64_t bytes) const {
  std::vector<NodeOffer> offers(pool_.node_count());
  for (int index = 0; index < pool_.node_count(); ++index) {
    const host::Node& node = pool_.node(index);
    offers[index] = {node.os_index, node.socket, pool_.threads_on(index), node.memory_bytes};
  }
  return choose_nodes(
      offers, lane.link() != nullptr ? lane.link()->device().numa_node() : std::nullopt, bytes);
}

// The order matters: map, bind, touch, and only then pin.
Pipeline::Memory Pipeline::allocate_on_one_device(std::span<const TensorSpec> specs,
                                                  std::vector<std::unique_ptr<Tensor>>& tensors) {
  Lane& lane = lane_for(specs.front());
  for (const TensorSpec& spec : specs) require_weights(spec, spec.weights);
  const Layout layout = plan_layout(
      specs, options_, node_threads(lane, lane.state_bytes + host_bytes_for(specs, options_)));
  const std::int64_t slot_bytes = staging_slot_bytes(specs, options_, lane.model_bytes);
  // Not at every call, since pinning is slow.
  if (slot_bytes > 0 && 2 * slot_bytes > 3 * lane.link()->slot_bytes())
    lane.link()->resize_staging(slot_bytes);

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

  const std::size_t first = tensors.size();
  for (std::size_t i = 0; i < specs.size(); ++i) {
    tensors.push_back(make_tensor(specs[i], layout.tensors[i], memory.slabs, lane));
    lane.make_room_for(*tensors.back());
  }
  for (std::size_t i = first; i < tensors.size(); ++i) launch(*tensors[i], nullptr);
  progress_.wait_all();

  if (Link* link = lane.link()) pin_for_copies(memory, *link, specs.front().device);
  return memory;
}

void Pipeline::pin_for_copies(Memory& memory, Link& link, int device) {
  const std::span<std::byte> copied = memory.slabs[kTransferSlab]->bytes();
  memory.pin = link.device().pin(copied);
  const std::int64_t wanted = std::ssize(copied) + link.staging_bytes();
  const std::int64_t pinned = memory.pin->bytes() + link.pinned_staging_bytes();
  if (pinned == wanted || device == kHost) return;
  options_.warn(text("cannot pin ", bytes_text(wanted - pinned), " of the ", bytes_text(wanted),
                     " of host memory that GPU ", device,
                     " copies, as happens under WSL2 and in some containers. ", bytes_text(pinned),
                     " is pinned; the rest goes through a small pinned buffer, which is slower"));
}

void Pipeline::launch(Tensor& tensor, void* caller_stream) {
  progress_.begin_pass(tensor);
  for (std::span<const Piece> rest = tensor.pieces; !rest.empty();) {
    rest = rest.subspan(tensor.lane->submit(rest, caller_stream));
  }
}

void Pipeline::launch(std::span<Tensor* const> tensors) {
  schedule_.clear();
  for (Tensor* tensor : tensors) {
    progress_.begin_pass(*tensor);
    schedule_.insert(schedule_.end(), tensor->pieces.begin(), tensor->pieces.end());
  }
  for (std::span<const Piece> rest = schedule_; !rest.empty();) {
    const Tensor& tensor = *rest.front().tensor;
    rest = rest.subspan(tensor.lane->submit(rest, caller_streams_.at(tensor.spec.device)));
  }
}

void Pipeline::launch(Batch& batch, void* caller_stream) {
  progress_.begin_batch(batch);
  for (std::span<const Piece> rest = batch.pieces; !rest.empty();) {
    rest = rest.subspan(rest.front().tensor->lane->submit(rest, caller_stream));
  }
}

void Pipeline::require_streams() {
  for (const auto& [device, lane] : lanes_) {
    if (Link* link = lane->link()) link->require_stream(caller_streams_.at(device));
  }
}

void Pipeline::require_on_device(const TensorSpec& tensor, const std::byte* memory,
                                 const char* what) {
  if (tensor.device == kHost || tensor.caller_bytes() == 0) return;
  if (const char* fault =
          lanes_.at(tensor.device)->link()->device().fault_in(memory, tensor.caller_bytes())) {
    fail(Fault::invalid_argument, "the ", what, " pointer of ", tensor.name, " should be on GPU ",
         tensor.device, ", but ", fault);
  }
}

void Pipeline::require_weights(const TensorSpec& tensor, const std::byte* weights) {
  require_on_device(tensor, weights, "weights");
  if (tensor.device == kHost && tensor.caller_bytes() > 0 &&
      !host::is_readable(weights, tensor.caller_bytes())) {
    fail(Fault::invalid_argument, "the weights of ", tensor.name,
         " are not all in host memory. If they are on a GPU, set the tensor's device");
  }
}

StateLease Pipeline::lease_state() const {
  StateLease lease;
  for (const Memory& memory : memory_) lease.push_back(memory.slabs[kStateSlab]);
  return lease;
}

void Pipeline::describe(Stats& stats) {
  stats.backend = !lanes_.empty() && lanes_.rbegin()->first != kHost ? "cuda" : "host";
  stats.simd_target = target_.name.data();
  stats.threads = pool_.thread_count();
  stats.numa_nodes = pool_.node_count();
  stats.bucket_bytes = options_.bucket_bytes;
  for (const Memory& memory : memory_) {
    for (const auto& slab : memory.slabs) stats.host_bytes += std::ssize(slab->bytes());
    if (memory.pin) stats.pinned_bytes += memory.pin->bytes();
  }
  for (const auto& [device, lane] : lanes_) {
    const Link* link = lane->link();
    if (link == nullptr) continue;
    stats.host_bytes += link->staging_bytes();
    stats.pinned_bytes += link->pinned_staging_bytes();
  }
  stats.traffic = progress_.traffic();
  stats.times = progress_.times();
}

}  // namespace offstep
