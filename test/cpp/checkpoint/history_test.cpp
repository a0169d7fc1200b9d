// Running clipping's history in checkpoints.
#include "test/cpp/support/folder.h"
#include "test/cpp/support/trainer.h"

namespace {

doctest::String saved_manifest(const Trainer& trainer, const Folder& folder) {
  OK(offstep_save(trainer.optimizer, folder.path(), "", 0));
  return folder.read("manifest.json").c_str();
}

}  // namespace

TEST_SUITE_BEGIN("checkpoints");

TEST_CASE("a clipping history makes a checkpoint version 2, and a resumed run has the same bits") {
  const Folder folder;
  const auto go_on = [](Trainer& trainer) {
    OK(offstep_set_running_limit(trainer.optimizer, 1));
    trainer.accumulate(5);
    trainer.train(2);
    return trainer.snapshot();
  };
  for (const Route& route : kRoutes) {
    Trainer unbroken(clipped_model(route, true, {.master_weights = true}));
    OK(unbroken.give(0, reference::filled(20000, 0.5, reference::Format::bf16)));
    OK(unbroken.step());
    unbroken.train(2);
    CHECK(saved_manifest(unbroken, folder) == doctest::Contains("\"version\":2"));

    Trainer resumed(unbroken.setup);
    const Snapshot saved = unbroken.snapshot();
    for (int i = 0; i < resumed.count(); ++i)
      resumed.caller.write(resumed.weights[i], saved.weights[i]);
    OK(offstep_load(resumed.optimizer, folder.path(), 0));
    CHECK(resumed.norm_shares() == unbroken.norm_shares());
    CHECK((go_on(resumed) == go_on(unbroken)));
  }
}

TEST_CASE("a checkpoint without a history stays version 1, and loading it drops the history") {
  const Folder folder;
  Trainer running(clipped_model(kInPlace, false));
  CHECK(saved_manifest(running, folder) == doctest::Contains("\"version\":1"));
  running.train(1);
  CHECK(saved_manifest(running, folder) == doctest::Contains("norm_share"));

  const Trainer exact(ring_model(kInPlace));
  OK(offstep_load(exact.optimizer, folder.path(), 0));
  CHECK(saved_manifest(exact, folder) == doctest::Contains("\"version\":1"));
  CHECK(folder.read("manifest.json").find("norm_share") == std::string::npos);
  OK(offstep_load(running.optimizer, folder.path(), 0));
  CHECK(running.norm_shares() == std::vector<double>(running.count()));
}

TEST_CASE("a history that is set is read back, with none for the indices that were left out") {
  Trainer trainer(clipped_model(kInPlace, false));
  trainer.train(1);
  const std::vector shares = {0.25, 0.75};
  OK(offstep_set_norm_shares(trainer.optimizer, shares.data(), shares.size()));
  CHECK(trainer.norm_shares() == std::vector<double>{0.25, 0.75, 0, 0, 0, 0});
}

TEST_SUITE_END();
