"""moments="int8", where it differs from the other precisions."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import offstep
from ranks import Net, World, build, run_on_ranks, train_steps, whole_state
from support import IN_PLACE, Twin, assert_same_bits, give_gradients, run, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:.*amsgrad with int8")
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def stepped(shapes=((700, 500), (3,), (0,), ()), steps=3, moments="int8"):
    params = IN_PLACE.params(torch.bfloat16, shapes)
    optimizer = IN_PLACE.adamw(params, moments=moments, amsgrad=True)
    run(optimizer, params, range(steps))
    return params, optimizer


def distance(found, expected):
    return ((found.cpu().double() - expected.double()).norm() / expected.double().norm()).item()


def test_a_run_stays_near_torchs(route):
    params = route.params(shapes=[(130, 257)])
    start = params[0].detach().cpu().clone()
    twin, optimizer = Twin(params), route.adamw(params, moments="int8")
    twin.step_beside(optimizer, range(50))
    ours, theirs = optimizer.state[params[0]], twin.optimizer.state[twin.copies[0]]
    assert ours["step"] == 50
    assert distance(ours["exp_avg"], theirs["exp_avg"]) < 0.1
    assert distance(ours["exp_avg_sq"], theirs["exp_avg_sq"]) < 0.2
    assert abs(ours["exp_avg_sq"].float().mean() / theirs["exp_avg_sq"].mean() - 1) < 0.005
    assert distance(params[0].detach().cpu() - start, twin.copies[0].detach() - start) < 0.1


def test_it_holds_just_over_6_bytes_a_parameter(streamed):
    params = streamed.params(torch.bfloat16, [(2000, 2000)] * 4)
    optimizer = streamed.adamw(params, moments="int8", offload_gradients=True)
    sum(param.sum() for param in params).backward()
    optimizer.step()
    assert 6 < optimizer.stats()["host_bytes"] / 16e6 <= 6.2


def test_a_state_dict_has_plain_copies_that_torch_can_step():
    params, optimizer = stepped()
    state = optimizer.state_dict()
    assert {type(value) for entry in state["state"].values() for value in entry.values()} == {
        torch.Tensor
    }
    theirs = torch.optim.AdamW(params, amsgrad=True)
    theirs.load_state_dict(state)
    run(theirs, params, [3])
    assert theirs.state[params[0]]["step"] == 4


@pytest.mark.filterwarnings("ignore:torch.distributed is ")
@pytest.mark.parametrize("keeps_the_dict", [False, True])
def test_loading_into_a_state_dict_in_place_counts(keeps_the_dict, tmp_path):
    params, optimizer = stepped()
    dcp.save(optimizer.state_dict(), checkpoint_id=tmp_path)
    other_params, other = stepped(steps=1)
    for param, other_param in zip(params, other_params, strict=True):
        other_param.data.copy_(param)
    state = other.state_dict()
    other.state_dict()  # a later one, which is not edited
    dcp.load(state, checkpoint_id=tmp_path)
    if not keeps_the_dict:
        del state
    run(optimizer, params, [3])
    run(other, other_params, [3])
    assert_same_bits(snapshot(other), snapshot(optimizer))


def test_a_state_dicts_copies_are_not_kept_and_go_stale_with_a_step():
    params, optimizer = stepped()
    dropped = StorageWeakRef(optimizer.state_dict()["state"][0]["exp_avg"].untyped_storage())
    assert dropped.expired()
    stale = optimizer.state_dict()["state"][0]["exp_avg"]
    run(optimizer, params, [3])
    before = snapshot(optimizer)
    stale.zero_()
    assert_same_bits(snapshot(optimizer), before)


def test_a_moment_can_be_read_under_inference_mode():
    (param, *_), optimizer = stepped()
    moment = optimizer.state[param]["exp_avg"]
    uses = [torch.Tensor.float, torch.Tensor.cpu, lambda m: m[1, 2], lambda m: m.chunk(2)[1]]
    uses += [lambda m: m.t().reshape(-1), lambda m: m.t().contiguous(), torch.Tensor.norm]
    expected = [use(moment.clone()) for use in uses]
    with torch.inference_mode():
        assert_same_bits([use(moment).clone() for use in uses], expected)
        assert_same_bits(optimizer.state_dict()["state"][0]["exp_avg"], expected[1])


def test_amsgrad_gets_one_warning_of_its_bias():
    with pytest.warns(RuntimeWarning, match="amsgrad with int8") as warned:
        stepped()
    assert len(warned) == 1


def test_fp16_tensors_get_one_warning_that_their_moments_stay_fp32():
    params = IN_PLACE.params(torch.float16)
    optimizer = IN_PLACE.adamw(params, moments="int8")
    with pytest.warns(RuntimeWarning, match="is fp16, so its moments stay fp32") as warned:
        run(optimizer, params, range(2))
    assert (len(warned), optimizer.state[params[0]]["exp_avg"].dtype) == (1, torch.float32)


def test_an_edit_of_a_moment_counts_even_through_a_view():
    (param, *_), optimizer = stepped()
    entry = optimizer.state[param]
    expected = {key: entry[key].clone() for key in MOMENTS}
    for values in (entry, expected):
        values["exp_avg"][3, 10:400:2] = 0
        values["exp_avg"].t()[7].neg_()
        values["exp_avg_sq"].data.mul_(4)
        torch._foreach_zero_([values["max_exp_avg_sq"]])
    assert_same_bits({key: optimizer.state_dict()["state"][0][key] for key in MOMENTS}, expected)
    assert entry["exp_avg"].tolist() == expected["exp_avg"].tolist()
    entry["exp_avg"] = torch.full_like(expected["exp_avg"], 8.0)
    param.grad.zero_()
    optimizer.step()
    assert entry["exp_avg"].float().mean().item() == pytest.approx(7.2, rel=0.002)


def test_what_would_need_a_moments_memory_raises():
    (param, *_), optimizer = stepped()
    moment = optimizer.state[param]["exp_avg"]
    for use in (moment.data_ptr, moment.t_, moment.untyped_storage):
        with pytest.raises(RuntimeError, match='moments="int8"'):
            use()


def test_copies_and_a_new_engine_go_on_alike():
    params, optimizer = stepped()
    others = [copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    for each in (optimizer, *others):
        each.add_param_group({"params": [nn.Parameter(torch.ones(5))]})
        own = each.param_groups[0]["params"]
        own[1].data = own[1].data.float()
        run(each, own, [3, 4])
    assert optimizer.state[params[0]]["step"] == 5
    for other in others:
        assert_same_bits(snapshot(other), snapshot(optimizer))


def test_a_checkpoint_has_the_codes_as_the_manual_gives_them(tmp_path):
    params, optimizer = stepped()
    optimizer.save(tmp_path)
    data = next(tmp_path.glob("*.safetensors")).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    for key in MOMENTS:
        described = json.loads(data[8:start])[f"0.{key}"]
        assert (described["dtype"], described["shape"]) == ("U8", [351_368])
        array = torch.tensor(list(data[start:][slice(*described["data_offsets"])]))
        codes, scales = array.split([350_000, 1368])
        negative = (codes > 127) & (key == "exp_avg")
        codes = codes - 128 * negative
        exponents = (codes >> 3) + scales.repeat_interleave(256)[:350_000] - 127
        values = (1 + (codes & 7) / 8) * 2.0**exponents * (codes >= 8) * (1 - 2 * negative)
        assert_same_bits(values, optimizer.state[params[0]][key].float().flatten())


@pytest.mark.parametrize("moments", ["int8", "fp32"])
def test_a_checkpoint_of_version_1_opens(moments):
    params = IN_PLACE.params(torch.bfloat16, [(300,), (3,)])
    optimizer = IN_PLACE.adamw(params, moments=moments, amsgrad=True)
    optimizer.load(Path(__file__).parents[1] / "checkpoint-v1-int8")
    for param in params:
        index = torch.arange(param.numel())
        gradient = (-1) ** index * 2.0 ** (index // 30) * 1.5  # of its one step
        entry = optimizer.state[param]
        assert (entry["step"], optimizer.param_groups[0]["betas"]) == (1, (0.5, 0.75))
        found = [entry[key].float() for key in MOMENTS]
        assert_same_bits(found, [gradient / 2, gradient**2 / 4, gradient**2 / 4])


@pytest.mark.parametrize("other", ["bf16", "fp32"])
def test_a_checkpoint_converts_exactly_from_int8_and_to_the_nearest_into_it(other, tmp_path):
    for source, target, error in (("int8", other, 0), (other, "int8", 0.07)):
        saving, loading = stepped(moments=source)[1], stepped(steps=1, moments=target)[1]
        saving.save(tmp_path)
        loading.load(tmp_path)
        found, expected = snapshot(loading)[1], snapshot(saving)[1]
        torch.testing.assert_close(
            found, expected, rtol=error, atol=error * 1e-3, check_dtype=False
        )


def test_a_damaged_checkpoint_is_refused_before_it_is_converted(tmp_path):
    stepped()[1].save(tmp_path)
    shard = next(tmp_path.glob("*.safetensors"))
    data = bytearray(shard.read_bytes())
    data[-1] ^= 1  # a scale
    shard.write_bytes(data)
    optimizer = stepped(moments="bf16")[1]
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="checksum"):
        optimizer.load(tmp_path)
    assert_same_bits(snapshot(optimizer), before)


def on_three(world, folder):
    for stage in ("zero2", "fsdp"):
        _, call, optimizer = build(world, stage, torch.bfloat16, moments="int8")
        train_steps(world, call, optimizer, range(3))
        optimizer.save(folder / stage)
        if stage == "zero2":
            with pytest.raises(RuntimeError, match=r"c10d.* cannot be used on a moment"):
                torch.distributed.broadcast(next(iter(optimizer.state.values()))["exp_avg"], 0)
        else:
            dcp.save(optimizer.state_dict(), checkpoint_id=folder / "dcp")
        expected = whole_state(optimizer)[1]
        if world.rank == 0:
            torch.save(expected, folder / f"{stage}.pt")
        resumed = build(world, stage, torch.bfloat16, moments="int8")[2]
        resumed.load(folder / stage)
        assert_same_bits(whole_state(resumed)[1], expected)
        groups = [{**resumed.param_groups[0], "params": list(expected)}]
        resumed.load_state_dict({"param_groups": groups, "state": expected})
        assert_same_bits(whole_state(resumed)[1], expected)
    train_steps(world, call, optimizer, [3])
    dcp.load(optimizer.state_dict(), checkpoint_id=folder / "dcp")
    assert_same_bits(whole_state(optimizer)[1], expected)


def test_what_ranks_saved_loads_in_one_process(tmp_path):
    run_on_ranks(on_three, world=World("cpu", "stream", 3), folder=tmp_path)
    for stage in ("zero2", "fsdp"):
        expected = torch.load(tmp_path / f"{stage}.pt", weights_only=True)
        for moments in ("bf16", "int8"):
            params = list(Net().bfloat16().parameters())
            alone = offstep.AdamW(params, moments=moments)
            alone.load(tmp_path / stage)
            for index, entry in snapshot(alone)[1].items():
                for key, value in expected[index].items():
                    # Blocks move, so a value at the bottom of one may be too small for another.
                    slack = value.abs().max().item() * 2**-14 * (moments == "int8")
                    torch.testing.assert_close(entry[key], value, rtol=0, atol=slack)
            give_gradients(params, 0)
            alone.step()
