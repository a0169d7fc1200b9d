#include "lib/plan/running_clip.h"

#include <algorithm>
#include <cmath>

#include "lib/plan/hyperparameters.h"

namespace offstep {
namespace {

constexpr double kHistoryDecay = 0.8;
// A norm from the GPU is summed in fp32, so the cap is not used to its last digit.
constexpr double kUsableCap = RunningClip::kCap * 0.999;
// Rounding a sum to bf16 can lengthen it by 2^-7.
constexpr double kRoundingSlack = 1.01;
// Far below the largest float, so that no element of a sum that is given an advance overflows.
constexpr double kLargestAdvancedNorm = 1e30;
// Of the squares seen so far. Leaving such a tensor out for a while moves the scale very little.
constexpr double kLargestAdvancedShare = 0.25;

}  // namespace

double RunningClip::estimated_scale(NormPart next) const {
  const double squares = seen_.squares + next.squares;
  // A share that has all but decayed can make the estimate infinite too.
  if (squares == 0 || std::isinf(limit_)) return 1;
  return clip_scale(std::sqrt(squares / std::min(1.0, seen_.share + next.share)), limit_);
}

double RunningClip::room() const {
  return std::max(0.0, kUsableCap * limit_ * kUsableCap * limit_ - applied_squares_);
}

bool RunningClip::could_reach_cap(NormPart part) const {
  const double scale = estimated_scale(part);
  return scale * scale * part.squares > room();
}

std::optional<double> RunningClip::scale_for(NormPart part) {
  halted_ = halted_ || !std::isfinite(part.squares);
  if (halted_) return std::nullopt;
  const double scale =
      could_reach_cap(part) ? std::sqrt(room() / part.squares) : estimated_scale(part);
  seen_ = {seen_.squares + part.squares, seen_.share + part.share};
  applied_squares_ += scale * scale * part.squares;
  return scale;
}

std::optional<RunningClip::Advance> RunningClip::advance_for(double most_norm) {
  const Advance advance{estimated_scale({0, 0}), std::pow(kRoundingSlack * most_norm, 2)};
  const double most_applied = advance.scale * advance.scale * advance.most_squares;
  const bool is_small = most_norm < kLargestAdvancedNorm &&
                        advance.most_squares <= kLargestAdvancedShare * seen_.squares;
  if (halted_ || !is_small || most_applied > room()) return std::nullopt;
  applied_squares_ += most_applied;
  return advance;
}

void RunningClip::settle(const Advance& advance, NormPart part) {
  halted_ = halted_ || !std::isfinite(part.squares);  // the caller's norm was wrong
  if (halted_) return;
  seen_ = {seen_.squares + part.squares, seen_.share + part.share};
  applied_squares_ -= advance.scale * advance.scale * (advance.most_squares - part.squares);
}

void learn_shares(std::span<NormPart> parts) {
  double squares = 0;
  for (const NormPart& part : parts) squares += part.squares;
  if (!std::isnormal(squares)) return;
  double shares = 0;
  for (NormPart& part : parts) {
    const double now = part.squares / squares;
    part.share = part.share > 0 ? kHistoryDecay * part.share + (1 - kHistoryDecay) * now : now;
    shares += part.share;
  }
  for (NormPart& part : parts) part.share /= shares;  // new tensors have added theirs
}

}  // namespace offstep
