#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace offstep {

// Writes a timeline in Chrome's JSON format, which Perfetto opens. One thread at a time may use it.
class Trace {
 public:
  enum class Line { calls, waits, idle, to_host, to_device, workers };

  // One interval on a line of the timeline.
  struct Span {
    Line line;
    int number;  // of the GPU, or of the workers' node
    const char* name;
    double start_seconds, end_seconds;
    std::string_view tensor = {};  // the first, if it has several
    std::int64_t element_count = 0;
  };

  // If another engine is writing to `path`, or one of this process has, a number is added to the
  // name.
  explicit Trace(const std::string& path);
  ~Trace();
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  // A line does one thing at a time, so a span starts no earlier than the last one there ended.
  void add(Span span) noexcept;
  // Leaves a whole document in the file. If that fails it returns the reason, and tracing stops.
  std::string flush();

 private:
  // What has been written so far of one line.
  struct Track {
    int id;
    double free_at = 0;
    bool named = false;
  };

  std::string events();

  std::string path_;
  int descriptor_ = -1;
  std::int64_t written_bytes_ = 0;  // before the closing bracket
  bool stopped_ = false;
  std::map<std::pair<Line, int>, Track> tracks_;
  std::vector<std::pair<Span, std::string>> spans_;  // each with a copy of its tensor's name
};

}  // namespace offstep
