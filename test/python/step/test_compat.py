import copy
import inspect

import pytest
import torch
from torch import nn

import offstep
from offstep import compat
from ranks import Net, Whole, on_ranks, train_steps
from support import IN_PLACE, Twin, assert_matches, give_gradients, loss_of, run


def adam_twin(params, **options):
    twin = Twin(params)
    twin.optimizer = torch.optim.Adam(twin.copies, **options)
    return twin


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_adams_l2_decay_is_added_to_the_clipped_gradient(route, dtype):
    params, options = route.params(dtype), {"weight_decay": 0.3, "eps": 1e-3, "maximize": True}
    twin = adam_twin(params, **options)
    precision = {"master_weights": True, "moments": "fp32", "transfer": route.transfer}
    optimizer = compat.CPUOffloadOptimizer(
        params, torch.optim.Adam, max_grad_norm=50, **options, **precision
    )
    for seed in range(3):
        give_gradients(params, seed)
        twin.step(max_norm=50)
        optimizer.step()
    twin.check(optimizer)


def test_l2_decay_survives_a_checkpoint_and_is_not_confused_with_adamws(tmp_path):
    params = IN_PLACE.params()
    twin = adam_twin(params, weight_decay=0.3, eps=1e-3)
    saved = compat.DeepSpeedCPUAdam(params, weight_decay=0.3, eps=1e-3, adamw_mode=False)
    twin.step_beside(saved, [0])
    saved.save(tmp_path)
    loaded = compat.DeepSpeedCPUAdam(params)
    with pytest.raises(ValueError, match="L2 decay"):
        loaded.load_state_dict(saved.state_dict())
    loaded.load(tmp_path)
    twin.step_beside(loaded, [1])
    twin.check(loaded)


@pytest.mark.parametrize(
    ("kind", "decay"),
    [("CPUOffloadOptimizer", 0.01), ("DeepSpeedCPUAdam", 0), ("AnyPrecisionAdamW", 0)],
)
def test_each_has_its_peers_default_decay(kind, decay):
    params = IN_PLACE.params()
    wide = {"momentum_dtype": torch.float32} if kind == "AnyPrecisionAdamW" else {}
    optimizer, twin = (
        getattr(compat, kind)(params, lr=0.1, **wide),
        Twin(params, lr=0.1, weight_decay=decay),
    )
    twin.step_beside(optimizer, range(2))
    twin.check(optimizer)


def test_precision_options_are_honoured():
    for optimizer_of, moments, has_master in [
        (compat.DeepSpeedCPUAdam, torch.float32, False),
        (lambda p: compat.DeepSpeedCPUAdam(p, fp32_optimizer_states=False), torch.bfloat16, False),
        (lambda p: compat.AnyPrecisionAdamW(p, use_kahan_summation=True), torch.bfloat16, True),
    ]:
        params = IN_PLACE.params(torch.bfloat16)
        run(optimizer := optimizer_of(params), params, [0])
        entry = optimizer.state[params[0]]
        assert (entry["exp_avg"].dtype, "master_remainder" in entry) == (moments, has_master)


def test_deepspeeds_grad_scale_counts_and_hooks_run_once():
    params, calls = IN_PLACE.params(), []
    optimizer = compat.DeepSpeedCPUAdam(params)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    give_gradients(params, 0)
    optimizer.step(grad_scale=0.25)
    torch.testing.assert_close(optimizer.state[params[0]]["exp_avg"], 0.025 * params[0].grad)
    assert calls == [1]


def test_as_in_torchao_offloaded_gradients_need_no_zero_grad(route):
    model, expected = route.model(), route.model()
    optimizer = compat.CPUOffloadOptimizer(model.parameters(), offload_gradients=True, fused=True)
    reference = torch.optim.AdamW(expected.parameters())
    for step in range(3):
        for each, stepper in ((model, optimizer), (expected, reference)):
            loss_of(each, step).backward()
            stepper.step()
        reference.zero_grad()
    assert_matches(optimizer, model.parameters(), reference, expected.parameters(), atol=1e-4)


@on_ranks()
def test_zero_redundancy_optimizer_shards_under_ddp(world):
    model, reference = Net().to(world.device), Whole(world)
    optimizer = compat.ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, eps=1e-5)
    train_steps(world, nn.parallel.DistributedDataParallel(model), optimizer, range(2))
    for step in range(2):
        reference.step(step)
    reference.check(optimizer)


def test_its_signature_is_torchs():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(kind).parameters.values()]
        for kind in (compat.ZeroRedundancyOptimizer, ZeroRedundancyOptimizer)
    )
    assert ours == theirs


def test_what_cannot_be_honoured_raises():
    params = IN_PLACE.params()
    for make, name in [
        (lambda: compat.CPUOffloadOptimizer(params, torch.optim.LBFGS), "LBFGS"),
        (lambda: compat.DeepSpeedCPUAdam(params, bias_correction=False), "bias_correction"),
        (lambda: compat.DeepSpeedCPUAdam([{"params": params, "bias_correction": False}]), "bias_"),
        (
            lambda: compat.AnyPrecisionAdamW([{"params": params, "use_kahan_summation": True}]),
            "kahan",
        ),
        (lambda: compat.DeepSpeedCPUAdam(params).step(bf16_copy=()), "bf16_copy"),
        (lambda: compat.AnyPrecisionAdamW(params, variance_dtype=torch.float16), "variance_dtype"),
        (
            lambda: compat.ZeroRedundancyOptimizer(params, torch.optim.Adam, overlap_with_ddp=True),
            "overlap",
        ),
    ]:
        with pytest.raises(ValueError, match=name):
            make()


@pytest.mark.parametrize("offloads", [False, True])
def test_the_offloader_takes_any_class(route, offloads):
    class Mine(compat.CPUOffloadOptimizer):
        pass

    params, copies = route.params(), route.params()
    optimizer = Mine(params, torch.optim.RMSprop, offload_gradients=offloads, momentum=0.5)
    own = torch.optim.RMSprop(copies, momentum=0.5)
    assert isinstance(optimizer, Mine) and isinstance(optimizer, offstep.Offloaded)
    assert not isinstance(Mine(route.params(), torch.optim.Adam), offstep.Offloaded)
    for one, some in ((optimizer, params), (own, copies)):
        run(one, some, range(3))
    assert optimizer.state_dict()["param_groups"] == own.state_dict()["param_groups"]
    assert type(copy.deepcopy(optimizer)) is type(optimizer)
    assert_matches(optimizer, params, own, copies)
