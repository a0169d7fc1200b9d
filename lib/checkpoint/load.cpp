// Each rank reads the chunks that hold its own elements, and checks them.
#include <algorithm>
#include <utility>

#include "lib/base/numbers.h"
#include "lib/checkpoint/convert.h"

namespace offstep::checkpoint {
namespace {

using ranks::Call;
using ranks::Payload;

template <class... Parts>
[[noreturn]] void refuse(const Path& path, const Parts&... cause) {
  fail(Fault::invalid_argument, "cannot load ", path.string(), ": ", cause...);
}

// For each tensor of the manifest, the one that takes its state.
std::vector<HeldTensor*> match(const Path& path, const Manifest& manifest, State& state,
                               bool allows_new_tensors) {
  const auto index_of = [](const HeldTensor& held) { return held.record.index; };
  std::vector<HeldTensor*> targets;
  for (const TensorRecord& saved : manifest.tensors) {
    const auto found = std::ranges::lower_bound(state.tensors, saved.index, {}, index_of);
    if (found == state.tensors.end() || found->record.index != saved.index) {
      refuse(path, "it has state for ", saved.name, ", which this optimizer does not have");
    }
    const TensorRecord& live = found->record;
    if (live.external != saved.external) {
      refuse(path, "it has the state of ", saved.external ? "another class than AdamW" : "AdamW",
             " for ", live.name, ", which this optimizer ",
             live.external ? "gives to another class" : "gives to AdamW");
    }
    if (live.shape != saved.shape || live.element_count != saved.element_count) {
      refuse(path, "it is another model's. It has ", saved.name, " as ", saved.shape, ", where ",
             live.name, " is ", live.shape);
    }
    if (live.group != saved.group || live.amsgrad != saved.amsgrad) {
      const auto setting = [](const TensorRecord& tensor) {
        return text("in group ", tensor.group, tensor.amsgrad ? " with" : " without", " amsgrad");
      };
      refuse(path, "it has ", live.name, " ", setting(saved), ", and this optimizer ",
             setting(live));
    }
    targets.push_back(&*found);
  }
  for (std::size_t at = 0; at < state.tensors.size() && !allows_new_tensors; ++at) {
    if (at < targets.size() && targets[at] == &state.tensors[at]) continue;
    refuse(path, "it has no state for ", state.tensors[at].record.name);
  }
  return targets;
}

// A run of a shard that goes to one array.
struct Transfer {
  Range in_file;
  std::byte* to;  // null if it needs converting: it is then only verified here

  std::int64_t end() const { return in_file.end(); }
};

// A remainder is in units of its weight's last place, and so means nothing to another type.
bool carries_over(const TensorRecord& saved, const TensorRecord& live, Array array) {
  return element_bytes(saved, array) > 0 && element_bytes(live, array) > 0 &&
         (array != kMaster || saved.format == live.format);
}

std::vector<Transfer> plan(const Manifest& manifest, std::size_t shard,
                           std::span<HeldTensor* const> targets) {
  std::vector<Transfer> transfers;
  for (const Entry& entry : entries_of(manifest.tensors, shard)) {
    const TensorRecord& saved = manifest.tensors[entry.tensor];
    const HeldTensor& held = *targets[entry.tensor];
    const Range common = overlap(saved.parts[shard], held.part);
    if (common.count == 0 || !carries_over(saved, held.record, entry.array)) continue;
    const std::int64_t start = manifest.shards[shard].header_bytes + entry.offset;
    const std::int64_t width = element_bytes(saved, entry.array);
    // int8's scales come last, so its part is taken whole.
    const Range in_file = is_coded(saved, entry.array)
                              ? Range{start, entry.bytes}
                              : Range{start + (common.first - saved.parts[shard].first) * width,
                                      common.count * width};
    transfers.push_back(
        {in_file, needs_converting(saved, held, entry.array)
                      ? nullptr
                      : held.arrays.at(entry.array) + (common.first - held.part.first) * width});
  }
  return transfers;
}

// Reads straight into the arrays, and returns the chunk's checksum.
std::uint64_t read_chunk(const File& file, Range chunk, std::span<const Transfer> transfers,
                         std::vector<std::byte>& scratch) {
  scratch.resize(chunk.count);
  std::vector<Bytes> parts;
  std::int64_t done = chunk.first;
  const auto in_scratch = [&](std::int64_t offset) {
    return scratch.data() + (offset - chunk.first);
  };
  const auto read_to = [&](std::int64_t end, std::byte* memory) {
    const std::span<std::byte> part(memory, end - done);
    file.read_at(std::exchange(done, end), part);
    parts.emplace_back(part);
  };
  auto transfer = std::ranges::upper_bound(transfers, chunk.first, {}, &Transfer::end);
  for (; transfer != transfers.end() && transfer->in_file.first < chunk.end(); ++transfer) {
    if (transfer->to == nullptr) continue;
    const Range part = overlap(chunk, transfer->in_file);
    read_to(part.first, in_scratch(done));
    read_to(part.end(), transfer->to + (part.first - transfer->in_file.first));
  }
  read_to(chunk.end(), in_scratch(done));
  return checksum_of_joined(parts);
}

enum class Reading { verify, apply };

void read_shard(const Path& path, const ShardRecord& shard, std::int64_t chunk_bytes,
                std::span<const Transfer> transfers, Reading pass, int threads) {
  if (!is_there(path)) refuse(path, "this shard is missing");
  const File file(path, File::read);
  if (file.size() != shard.bytes) {
    refuse(path, "it has ", file.size(), " bytes, where the manifest says ", shard.bytes);
  }
  std::vector<std::int64_t> chunks;
  const auto need = [&](Range range) {
    std::int64_t number =
        std::max(range.first / chunk_bytes, chunks.empty() ? 0 : chunks.back() + 1);
    for (; number * chunk_bytes < range.end(); ++number) chunks.push_back(number);
  };
  need({0, shard.header_bytes});
  for (const Transfer& transfer : transfers) need(transfer.in_file);

  in_parallel(threads, std::ssize(chunks), [&](std::int64_t task, std::vector<std::byte>& scratch) {
    const Range chunk = overlap(Range{chunks[task] * chunk_bytes, chunk_bytes}, {0, shard.bytes});
    const auto applied = transfers.first(pass == Reading::apply ? transfers.size() : 0);
    if (read_chunk(file, chunk, applied, scratch) != shard.checksums[chunks[task]]) {
      refuse(path, "its bytes from ", chunk.first, " to ", chunk.end(),
             " do not match their checksum. It is damaged, or of another checkpoint");
    }
  });
}

void read_shards(const Path& folder, const Manifest& manifest, std::span<HeldTensor* const> targets,
                 Reading pass, int threads) {
  for (std::size_t shard = 0; shard < manifest.shards.size(); ++shard) {
    const std::vector<Transfer> transfers = plan(manifest, shard, targets);
    if (transfers.empty()) continue;
    read_shard(folder / shard_name(manifest.generation, shard), manifest.shards[shard],
               manifest.chunk_bytes, transfers, pass, threads);
  }
  if (pass == Reading::apply) convert_moments(folder, manifest, targets, threads);
}

// Clears the arrays that `saved` does not fill; null fills none.
void clear_beside(const TensorRecord* saved, const HeldTensor& held) {
  for (const Array array : kSavedArrays) {
    if (saved != nullptr && carries_over(*saved, held.record, array)) continue;
    std::fill_n(held.arrays.at(array), array_bytes(held.record, array, held.part.count),
                fresh_byte(array));
  }
}

void adopt(const Manifest& manifest, std::span<HeldTensor* const> targets, State& state) {
  std::size_t next = 0;
  for (HeldTensor& held : state.tensors) {
    const bool is_saved = next < targets.size() && targets[next] == &held;
    const TensorRecord* saved = is_saved ? &manifest.tensors[next++] : nullptr;
    clear_beside(saved, held);
    state.has_dropped_ema |= is_saved && saved->has_ema && !held.record.has_ema;
    held.record.steps = is_saved ? saved->steps : 0;
    held.record.norm_share = is_saved ? saved->norm_share : 0;
  }
  for (const auto& [index, group] : manifest.groups) state.groups[index] = group;
}

}  // namespace

Manifest read_manifest(const Path& folder) {
  if (std::error_code unknown; is_regular_file(folder, unknown)) {
    fail(Fault::system, folder.string(),
         " is a file, but a checkpoint is a folder. What torch.save wrote goes to load_state_dict");
  }
  const Path path = folder / kManifestName;
  const File file(path, File::read);
  if (file.size() > kMostManifestBytes) {
    refuse(path, "it has ", bytes_text(file.size()), ", over the limit of ",
           bytes_text(kMostManifestBytes));
  }
  const std::string json = file.read_start(kMostManifestBytes);
  try {
    return parse_manifest(json);
  } catch (const Error& error) {
    refuse(path, error.what());
  }
}

void load(const Path& folder, State& state, bool allows_new_tensors, ranks::RankGroup& rank_group,
          int threads) {
  std::optional<File> lock;
  Manifest manifest;
  std::vector<HeldTensor*> targets;
  const bool is_fresh = std::ranges::all_of(
      state.tensors, [](const HeldTensor& held) { return held.record.steps == 0; });
  rank_group.sync_call(Call::load, [&](Payload& payload) {
    lock.emplace(folder, File::folder).lock(false);
    manifest = read_manifest(folder);
    targets = match(folder / kManifestName, manifest, state, allows_new_tensors);
    payload = text("the checkpoint of generation ", manifest.generation);
  });
  rank_group.require_same_lines();

  rank_group.sync_call(Call::load, [&](Payload&) {
    if (!is_fresh) read_shards(folder, manifest, targets, Reading::verify, threads);
  });
  try {
    rank_group.sync_call(Call::load, [&](Payload&) {
      read_shards(folder, manifest, targets, Reading::apply, threads);
    });
  } catch (const std::exception& error) {
    if (!is_fresh) throw StateLost(Fault::system, error.what());
    for (const HeldTensor& held : state.tensors) clear_beside(nullptr, held);
    throw;
  }
  adopt(manifest, targets, state);
}

}  // namespace offstep::checkpoint
