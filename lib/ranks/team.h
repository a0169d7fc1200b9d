// How ranks agree. Every collective call begins with a meeting, whose first message has one size
// whatever the call. So ranks that have parted ways get an error, not a mismatched collective.
#pragma once

#include <cstring>
#include <string>

#include "lib/base/error.h"
#include "lib/host/share.h"
#include "lib/ranks/channel.h"

namespace offstep::ranks {

enum class Call : std::uint64_t {
  create,
  add_tensors,
  backward,
  norm,
  step,
  save,
  load,
  agree,
  join,
  failed
};

// Bytes that a rank brings to a meeting.
using Note = std::string;

template <class Value>
void append(Note& note, const Value& value) {
  note.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class Value>
Value take(std::string_view& note) {
  if (note.size() < sizeof(Value)) fail(Fault::ranks, "a rank's message ends early");
  Value value;
  std::memcpy(&value, note.data(), sizeof value);
  note.remove_prefix(sizeof value);
  return value;
}

class Team {
 public:
  Team() = default;  // this process alone, which has no channel
  Team(std::unique_ptr<Transport> transport, const Setup& setup, const device::Opener& open)
      : channel_(std::make_unique<Channel>(std::move(transport), setup, open)) {}

  Channel& channel() const { return *channel_; }
  int rank() const { return channel_ ? channel_->place().rank : 0; }
  int size() const { return channel_ ? channel_->place().rank_count : 1; }

  // `prepare(Note&)` runs first. If it throws on any rank, or the calls differ, all ranks throw.
  // Ranks that come with Call::join take part in the others' call.
  template <class Prepare>
  void meet(Call call, Prepare prepare);

  // Of the last meeting.
  Call call() const { return headers_[leader_].call; }
  int leader() const { return leader_; }  // the first rank that has not joined
  bool has_joined(int rank) const { return headers_[rank].call == Call::join; }
  bool is_unanimous() const { return unanimous_; }
  std::string_view note_of(int rank) const;
  // For notes of text: throws, naming the first line that differs.
  void require_same_lines() const;

  // Every rank's values, end to end. For use after a meeting that fixed their number.
  std::span<const double> gather(std::span<const double> own);

  // Finds the ranks on this machine, and divides its cores between them.
  CoreShare share_machine();

 private:
  struct Header {
    Call call;
    std::uint64_t team, bytes, hash;
    bool operator==(const Header&) const = default;
  };

  void exchange(Call call);
  void require_one_call();
  void tell_of_failure(const std::exception& error);

  std::unique_ptr<Channel> channel_;
  Note note_, notes_;
  std::vector<Header> headers_;
  std::vector<double> values_;
  std::uint64_t id_ = 0;  // tells it from another optimizer's, on the same ranks
  int leader_ = 0;
  bool unanimous_ = true;
};

template <class Prepare>
void Team::meet(Call call, Prepare prepare) {
  note_.clear();
  try {
    prepare(note_);
  } catch (const std::exception& error) {
    tell_of_failure(error);
    throw;
  }
  exchange(call);
  require_one_call();
}

}  // namespace offstep::ranks
