// Every rank writes its shard under a new name. Renaming the manifest then commits them all, so
// whatever happens, the folder holds either the last checkpoint or this one.
#include <algorithm>
#include <random>

#include "lib/base/numbers.h"
#include "lib/checkpoint/checkpoint.h"

namespace offstep::checkpoint {
namespace {

namespace fs = std::filesystem;
using ranks::Call;
using ranks::Payload;

constexpr std::int64_t kEnoughToRecognise = 64;

// Of the ranks that hold the same elements, the first writes them.
std::vector<TensorRecord> divide(const State& state, ranks::RankGroup& rank_group) {
  rank_group.sync_call(Call::save, [&](Payload& payload) {
    for (const HeldTensor& held : state.tensors) ranks::append(payload, held.part);
  });
  std::vector<TensorRecord> records;
  for (const HeldTensor& held : state.tensors) records.push_back(held.record);
  for (int rank = 0; rank < rank_group.size(); ++rank) {
    std::string_view payload = rank_group.payload_of(rank);
    for (TensorRecord& record : records) record.parts.push_back(ranks::take<Range>(payload));
  }
  for (TensorRecord& record : records) {
    const std::vector<int> holders = first_holders(record.parts, record.element_count);
    for (int rank = 0; rank < rank_group.size(); ++rank) {
      if (holders.at(rank) != rank) record.parts[rank] = {};
    }
  }
  return records;
}

// Bytes in memory, and where they go in a file.
struct Extent {
  std::int64_t offset;
  Bytes bytes;
  std::int64_t end() const { return offset + std::ssize(bytes); }
};

ShardRecord write_shard(const Path& folder, const Manifest& manifest, const State& state, int rank,
                        int threads) {
  const std::vector<Entry> entries = entries_of(manifest.tensors, rank);
  if (entries.empty()) return {};
  const std::string header = header_of(manifest, rank, entries);
  ShardRecord shard{std::ssize(header), std::ssize(header) + data_bytes(entries)};
  shard.checksums.resize(divide_up(shard.bytes, manifest.chunk_bytes));
  std::vector<Extent> extents = {{0, std::as_bytes(std::span(header))}};
  for (const Entry& entry : entries) {
    extents.push_back({shard.header_bytes + entry.offset,
                       Bytes(state.tensors[entry.tensor].arrays.at(entry.array), entry.bytes)});
  }

  const File file(folder / shard_name(manifest.generation, rank), File::create);
  file.write_at(0, extents[0].bytes.first(kEnoughToRecognise));  // so that a leftover is known
  in_parallel(threads, std::ssize(shard.checksums), [&](std::int64_t number, auto&) {
    const Range chunk{number * manifest.chunk_bytes, manifest.chunk_bytes};
    std::vector<Bytes> parts;
    auto extent = std::ranges::upper_bound(extents, chunk.first, {}, &Extent::end);
    for (; extent != extents.end() && extent->offset < chunk.end(); ++extent) {
      const Range part = overlap(chunk, {extent->offset, std::ssize(extent->bytes)});
      parts.push_back(extent->bytes.subspan(part.first - extent->offset, part.count));
      file.write_at(part.first, parts.back());
    }
    file.start_flushing(chunk.first, chunk.count);
    shard.checksums[number] = checksum_of_joined(parts);
  });
  file.sync();
  return shard;
}

// Rank 0's hold on the folder during a save. Only it knows of the commit, so only it deletes.
class Draft {
 public:
  explicit Draft(const Path& folder)
      : path_(folder), folder_(made(folder), File::folder), is_alone_(folder_.lock(true)) {
    const Path manifest = folder / kManifestName;
    if (is_there(manifest)) {
      const std::string start = File(manifest, File::read).read_start(kEnoughToRecognise);
      if (!starts_like_manifest(start)) {
        fail(Fault::invalid_argument, "cannot save to ", folder.string(), ": its ", kManifestName,
             " is not an offstep checkpoint's, and would be overwritten. Choose another folder");
      }
    }
    drop_leftovers();
    std::random_device entropy;
    generation_ = hex(std::uint64_t{entropy()} << 32 | entropy());
    const File created(folder / draft_name(generation_), File::create);
  }

  ~Draft() {
    remove_if([&](const std::string& found, const Path& file) {
      if (found == generation_) return !committed_;
      return durable_ && (found == replaced_ || is_abandoned(file));
    });
  }

  const std::string& generation() const { return generation_; }

  void commit(const Manifest& manifest) {
    for (std::size_t shard = 0; shard < manifest.shards.size(); ++shard) {
      const std::int64_t bytes = manifest.shards[shard].bytes;
      const Path path = path_ / shard_name(generation_, shard);
      if (bytes > 0 && File(path, File::read).size() != bytes) {
        fail(Fault::system, "rank 0 does not see ", path.string(), " as rank ", shard, " wrote it");
      }
    }
    const std::string json = to_json(manifest);
    if (std::ssize(json) > kMostManifestBytes) {
      fail(Fault::invalid_argument, "the manifest would take ", bytes_text(std::ssize(json)),
           ", over the limit of ", bytes_text(kMostManifestBytes));
    }
    const Path draft = path_ / draft_name(generation_);
    {
      const File file(draft, File::rewrite);
      // A limit on file sizes raises a signal, which on the caller's thread would end the process.
      in_parallel(1, 1, [&](auto, auto&) { file.write_at(0, std::as_bytes(std::span(json))); });
      file.sync();
    }
    folder_.sync();
    replaced_ = live_generation();
    std::error_code error;
    fs::rename(draft, path_ / kManifestName, error);
    if (error) fail(Fault::system, "cannot rename ", draft.string(), ": ", error.message());
    committed_ = true;
    folder_.sync();
    durable_ = true;
  }

 private:
  static const Path& made(const Path& folder) {
    make_folders(folder);
    return folder;
  }

  // Empty if there is no checkpoint, and none at all if its manifest cannot be read.
  std::optional<std::string> live_generation() const {
    try {
      return is_there(path_ / kManifestName) ? read_manifest(path_).generation : "";
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  // Without a lock that binds all, a recent file may be another process's save in progress.
  bool is_abandoned(const Path& file) const {
    return is_alone_ ||
           fs::last_write_time(file) < fs::file_time_type::clock::now() - std::chrono::hours(24);
  }

  // Saves that were killed may have filled the disk.
  void drop_leftovers() const {
    const std::optional<std::string> live = live_generation();
    remove_if([&](const std::string& found, const Path& file) {
      return live && found != *live && is_abandoned(file);
    });
  }

  // What cannot be removed costs only space, and the next save tries again.
  template <class Unwanted>
  void remove_if(Unwanted unwanted) const noexcept {
    std::error_code error;
    for (fs::directory_iterator it(path_, error), end; !error && it != end; it.increment(error)) {
      try {
        const std::string name = it->path().filename().string();
        if (!generation_of(name, "") || it->is_symlink()) continue;
        const auto found =
            generation_of(name, File(*it, File::read).read_start(kEnoughToRecognise));
        if (found && unwanted(*found, *it)) fs::remove(*it);
      } catch (const std::exception&) {
        continue;
      }
    }
  }

  Path path_;
  File folder_;
  bool is_alone_;
  std::string generation_;
  std::optional<std::string> replaced_;
  bool committed_ = false, durable_ = false;
};

}  // namespace

void save(const Path& folder, const State& state, const std::string& notes,
          ranks::RankGroup& rank_group, int threads) {
  rank_group.sync_call(Call::save, [&](Payload& payload) {
    require_utf8(notes);
    for (const HeldTensor& held : state.tensors) {
      require_utf8(held.record.shape);
      payload += text(held.record.steps, " steps for ", held.record.name, '\n');
    }
  });
  rank_group.require_same_lines();
  Manifest manifest{.generation = {},
                    .groups = state.groups,
                    .tensors = divide(state, rank_group),
                    .notes = notes};

  std::optional<Draft> draft;
  rank_group.sync_call(Call::save, [&](Payload& payload) {
    if (rank_group.rank() == 0) payload = draft.emplace(folder).generation();
  });
  manifest.generation = rank_group.payload_of(0);
  rank_group.sync_call(Call::save, [&](Payload&) {
    std::error_code unused;
    if (exists(folder / draft_name(manifest.generation), unused)) return;
    fail(Fault::invalid_argument, "rank ", rank_group.rank(), " does not see in ", folder.string(),
         " what rank 0 has put there. All ranks must save to one folder, on a shared filesystem");
  });

  rank_group.sync_call(Call::save, [&](Payload& payload) {
    const ShardRecord shard = write_shard(folder, manifest, state, rank_group.rank(), threads);
    ranks::append(payload, shard.header_bytes);
    ranks::append(payload, shard.bytes);
    for (const std::uint64_t checksum : shard.checksums) ranks::append(payload, checksum);
  });
  for (int rank = 0; rank < rank_group.size() && draft; ++rank) {
    std::string_view payload = rank_group.payload_of(rank);
    ShardRecord& shard = manifest.shards.emplace_back();
    shard.header_bytes = ranks::take<std::int64_t>(payload);
    shard.bytes = ranks::take<std::int64_t>(payload);
    while (!payload.empty()) shard.checksums.push_back(ranks::take<std::uint64_t>(payload));
  }
  rank_group.sync_call(Call::save, [&](Payload&) {
    if (draft) draft->commit(manifest);
    draft.reset();
  });
}

}  // namespace offstep::checkpoint
