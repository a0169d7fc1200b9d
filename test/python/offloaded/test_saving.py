"""State dicts and checkpoints of other classes."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import offstep
from classes import (
    Nested,
    Whitening,
    assert_same_result,
    comparable,
    copies_of,
    everything_in,
    momentum,
    own_momentum,
    params_on,
    saved_copy,
)
from paged import on_each_device
from support import assert_same_bits, run

FIXTURE = Path(__file__).parents[1] / "checkpoint-v3"


def version_of(folder):
    return json.loads((folder / "manifest.json").read_text())["version"]


@on_each_device
@pytest.mark.parametrize("kind", [torch.optim.NAdam, torch.optim.Adagrad, torch.optim.Adam])
def test_a_run_moves_to_offstep_and_back(kind, device):
    never_moved = kind(copies := params_on(device), lr=0.02)
    run(never_moved, copies, range(6))
    run(first := kind(params := params_on(device), lr=0.02), params, range(2))
    (ours := offstep.Offloaded(params, kind)).load_state_dict(first.state_dict())
    assert not any(x.is_cuda for entry in ours.state.values() for x in entry.values())
    run(ours, params, range(2, 4))
    saved = ours.state_dict()
    assert saved.keys() == {"state", "param_groups"}
    assert saved["param_groups"][0]["optimizer_class"].endswith(f".{kind.__name__}")
    assert not any(x.is_cuda for entry in saved["state"].values() for x in entry.values())
    (last := kind(params)).load_state_dict(saved)
    run(last, params, range(4, 6))
    assert_same_result(last, never_moved)


@on_each_device
def test_bf16_state_is_loaded_as_fp32_and_its_source_is_left_alone(device):
    params = params_on(device, torch.bfloat16)
    run(own := own_momentum(params), params, [0])
    before = comparable(own.state_dict()["state"])
    (optimizer := momentum(params)).load_state_dict(own.state_dict())
    assert optimizer.state[params[1]]["momentum_buffer"].dtype == torch.float32
    run(optimizer, params, [1])
    assert_same_bits(comparable(own.state_dict()["state"]), before)


@on_each_device
def test_a_state_dict_is_live_and_outlasts_close_and_saves_only_its_own_bytes(device):
    run(optimizer := momentum(params := params_on(device)), params, [0])
    entry = optimizer.state_dict()["state"][0]
    before = entry["momentum_buffer"].clone()
    run(optimizer, params, [1])
    after = entry["momentum_buffer"].clone()
    assert not torch.equal(before, after)
    assert entry["momentum_buffer"].untyped_storage().nbytes() == after.nbytes
    optimizer.close()
    del optimizer
    assert_same_bits(entry["momentum_buffer"], after)


@pytest.mark.parametrize(
    ("saver", "loader", "cause"),
    [
        (torch.optim.RAdam, torch.optim.Adamax, "RAdam"),
        (torch.optim.SGD, torch.optim.RMSprop, "SGD"),
        (torch.optim.NAdam, torch.optim.AdamW, "NAdam"),
        (torch.optim.AdamW, torch.optim.NAdam, "AdamW"),
        (torch.optim.NAdam, None, "NAdam"),
        (None, torch.optim.NAdam, "AdamW|amsgrad"),
    ],
)
def test_another_classs_state_is_refused_by_name(saver, loader, cause, tmp_path):
    params = params_on("cpu")
    source, target = (
        offstep.Offloaded(params, x) if x else offstep.AdamW(params) for x in (saver, loader)
    )
    for optimizer in (source, target):
        run(optimizer, params, [0])
    source.save(tmp_path)
    before = everything_in(target), comparable(target.state_dict()["param_groups"])
    for load in (
        lambda: target.load(tmp_path),
        lambda: target.load_state_dict(source.state_dict()),
    ):
        with pytest.raises(ValueError, match=cause):
            load()
        assert_same_bits(
            (everything_in(target), comparable(target.state_dict()["param_groups"])), before
        )


@pytest.mark.parametrize(
    ("saver", "loader", "shapes", "cause"),
    [
        (torch.optim.RAdam, torch.optim.Adamax, [(3, 4)], "exp_inf"),
        (torch.optim.SGD, torch.optim.RMSprop, [(3, 4)], "has 'dampening'"),
        (torch.optim.RMSprop, torch.optim.RMSprop, [(5, 2)], "another model's"),
    ],
)
def test_a_state_dict_with_no_name_is_told_by_what_it_holds(saver, loader, shapes, cause):
    run(source := saver(theirs := params_on("cpu", shapes=shapes)), theirs, [0])
    run(
        target := offstep.Offloaded(params := params_on("cpu", shapes=[(3, 4)]), loader),
        params,
        [1],
    )
    before = everything_in(target)
    with pytest.raises(ValueError, match=cause):
        target.load_state_dict(source.state_dict())
    assert_same_bits(everything_in(target), before)


@on_each_device
@pytest.mark.parametrize("damage", ["altered", "cut", "missing"])
def test_a_damaged_checkpoint_leaves_the_state_alone(damage, device, tmp_path):
    run(optimizer := offstep.Offloaded(params := params_on(device), Nested), params, [0])
    optimizer.save(tmp_path)
    (shard,) = tmp_path.glob("*.safetensors")
    data = shard.read_bytes()
    shard.write_bytes(
        data[:-9] + bytes([data[-9] ^ 1]) + data[-8:] if damage == "altered" else data[:-1]
    )
    if damage == "missing":
        shard.unlink()
    run(optimizer, params, [1])
    before = everything_in(optimizer)
    with pytest.raises(ValueError, match=shard.name):
        optimizer.load(tmp_path)
    assert_same_bits(everything_in(optimizer), before)
    assert optimizer.param_groups[0]["count"] == 2


def test_state_that_no_checkpoint_holds_is_refused_and_the_last_one_stays(tmp_path):
    run(optimizer := momentum(params := params_on("cpu")), params, [0])
    optimizer.save(tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    optimizer.state[params[2]]["projector"] = object()
    with pytest.raises(TypeError, match=r"parameter 2 of group 0.* holds a object"):
        optimizer.save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_only_another_class_raises_the_formats_version(tmp_path):
    params = params_on("cpu")
    run(adamw := offstep.Offloaded(params, torch.optim.AdamW, lr=0.5), params, [0])
    adamw.save(tmp_path)
    assert version_of(tmp_path) == 1
    (plain := offstep.AdamW(params)).load(tmp_path)
    assert_same_bits(everything_in(plain), everything_in(adamw))
    plain.save(tmp_path)
    adamw.load(tmp_path)
    assert adamw.param_groups[0]["optimizer_class"] is torch.optim.AdamW
    run(stateless := offstep.Offloaded(params, torch.optim.SGD), params, [0])
    stateless.save(tmp_path)
    assert version_of(tmp_path) == 3


def frozen_optimizer(params):
    groups = [
        {"params": params[:1]},
        {"params": params[1:2], "optimizer_class": torch.optim.AdamW},
        {"params": params[2:], "optimizer_class": Nested},
    ]
    return momentum(groups, ema_decay=0.5)


def frozen_run():
    params = params_on("cpu", shapes=[(2, 3), (4,), (3, 2)])
    optimizer = frozen_optimizer(params)
    for step in (1, 2):
        for param in params:
            param.grad = torch.arange(param.numel(), dtype=torch.float32).view(param.shape) * step
        optimizer.step()
    return params, optimizer


def test_the_frozen_sample_of_version_3_opens_whole(tmp_path):
    params, expected = frozen_run()
    shutil.copytree(FIXTURE, tmp_path / "sample")
    (optimizer := frozen_optimizer(copies_of(params))).load(tmp_path / "sample")
    assert version_of(FIXTURE) == 3
    assert_same_result(optimizer, expected)
    found = optimizer.state_dict()
    assert_same_bits(
        found["state"][0]["momentum_buffer"],
        torch.arange(6.0).view(2, 3) * 0.9 + torch.arange(6.0).view(2, 3) * 2,
    )
    assert found["class_attributes"] == {"classes.Nested": {"calls": 2}}
    assert (found["state"]["rounds"], found["param_groups"][2]["count"]) == (2, 2)


def test_loading_never_imports_the_class_that_is_named():
    run(optimizer := offstep.Offloaded(params := params_on("cpu"), Whitening), params, [0])
    saved = saved_copy(optimizer)
    saved["param_groups"][0]["optimizer_class"] = "this.Zen"
    with pytest.raises(ValueError, match=r"saved by this\.Zen"):
        optimizer.load_state_dict(saved)
    assert "this" not in sys.modules
