#include "lib/pipeline/trace.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <mutex>
#include <set>
#include <system_error>
#include <utility>

#include "lib/base/error.h"
#include "lib/base/signals.h"

namespace offstep {
namespace {

constexpr std::string_view kClosing = "\n]\n";

std::string last_reason() {
  return std::generic_category().message(errno);
}

std::string numbered(std::filesystem::path path, int number) {
  if (number == 0) return path;
  return path.replace_filename(text(path.stem().string(), '-', number, path.extension().string()));
}

// The files that this process has traced to. A later engine must not erase an earlier one's.
std::mutex used_mutex;
std::set<std::filesystem::path> used_paths;

// Names may be in any encoding, and the file must be UTF-8.
std::string plain(std::string name) {
  for (char& letter : name) {
    const auto code = static_cast<unsigned char>(letter);
    if (code < ' ' || code > '~' || code == '"' || code == '\\') letter = '_';
  }
  return name;
}

std::string name_of(Trace::Line line, int number) {
  constexpr std::array kNames = {
      "calls", "waits", "idle", "copies to the host", "copies to the device", "workers of node "};
  const char* name = kNames.at(static_cast<std::size_t>(line));
  if (line == Trace::Line::workers) return text(name, number);
  return line >= Trace::Line::to_host && number >= 0 ? text(name, ", GPU ", number) : name;
}

bool write_at(int descriptor, std::int64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor, bytes.data(), bytes.size(), offset);
    if (count <= 0) return false;
    bytes.remove_prefix(count);
    offset += count;
  }
  return true;
}

}  // namespace

Trace::Trace(const std::string& path) {
  const std::lock_guard lock(used_mutex);
  for (int number = 0; descriptor_ < 0; ++number) {
    path_ = numbered(path, number);
    if (used_paths.contains(std::filesystem::absolute(path_))) continue;
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
    if (descriptor_ < 0)
      fail(Fault::system, "cannot write a trace to ", path_, ": ", last_reason());
    if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      close(std::exchange(descriptor_, -1));
    }
  }
  if (ftruncate(descriptor_, 0) != 0) {
    close(descriptor_);
    fail(Fault::system, "cannot write a trace to ", path_, ": it is not a regular file");
  }
  used_paths.insert(std::filesystem::absolute(path_));
}

Trace::~Trace() {
  try {
    flush();
  } catch (const std::exception&) {  // the file is whole without the last spans
  }
  flock(descriptor_, LOCK_UN);  // a forked child would keep it
  close(descriptor_);
}

void Trace::add(Span span) noexcept {
  if (stopped_) return;
  try {
    const int id = static_cast<int>(tracks_.size()) + 1;
    Track& track = tracks_.try_emplace({span.line, span.number}, Track{id}).first->second;
    span.start_seconds = std::max(span.start_seconds, track.free_at);
    track.free_at = span.end_seconds = std::max(span.end_seconds, span.start_seconds);
    spans_.emplace_back(span, span.tensor);
  } catch (const std::bad_alloc&) {  // a gap in the timeline must not stop a step
  }
}

std::string Trace::events() {
  const std::string opening = text("{\"pid\":", getpid());
  const auto nanoseconds = [](double seconds) { return static_cast<std::int64_t>(seconds * 1e9); };
  const auto microseconds = [](std::int64_t time) {
    return text(time / 1000, '.', std::setfill('0'), std::setw(3), time % 1000);
  };
  std::string json;
  if (written_bytes_ == 0) {
    json = text("[\n", opening, R"(,"ph":"M","name":"process_name","args":{"name":"offstep"}})");
  }
  for (const auto& [span, tensor] : spans_) {
    Track& track = tracks_.at({span.line, span.number});
    const std::string start = text(",\n", opening, ",\"tid\":", track.id);
    if (!std::exchange(track.named, true)) {
      json += text(start, R"(,"ph":"M","name":"thread_name","args":{"name":")",
                   name_of(span.line, span.number), "\"}}");
    }
    const std::int64_t began = nanoseconds(span.start_seconds);
    json += text(start, R"(,"ph":"X","name":")", span.name, R"(","ts":)", microseconds(began),
                 ",\"dur\":", microseconds(nanoseconds(span.end_seconds) - began));
    if (!tensor.empty()) {
      json += text(R"(,"args":{"tensor":")", plain(tensor), R"(","elements":)", span.element_count,
                   '}');
    }
    json += '}';
  }
  spans_.clear();
  return json;
}

std::string Trace::flush() {
  if (stopped_) return "";
  std::string json;
  try {
    json = events().append(kClosing);
  } catch (const std::bad_alloc&) {  // the step has been taken, and must not seem to have failed
    stopped_ = true;
    return text("the trace in ", path_, " ends here: out of host memory");
  }
  const DropFileSizeSignal dropped;
  if (write_at(descriptor_, written_bytes_, json)) {
    written_bytes_ += std::ssize(json) - std::ssize(kClosing);
    return "";
  }
  stopped_ = true;
  const std::string reason = last_reason();
  if (ftruncate(descriptor_, written_bytes_) == 0 && written_bytes_ > 0)
    write_at(descriptor_, written_bytes_, kClosing);
  return text("the trace in ", path_, " ends here: ", reason);
}

}  // namespace offstep
