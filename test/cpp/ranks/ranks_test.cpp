// Ranks through the C API. Their gradients add up exactly, so they must give one process's bits.
#include <array>
#include <cmath>
#include <utility>

#include "test/cpp/support/world.h"

using namespace reference;

namespace {

// A rank's trainer, which starts from weights of its own.
struct RankTrainer : Trainer {
  RankTrainer(const Setup& setup, const offstep_ranks& ranks)
      : Trainer(setup, false), ranks(ranks) {
    for (int i = 0; i < count() && ranks.rank > 0; ++i) caller.write(weights[i], gradient(i, 99));
    OK(open());
  }

  Bytes own(int tensor, int round) const {
    const Bytes whole = gradient(tensor, round);
    return ranks.reduce_gradients != 0 ? share_of(whole, setup.format, ranks) : whole;
  }

  void own_backward(int round) {
    caller.stall(2000);
    for (int i = count() - 1; i >= 0; --i) OK(give(i, own(i, round)));
    OK(offstep_end_backward(optimizer));
  }

  const offstep_ranks& ranks;
};

struct Outcome {
  Snapshot snapshot;
  double norm;
};

template <class Backward>
Outcome two_steps(Trainer& trainer, bool measures, Backward backward) {
  trainer.options.measure_norm = measures ? 1 : 0;
  const int micro_batches = trainer.setup.mode == Mode::offloaded ? 2 : 1;
  for (int round = 0; round < 2 * micro_batches; ++round) {
    backward(round);
    if ((round + 1) % micro_batches == 0) OK(trainer.step());
  }
  return {trainer.snapshot(), trainer.stats().grad_norm};
}

void require_bits_of_one_process(const Setup& like, int world_size, bool reduces, bool measures) {
  Setup alone = like;
  alone.route = kInPlace;
  Trainer single(alone);
  single.options.gradient_scale = reduces ? 1.0 / world_size : 1;
  const Outcome expected = two_steps(single, measures, [&](int round) { single.backward(round); });

  std::vector<Snapshot> parts(world_size);
  on_ranks(like, world_size, [&](const Setup& setup, offstep_ranks& ranks) {
    ranks.reduce_gradients = reduces ? 1 : 0;
    RankTrainer trainer(setup, ranks);
    const Outcome found =
        two_steps(trainer, measures, [&](int round) { trainer.own_backward(round); });
    CHECK(found.norm == doctest::Approx(expected.norm).epsilon(1e-6));
    parts[ranks.rank] = found.snapshot;
  });
  CHECK((joined(parts) == expected.snapshot));
}

// Enough comm buckets that every slot is used again.
const std::vector<std::int64_t> kSizes = {1, 330001, 0, 2, 130};

}  // namespace

TEST_SUITE_BEGIN("ranks");

TEST_CASE("ZeRO-1 gives the bits of one process, whoever reduces the gradients") {
  for (const Route& route : kRoutes) {
    INFO(route.name);
    const Setup setup{.route = route, .bucket_bytes = 1, .sizes = kSizes};
    for (const int size : world_sizes(route))
      require_bits_of_one_process(setup, size, true, size == 2);
    require_bits_of_one_process({.route = route}, world_sizes(route).back(), true, true);
    require_bits_of_one_process({.route = route}, world_sizes(route).back(), false, false);
  }
}

TEST_CASE("large tensors in host memory are gathered in place, with the same bits") {
  require_bits_of_one_process({.bucket_bytes = 3 << 20, .sizes = {2'500'001, 5}}, 3, true, false);
}

TEST_CASE("ZeRO-2 gives the bits of one process, with accumulation") {
  for (const Route& route : kRoutes) {
    INFO(route.name);
    const Setup setup{.route = route, .mode = Mode::offloaded, .bucket_bytes = 1, .sizes = kSizes};
    require_bits_of_one_process(setup, world_sizes(route).back(), true, true);
  }
}

TEST_CASE("the scale of a reduction changes no bit of bf16 or fp32") {
  for (const Format format : {Format::bf16, Format::fp32}) {
    const Setup setup{
        .route = kGpu, .mode = Mode::offloaded, .format = format, .master_weights = true};
    require_bits_of_one_process(setup, gpu_count(), true, true);
  }
}

TEST_CASE("one buffer can serve every layer's gradient") {
  for (const Route& route : {kInPlace, kGpu}) {
    const Setup like{
        .route = route, .mode = Mode::offloaded, .sizes = std::vector<std::int64_t>(9, 7001)};
    const int size = world_sizes(route).back();
    Trainer single({.mode = like.mode, .sizes = like.sizes});
    single.options.gradient_scale = 1.0 / size;
    single.train(3);

    std::vector<Snapshot> parts(size);
    on_ranks(like, size, [&](const Setup& setup, offstep_ranks& ranks) {
      RankTrainer trainer(setup, ranks);
      std::byte* buffer = trainer.gradients[0];
      for (int round = 0; round < 3; ++round) {
        for (int i = trainer.count() - 1; i >= 0; --i) {
          OK(offstep_before_gradient_write(trainer.optimizer, (i + 1) % trainer.count()));
          trainer.caller.write(buffer, trainer.own(i, round));
          OK(offstep_gradient_ready(trainer.optimizer, i, buffer, trainer.caller.stream()));
        }
        OK(trainer.step());
      }
      parts[ranks.rank] = trainer.snapshot();
    });
    CHECK((joined(parts) == single.snapshot()));
  }
}

TEST_CASE("shards, copies and sliced tensors each count once in the norm") {
  for (const Route& route : {kStreamed, kGpu}) {
    const int size = world_sizes(route).back();
    const Setup like{.route = route, .sizes = {30001, 500, 9000}};
    Trainer single({.sizes = like.sizes});
    single.options.measure_norm = 1;
    single.train(1);
    const Snapshot expected = single.snapshot();

    on_ranks(like, size, [&](Setup setup, offstep_ranks& ranks) {
      ranks.reduce_gradients = 0;
      const std::vector<std::int64_t> sizes = std::exchange(setup.sizes, {});
      const Trainer empty(setup);
      Trainer model({.route = setup.route, .sizes = sizes}, false);
      std::array tensors = {model.describe(0), model.describe(1), model.describe(2)};
      tensors[1].total_elements = 500;
      // Rank 0 has most of the first tensor, and the others each a copy of the rest.
      const std::int64_t first = ranks.rank == 0 ? 0 : 29000;
      tensors[0].total_elements = 30001;
      tensors[0].first_element = first;
      tensors[0].element_count = ranks.rank == 0 && size > 1 ? 29000 : 30001 - first;
      tensors[0].weights = model.weights[0] + 2 * first;
      OK(offstep_set_stream(empty.optimizer, setup.route.device, model.caller.stream()));
      OK(offstep_add_tensors(empty.optimizer, tensors.data(), 3));

      for (int i = 0; i < 3; ++i) model.caller.write(model.gradients[i], model.gradient(i, 0));
      const std::array<const void*, 3> gradients = {model.gradients[0] + 2 * first,
                                                    model.gradients[1], model.gradients[2]};
      auto options = initialised(offstep_step_options_init);
      options.gradients = gradients.data();
      options.gradient_count = 3;
      options.measure_norm = 1;
      OK(offstep_step(empty.optimizer, &options));
      CHECK(empty.stats().grad_norm == doctest::Approx(single.stats().grad_norm).epsilon(1e-6));
      const auto shard = expected.weights[0].begin() + 2 * first;
      const std::int64_t bytes = 2 * tensors[0].element_count;
      CHECK(
          (model.caller.read(model.weights[0] + 2 * first, bytes) == Bytes(shard, shard + bytes)));
      for (const int i : {1, 2}) {
        CHECK((model.caller.read(model.weights[i], model.bytes(i)) == expected.weights[i]));
      }
    });
  }
}

TEST_CASE("shards accumulate and step in backward, with the bits and the norm of one process") {
  // The second step has only sums, so it can be clipped.
  const auto train = [](Trainer& trainer) {
    trainer.options.measure_norm = 1;
    trainer.accumulate(1);
    trainer.train(1);
    const double norm = trainer.stats().grad_norm;
    trainer.accumulate(2);
    trainer.options.max_grad_norm = 1;
    OK(trainer.step());
    return norm;
  };
  Trainer single(ring_model(kInPlace));
  const double expected_norm = train(single);
  const Snapshot expected = single.snapshot();
  for (const Route& route : {kStreamed, kGpu}) {
    on_ranks(ring_model(route), world_sizes(route).back(), [&](Setup setup, offstep_ranks&) {
      Trainer model(setup, false);
      setup.sizes.clear();
      Trainer empty(setup);
      std::swap(model.optimizer, empty.optimizer);
      OK(offstep_set_stream(model.optimizer, route.device, model.caller.stream()));
      std::vector<offstep_tensor> tensors;
      for (int i = 0; i < model.count(); ++i)
        tensors.emplace_back(model.describe(i)).total_elements = model.setup.sizes[i];
      OK(offstep_add_tensors(model.optimizer, tensors.data(), tensors.size()));
      CHECK(train(model) == expected_norm);
      CHECK((model.snapshot() == expected));
      std::swap(model.optimizer, empty.optimizer);  // whose list of warnings it writes to
    });
  }
}

TEST_CASE("a rank that has joined follows the others' backward, clipping and learning rate") {
  for (const Mode mode : {Mode::at_step, Mode::offloaded}) {
    auto group = initialised(offstep_group_init);
    group.lr = 0.25;
    const auto train = [&](Trainer& trainer) {
      OK(offstep_set_group(trainer.optimizer, 0, &group));
      trainer.options.max_grad_norm = 1e30;
      trainer.train(2);
    };
    Trainer single({.mode = mode});
    train(single);

    std::vector<Snapshot> parts(gpu_count());
    on_ranks({.route = kGpu, .mode = mode}, gpu_count(),
             [&](const Setup& setup, offstep_ranks& ranks) {
               RankTrainer trainer(setup, ranks);
               const bool has_batches = ranks.rank == ranks.world_size - 1;
               if (has_batches) train(trainer);
               int steps = 0;
               for (std::int32_t followed = -1; followed != OFFSTEP_ALL_JOINED;) {
                 OK(offstep_join(trainer.optimizer, 1, &followed));
                 steps += followed == OFFSTEP_FOLLOWED_STEP ? 1 : 0;
               }
               CHECK(steps == (has_batches ? 0 : 2));
               parts[ranks.rank] = trainer.snapshot();
             });
    CHECK((joined(parts) == single.snapshot()));
  }
}

TEST_CASE("a call that one rank refuses fails on all, and changes nothing") {
  on_ranks({}, 2, [&](const Setup& setup, offstep_ranks& ranks) {
    RankTrainer trainer(setup, ranks);
    const Snapshot before = trainer.snapshot();
    trainer.own_backward(0);
    if (ranks.rank == 1) trainer.given[1] = trainer.weights[1];
    REFUSED(trainer.step(), OFFSTEP_INVALID_ARGUMENT,
            ranks.rank == 1 ? "overlaps the weights" : "rank 1 failed: the gradient of tensor 1");
    trainer.options.overlap = 1;
    REFUSED(trainer.step(), OFFSTEP_INVALID_ARGUMENT, "cannot overlap forward");
    trainer.options.overlap = 0;

    offstep_tensor extra = trainer.describe(1);
    extra.index = 50;
    extra.weights = trainer.caller.allocate(trainer.bytes(1));
    extra.element_count = 10 + ranks.rank;
    REFUSED(offstep_add_tensors(trainer.optimizer, &extra, 1), OFFSTEP_INVALID_ARGUMENT,
            "where rank 1 has tensor 50 as tensor 50 ([11]");
    extra.total_elements = 22;
    extra.first_element = 11 * std::int64_t{ranks.rank};
    REFUSED(offstep_add_tensors(trainer.optimizer, &extra, 1), OFFSTEP_INVALID_ARGUMENT, "a gap");
    extra.first_element = 13;
    REFUSED(offstep_add_tensors(trainer.optimizer, &extra, 1), OFFSTEP_INVALID_ARGUMENT,
            "cannot hold");
    CHECK((trainer.snapshot() == before));

    OK(offstep_set_step_count(trainer.optimizer, 3, ranks.rank));
    REFUSED(trainer.step(), OFFSTEP_INVALID_ARGUMENT,
            "step count of tensor 3: rank 0 has 0, and rank 1 has 1");
    OK(offstep_set_step_count(trainer.optimizer, 3, 0));
    trainer.train(1);
  });
}

TEST_CASE("ranks that cannot work are refused by name") {
  auto ranks = initialised(offstep_ranks_init);
  Trainer trainer({.ranks = &ranks}, false);
  REFUSED(trainer.open(), OFFSTEP_INVALID_ARGUMENT, "exactly one of");
  const offstep_nccl_id id{};
  ranks.nccl_id = &id;
  REFUSED(trainer.open(), OFFSTEP_INVALID_ARGUMENT, "NCCL needs this rank's GPU");
  ranks.device = 0;
  REFUSED(trainer.open(), OFFSTEP_INVALID_ARGUMENT, "no rank 0 in a world_size of 0");
  ranks.timeout_seconds = NAN;
  REFUSED(trainer.open(), OFFSTEP_INVALID_ARGUMENT, "timeout_seconds");

  const Trainer alone({});
  offstep_tensor shard = trainer.describe(1);
  shard.total_elements = 2 * shard.element_count;
  REFUSED(offstep_add_tensors(alone.optimizer, &shard, 1), OFFSTEP_INVALID_ARGUMENT,
          "config.ranks");
  on_ranks({.mode = Mode::in_backward}, 2, [&](const Setup& setup, offstep_ranks&) {
    REFUSED(Trainer(setup, false).open(), OFFSTEP_INVALID_ARGUMENT, "step_in_backward cannot step");
  });
  on_ranks(clipped_model(kInPlace, false), 2, [&](const Setup& setup, offstep_ranks&) {
    REFUSED(Trainer(setup, false).open(), OFFSTEP_INVALID_ARGUMENT, "in one process only");
  });
}

TEST_CASE("a rank that never comes is an error within the timeout") {
  on_ranks({}, 2, [&](const Setup& setup, offstep_ranks& ranks) {
    ranks.timeout_seconds = 0.05;
    if (ranks.rank == 0) REFUSED(Trainer(setup, false).open(), OFFSTEP_RANK_ERROR, "waited 0.05 s");
  });
}

TEST_SUITE_END();
