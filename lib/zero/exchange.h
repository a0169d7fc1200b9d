// Moves sliced tensors between the ranks and through the pipeline, a parcel at a time.
#pragma once

#include "lib/engine/registry.h"
#include "lib/pipeline/pipeline.h"
#include "lib/ranks/channel.h"

namespace offstep::zero {

// A parcel, and this rank's pieces of it.
struct Shipment {
  Parcel parcel;
  PieceSet piece_set = {};
  // For the Reducer: the slot that it has, if any, and which of its segments are in there.
  int slot = -1;
  std::vector<bool> packed = {};
};

class Exchange {
 public:
  Exchange(ranks::Channel& channel, Pipeline& pipeline, const Registry& tensors,
           const Options& options);

  std::int64_t row_bytes() const { return row_bytes_; }
  std::vector<Shipment> plan(std::span<Tensor* const> tensors) const;

  // Copies a segment of every rank's slice of `whole` into a slot. Null stands for zeros.
  void pack(const Parcel& parcel, const Segment& segment, int slot, const std::byte* whole);
  // Starts this rank's pieces, on the gradients in `reduced` if that is not null.
  void launch(Shipment& shipment, const std::byte* reduced, void* caller_stream);

  // Carries out the tensors' planned pass, on their offers reduced over the ranks if `reduces`.
  // After an update, every rank has all the new weights.
  void run(std::span<Tensor* const> tensors, bool reduces, void* caller_stream);

  // Gives every rank the weights of rank 0. Each must hold the tensors whole.
  void broadcast(std::span<Tensor* const> tensors, void* caller_stream);

 private:
  template <class Visit>
  void for_each_row(const Parcel& parcel, const Segment& segment, Visit visit) const;
  void start_reducing(const Parcel& parcel, int slot);
  bool is_gathered_in_place(const Parcel& parcel) const;
  void start_gathering(const Parcel& parcel, int slot);
  void unpack(const Parcel& parcel, int slot, std::optional<int> but_for_rank);

  ranks::Channel& channel_;
  Pipeline& pipeline_;
  const Registry& tensors_;
  const Options& options_;
  std::int64_t row_bytes_;
  std::vector<Tensor*> planned_;  // those of the last run
  std::vector<Shipment> shipments_;
};

}  // namespace offstep::zero
