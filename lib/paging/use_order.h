#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <span>
#include <unordered_map>
#include <vector>

namespace offstep::paging {

// Foresees the uses of weights. It logs them, and keeps a cursor at the place in the log that the
// present is repeating. Forward, recomputation and backward need no telling apart. Pure.
class UseOrder {
 public:
  static constexpr int kEndOfPass = -1;
  static constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();

  // A run of uses of one weight, or the end of a pass.
  struct Entry {
    int index;
    bool repeats = false;
  };

  // Until the first use, the weights are expected in the order in which they are given here.
  void expect(int index);
  void note(int index);

  std::span<const Entry> upcoming() const { return std::span(log_).subspan(cursor_); }
  // 0 for a weight that is in the middle of a run. Otherwise 1 more than its place in upcoming().
  std::size_t distance(int index) const;
  std::size_t logged_count() const { return log_.size(); }

 private:
  std::size_t place_after(int index) const;
  void append(Entry entry);
  void remember(std::size_t place);
  void forget_older_half();

  std::vector<Entry> log_;
  std::size_t cursor_ = 0, pass_start_ = 0;
  bool has_begun_ = false;
  bool is_in_run_ = false;  // the last weight will probably be used again at once
  std::unordered_map<int, std::vector<std::size_t>> places_;
  std::map<std::pair<int, int>, std::size_t> latest_pairs_;  // the place of the second
};

}  // namespace offstep::paging
