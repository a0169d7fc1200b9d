"""What the user has set on an optimizer, or in an earlier call, when offstep takes it over."""

import functools

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator

import offstep
from offstep.compat import AnyPrecisionAdamW, ZeroRedundancyOptimizer
from plain import Plain, quiet_trainer
from ranks import Net, Whole, batch, on_ranks
from test_transformers import trainer_for
from tiny import ONE, TWO, case, llama, on_one, on_two


def first_step(accelerator, make):
    """Returns the optimizer, and one parameter's first moment."""
    model = Net()
    optimizer = make(model.parameters())
    call, wrapped = accelerator.prepare(model, optimizer)
    accelerator.backward(call(batch(0, dist.get_rank())))
    wrapped.step()
    return optimizer, optimizer.state[model.layers[2].weight]["exp_avg"]


@on_one
def test_options_from_every_place_add_up(world):
    offstep.install(transfer="stream")
    offstep.install(threads=1)
    accelerator = offstep.attach(offstep.attach(Accelerator(cpu=True), max_grad_norm=0.01), seed=5)
    optimizer, moment = first_step(accelerator, lambda x: torch.optim.AdamW(x, moments="bf16"))
    reference = Whole(world)
    assert optimizer.stats()["grad_norm"] == reference.step(0, max_norm=0.01)
    assert optimizer.stats()["bytes_to_host"] > 0
    assert (moment.dtype, optimizer.param_groups[0]["seed"]) == (torch.bfloat16, 5)


@on_one
def test_an_option_that_replaces_another_warns(world):
    accelerator = offstep.attach(Accelerator(cpu=True), moments="int8", seed=1)
    with pytest.warns(UserWarning, match="moments='fp32'.* replaces moments='int8'"):
        offstep.attach(accelerator, moments="fp32")
    with pytest.warns(UserWarning, match="replaces moments='bf16'"):
        assert first_step(accelerator, AnyPrecisionAdamW)[1].dtype == torch.float32
    with pytest.warns(UserWarning, match="replaces seed=2"):
        first_step(accelerator, lambda x: offstep.AdamW(x, seed=2))


@on_two
def test_install_keeps_a_scripts_group_and_adds_to_an_attached_trainer(world):
    offstep.install(shard=True)
    alone = [dist.new_group([rank]) for rank in range(2)][world.rank]
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), process_group=alone)
    model(batch(0, 0)).backward()
    assert optimizer.join_process_group is alone
    with pytest.raises(ValueError, match="process_group has 1"):
        Accelerator(cpu=True).prepare(optimizer)

    trainer = offstep.attach(quiet_trainer(world, 1), max_grad_norm=1)
    trainer.fit(Plain())
    stats = trainer.optimizers[0].stats()
    assert stats["collectives"] > 0 and stats["grad_norm"] > 1


@on_two
def test_shard_reduces_for_an_optimizer_that_expected_ddp_to(world):
    reference, accelerator = Whole(world), offstep.attach(Accelerator(cpu=True), shard=True)
    make = functools.partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW, eps=1e-5)
    with pytest.warns(UserWarning, match="replaces reduce_gradients=False"):
        optimizer, _ = first_step(accelerator, make)
    reference.step(0)
    reference.check(optimizer)


@on_ranks(case(ONE), case(TWO))
@pytest.mark.parametrize("is_reused", [False, True])
def test_a_second_fit_matches_torch_and_takes_new_options(world, is_reused):
    def fit_twice(attach):
        made = []

        def make(params, lr):
            made.append(made[0] if made and is_reused else torch.optim.AdamW(params, lr))
            return made[-1]

        module, trainer = Plain(make), quiet_trainer(world, 2)
        attach(trainer, shard=True, offload_gradients=True).fit(module)
        trainer.fit_loop.epoch_loop.max_steps = 4
        attach(trainer, max_grad_norm=1e6).fit(module)
        return module.state_dict(), made[-1]

    expected, _ = fit_twice(lambda trainer, **_: trainer)
    found, optimizer = fit_twice(offstep.attach)
    torch.testing.assert_close(found, expected)
    assert optimizer.stats()["grad_norm"] > 0


@on_one
def test_the_optimizers_own_step_in_backward_is_checked(world, tmp_path):
    make = functools.partial(offstep.AdamW, step_in_backward=True)
    with pytest.raises(ValueError, match="gradient_clip_val needs every gradient"):
        offstep.attach(quiet_trainer(world, 2, gradient_clip_val=1)).fit(Plain(make))
    trainer = trainer_for(tmp_path, model := llama())
    trainer.optimizer = make(model.parameters())
    with pytest.raises(ValueError, match="max_grad_norm in the training arguments"):
        offstep.attach(trainer).train()


@on_one
def test_a_step_that_the_script_has_wrapped_is_refused(world):
    optimizer = torch.optim.AdamW(Net().parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step = functools.wraps(optimizer.step)(functools.partial(optimizer.step))
    with pytest.raises(ValueError, match="register_step_pre_hook"):
        offstep.attach(Accelerator(cpu=True)).prepare(optimizer)


def hooked(seen, saves_more):
    def make(params, **options):
        optimizer = torch.optim.AdamW(params, **options)
        if saves_more:
            optimizer.register_state_dict_post_hook(lambda _, state: {**state, "more": 7})
        optimizer.register_load_state_dict_pre_hook(
            lambda _, state: seen.append((state.get("more"), int(state["state"][0]["step"])))
        )
        return optimizer

    return make


@on_ranks(case(ONE), case(TWO))
@pytest.mark.parametrize("saves_more", [False, True])
def test_state_dict_hooks_see_the_state_in_a_frameworks_checkpoint(world, saves_more, tmp_path):
    seen, reference = [], Whole(world)
    make = functools.partial(hooked(seen, saves_more), eps=1e-5)
    accelerator = offstep.attach(Accelerator(cpu=True), shard=True)
    optimizer, _ = first_step(accelerator, make)
    accelerator.save_state(tmp_path)
    optimizer.step()
    dist.barrier()
    accelerator.load_state(tmp_path)
    reference.step(0)
    reference.check(optimizer)

    expected, resumed, file = Plain(), Plain(hooked(seen, saves_more)), tmp_path / "saved.ckpt"
    quiet_trainer(world, 4).fit(expected)
    trainer = offstep.attach(quiet_trainer(world, 2), shard=True)
    trainer.fit(Plain(hooked(seen, saves_more)))
    trainer.save_checkpoint(file)
    offstep.attach(quiet_trainer(world, 4), shard=True).fit(resumed, ckpt_path=file)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict())
    assert seen == [(7 if saves_more else None, step) for step in (1, 2)]
