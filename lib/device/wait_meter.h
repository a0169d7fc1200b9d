#pragma once

#include <array>
#include <optional>

namespace offstep::device {

// What the caller's thread was waiting for.
enum class Holdup { workers, link, collectives };

// Adds up how long the caller's streams stand idle while its thread waits inside offstep. Their
// own work, which may still be running when a wait begins, does not count. For that thread alone.
class WaitMeter {
 public:
  // How often a waiting thread should call poll(), until that returns true.
  static constexpr double kPollSeconds = 250e-6;

  // What the meter needs from its owner. None of these may throw.
  class Owner {
   public:
    virtual void mark_streams() = 0;
    virtual bool have_streams_reached_marks() = 0;
    virtual void note_idle(Holdup holdup, double start_seconds, double end_seconds) = 0;

   protected:
    ~Owner() = default;
  };

  // The idle time of one iteration.
  struct Totals {
    std::array<double, 3> seconds{};  // by Holdup
    double iteration_seconds = 0;

    double waited_seconds() const { return seconds[0] + seconds[1] + seconds[2]; }
    // Nothing, if the wait was too short to matter.
    std::optional<Holdup> longest() const;
  };

  // Until this is called, the meter does nothing, and poll() is true.
  void start(Owner& owner);

  // These bracket one wait. poll() says whether the streams have run dry.
  void begin();
  bool poll();
  void end(Holdup holdup);

  void end_iteration();
  const Totals& last_iteration() const { return last_; }

 private:
  Owner* owner_ = nullptr;
  double polled_at_ = 0, iteration_start_ = 0;
  std::optional<double> idle_since_;
  Totals open_, last_;
};

}  // namespace offstep::device
