// Saving and loading through the C API.
#include "test/cpp/support/folder.h"
#include "test/cpp/support/world.h"

using namespace reference;

namespace {

void set_weights(Trainer& trainer, const Snapshot& saved) {
  for (int i = 0; i < trainer.count(); ++i) {
    trainer.caller.write(trainer.weights[i], saved.weights[i]);
    OK(offstep_set_weights(trainer.optimizer, i, trainer.weights[i]));
  }
}

}  // namespace

TEST_SUITE_BEGIN("checkpoints");

TEST_CASE("a resumed run has the bits of an unbroken one, by any route and mode") {
  const Folder folder;
  auto group = initialised(offstep_group_init);
  group.lr = 0.1 / 3;
  group.seed = ~std::uint64_t{0};
  for (const Format format : {Format::bf16, Format::fp16, Format::fp32}) {
    Trainer unbroken(
        {.route = kGpu, .mode = Mode::offloaded, .format = format, .master_weights = true});
    OK(offstep_set_group(unbroken.optimizer, 0, &group));
    unbroken.options.overlap = 1;
    unbroken.train(2);
    OK(offstep_save(unbroken.optimizer, folder.path(), "étape \"2\"\n", 0));
    const Snapshot saved = unbroken.snapshot();
    unbroken.train(1);

    Trainer resumed(
        {.route = kStreamed, .format = format, .master_weights = true, .bucket_bytes = 1});
    OK(offstep_load(resumed.optimizer, folder.path(), 0));
    set_weights(resumed, saved);
    resumed.train(1);
    CHECK((resumed.snapshot() == unbroken.snapshot()));
    auto found = initialised(offstep_group_init);
    OK(offstep_get_group(resumed.optimizer, 0, &found));
    CHECK((found.lr == group.lr && found.seed == group.seed));
  }
  const char* notes = nullptr;
  OK(offstep_read_notes(folder.path(), &notes));
  CHECK(std::string(notes) == "étape \"2\"\n");
  CHECK(folder.names().size() == 2);
}

TEST_CASE("what the GPUs' ranks saved, one or two ranks load") {
  const Folder folder;
  const std::vector<std::int64_t> sizes = {1, 0, 2, 700001};
  std::vector<Snapshot> saved(gpu_count());
  on_ranks({.route = kGpu, .master_weights = true, .bucket_bytes = 1 << 20, .sizes = sizes},
           gpu_count(), [&](const Setup& setup, offstep_ranks& ranks) {
             ranks.reduce_gradients = 0;
             Trainer trainer(setup);
             trainer.train(1);
             OK(offstep_save(trainer.optimizer, folder.path(), nullptr, 0));
             saved[ranks.rank] = trainer.host_state();
           });
  for (const int size : {1, 2}) {
    std::vector<Snapshot> loaded(size);
    on_ranks({.master_weights = true, .sizes = sizes}, size,
             [&](const Setup& setup, offstep_ranks& ranks) {
               const Trainer trainer(setup);
               OK(offstep_load(trainer.optimizer, folder.path(), 0));
               loaded[ranks.rank] = trainer.host_state();
             });
    CHECK((joined(loaded) == joined(saved)));
  }
}

TEST_CASE("damage that one rank finds leaves every rank as it was, fresh or live") {
  const Folder folder;
  on_ranks({}, 2, [&](const Setup& setup, offstep_ranks&) {
    Trainer trainer(setup);
    trainer.train(1);
    OK(offstep_save(trainer.optimizer, folder.path(), nullptr, 0));
  });
  const std::string name = *folder.names().rbegin();
  std::string contents = folder.read(name);
  contents.back() ^= 1;
  folder.write(name, contents);

  on_ranks({}, 2, [&](const Setup& setup, offstep_ranks&) {
    Trainer trainer(setup);
    for (int round = 0; round < 2; ++round) {
      const Snapshot before = trainer.snapshot();
      REFUSED(offstep_load(trainer.optimizer, folder.path(), 0), OFFSTEP_INVALID_ARGUMENT,
              name.c_str());
      CHECK((trainer.snapshot() == before));
      trainer.train(2);
    }
  });
}

TEST_CASE("a tensor that the checkpoint lacks is an error, unless it may start afresh") {
  const Folder folder;
  Trainer small({.sizes = {5, 6}});
  small.train(1);
  OK(offstep_save(small.optimizer, folder.path(), nullptr, 0));
  Trainer large({.sizes = {5, 6, 7}});
  const Snapshot fresh = large.host_state();
  large.train(2);
  REFUSED(offstep_load(large.optimizer, folder.path(), 0), OFFSTEP_INVALID_ARGUMENT,
          "no state for tensor 2");
  OK(offstep_load(large.optimizer, folder.path(), 1));
  CHECK(large.host_state().steps == std::vector<std::int64_t>{1, 1, 0});
  CHECK((large.host_state().exp_avg[2] == fresh.exp_avg[2]));

  OK(offstep_save(large.optimizer, folder.path(), nullptr, 0));
  REFUSED(offstep_load(small.optimizer, folder.path(), 1), OFFSTEP_INVALID_ARGUMENT,
          "has state for tensor 2");
  REFUSED(offstep_save(small.optimizer, folder.path(), "\xFF", 0), OFFSTEP_INVALID_ARGUMENT,
          "UTF-8");
  REFUSED(offstep_save(small.optimizer, nullptr, nullptr, 0), OFFSTEP_INVALID_ARGUMENT,
          "path is empty");
  REFUSED(offstep_load(small.optimizer, (folder / "none").c_str(), 0), OFFSTEP_SYSTEM_ERROR,
          "No such");
}

TEST_SUITE_END();
