// The arithmetic of running clipping, for one backward. Pure.
#pragma once

#include <optional>
#include <span>

namespace offstep {

// One tensor's gradient: the sum of its squares, and the share of the total that it usually has.
struct NormPart {
  double squares, share;
};

// Scales each tensor as it arrives, by an estimate of the global norm: the squares seen so far,
// divided by those tensors' usual share. What is applied never exceeds kCap times the limit.
class RunningClip {
 public:
  static constexpr double kCap = 1.25;

  // A scale that was given before the tensor's squares were known, and the most that they can be.
  struct Advance {
    double scale, most_squares;
  };

  explicit RunningClip(double limit) : limit_(limit) {}

  // Gives nothing for a tensor that is not finite, nor for any after it.
  std::optional<double> scale_for(NormPart part);
  // Whether that scale could differ once the advances have been settled, because of the cap.
  bool could_reach_cap(NormPart part) const;

  // For a sum that is yet to be added up, whose norm is at most this. Declines if the tensor could
  // move the estimate much, or reach the cap. Every advance must be settled, in order.
  std::optional<Advance> advance_for(double most_norm);
  void settle(const Advance& advance, NormPart part);

  bool has_halted() const { return halted_; }

 private:
  double estimated_scale(NormPart next) const;
  double room() const;

  double limit_;
  NormPart seen_{0, 0};
  double applied_squares_ = 0;  // with each open advance at its most
  bool halted_ = false;
};

// Moves each tensor's usual share towards this step's. A share of 0 stands for no history.
void learn_shares(std::span<NormPart> parts);

}  // namespace offstep
