import itertools

import pytest
import torch
from torch import nn

import offstep
from offstep._params.checksum import checksum, differing
from support import (
    IN_PLACE,
    PRECISIONS,
    Twin,
    assert_same_bits,
    give_gradients,
    noise,
    run,
    snapshot,
)


def clamp_six(param):
    param.data.clamp_(max=param.data.flatten().topk(min(7, param.numel())).values[-1])


def replace_storage(param):
    param.data = param.data * 2


EDITS = {
    "load": lambda p: p.data.copy_(noise(p.shape, 5)),
    "zero": nn.init.zeros_,
    "average": lambda p: p.data.lerp_(torch.ones_like(p), 0.01),
    "clamp": clamp_six,
    "negate": lambda p: p.data.neg_(),
    "reorder": lambda p: p.data.copy_(p.data.flip(0)),
    "replace": replace_storage,
}


@pytest.mark.parametrize("mode", [{}, {"offload_gradients": True}, {"step_in_backward": True}])
@pytest.mark.parametrize("edit", EDITS)
def test_an_outside_edit_is_what_the_next_step_updates(route, mode, edit):
    params = route.params(shapes=[(1000, 1000), (9,), (4, 5)])
    twin, optimizer = Twin(params), route.adamw(params, **mode)
    for step in range(2):
        for param in (*params, *twin.copies):
            EDITS[edit](param)
        twin.step_beside(optimizer, [step])
    twin.check(optimizer)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_edits_give_the_same_bits_as_in_place(streamed, precision):
    dtype, options = PRECISIONS[precision]
    results = []
    for route in (streamed, IN_PLACE):
        params = route.params(dtype)
        optimizer = route.adamw(params, **options)
        for step, edit in enumerate(["load", "clamp", "zero", "replace"]):
            run(optimizer, params, [step])
            for param in params:
                EDITS[edit](param)
        run(optimizer, params, [9])
        results.append(snapshot(optimizer))
    assert_same_bits(*results)


@pytest.mark.parametrize("precision", ["bf16-master", "fp16"])
def test_an_edit_beats_the_master_weight_and_leaves_the_others_theirs(route, precision):
    dtype, options = PRECISIONS[precision]
    params = route.params(dtype, [(20000,)])
    optimizer = route.adamw(params, **options)
    run(optimizer, params, [0])
    master = optimizer.state[params[0]]["master_remainder"].clone()
    params[0].data[:100] = 0
    params[0].data[100:200] = 3
    optimizer.param_groups[0]["lr"] = 0
    run(optimizer, params, [1])
    assert params[0][:200].tolist() == [0] * 100 + [3] * 100
    assert torch.equal(optimizer.state[params[0]]["master_remainder"][200:], master[200:])


def test_an_edit_survives_steps_that_pass_the_tensor_by(streamed):
    params = streamed.params()
    twin, optimizer = Twin(params), streamed.adamw(params, skip_nonfinite=True)
    twin.step_beside(optimizer, [0])
    for param in (*params, *twin.copies):
        param.data.add_(1)
    params[0].grad = params[1].grad = None
    twin.step()
    optimizer.step()
    give_gradients(params, 1)
    params[0].grad[0] = torch.inf
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    twin.step_beside(optimizer, [2])
    twin.check(optimizer)


@pytest.mark.parametrize("offset", range(4))
def test_the_checksum_notices_any_one_bit_and_any_swap(route, offset):
    """With each offset, some words are left over from the square."""
    values = torch.arange(1, 393, dtype=torch.int16, device=route.device)[
        offset : 388 + offset // 2
    ]
    clean = checksum(values)
    generator = torch.Generator().manual_seed(offset)
    for at, other in enumerate(torch.randperm(len(values), generator=generator).tolist()):
        bit = -(1 << 15) if at % 16 == 15 else 1 << at % 16
        values[at] ^= bit
        flipped = checksum(values)
        values[at] ^= bit
        values[[at, other]] = values[[other, at]]
        pairs = [(clean, flipped), (clean, clean), (clean, checksum(values))]
        assert differing(pairs) == [True, False, at != other]
        values[[at, other]] = values[[other, at]]


@pytest.mark.parametrize("word_count", range(1, 24))
def test_the_checksum_notices_a_swap_of_any_two_words(word_count):
    """Such a swap leaves every sum that has both words, or neither, as it was."""
    words = torch.arange(word_count)
    for pair in itertools.combinations(range(word_count), 2):
        swapped = words.clone()
        swapped[list(pair)] = words[list(pair[::-1])]
        assert differing([(checksum(words), checksum(swapped))]) == [True]


@pytest.mark.parametrize("overlap", [False, True])
def test_only_the_edited_ones_among_tensors_of_one_shape_are_fetched(streamed, overlap):
    """On a GPU they are summed in two stacks, and with overlap also one by one."""
    params = streamed.params(shapes=[(131, 134)] * 9)
    twin, optimizer = Twin(params), streamed.adamw(params, bucket_bytes=5 * params[0].nbytes)
    if overlap:
        optimizer.overlap_forward(nn.ParameterList(params))
    twin.step_beside(optimizer, [0])
    for step, edited in enumerate([[], [0], [3, 8], []], 1):
        for param in params:
            param.sum()
        for position in edited:
            for param in (params[position], twin.copies[position]):
                param.data[[0, -1]] = param.data[[-1, 0]]
        before = optimizer.stats()["bytes_to_host"]
        twin.step_beside(optimizer, [step])
        optimizer.wait()
        assert optimizer.stats()["bytes_to_host"] - before == (9 + len(edited)) * params[0].nbytes
    twin.check(optimizer)


def test_the_optimizer_binds_to_what_is_there_when_training_starts(route):
    with torch.device("meta"):
        optimizer = route.adamw(nn.Linear(3, 3, dtype=torch.float64).parameters())
    assert not optimizer.state_dict()["state"]
    optimizer.load_state_dict(optimizer.state_dict())
    params = optimizer.param_groups[0]["params"] = route.params()
    twin = Twin(params)
    twin.step_beside(optimizer, [0])
    twin.check(optimizer)


@pytest.mark.parametrize("change", ["dtype", "layout", "device", "group", "removal"])
def test_state_follows_a_parameter_through_a_change(route, change):
    home = IN_PLACE if change == "device" else route
    params = home.params(torch.bfloat16 if change == "dtype" else torch.float32)
    twin = Twin(params)
    optimizer = route.adamw(params, master_weights=True, moments="fp32")
    twin.step_beside(optimizer, [0, 1])
    moved = optimizer.stats()["bytes_to_device"]
    for param, copy in zip(params, twin.copies, strict=True):
        param.grad = None
        if change == "dtype":
            param.data = param.data.float()
            copy.data.copy_(param)
        elif change == "layout":
            param.data = param.data.t().contiguous().t()
        param.data = param.data.to(route.device)
    if change == "group":
        optimizer.add_param_group({"params": [optimizer.param_groups[0]["params"].pop(1)]})
    elif change == "removal":
        del optimizer.param_groups[0]["params"][1], twin.optimizer.param_groups[0]["params"][1]
    twin.step_beside(optimizer, [2, 3])
    twin.check(optimizer)
    assert optimizer.stats()["bytes_to_device"] >= 1.3 * moved


def test_a_parameter_that_changed_shape_or_lost_its_storage_raises():
    params = IN_PLACE.params(shapes=[(4,)])
    optimizer = offstep.AdamW(params)
    run(optimizer, params, [0])
    params[0].data.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"parameter 0 .* (null|storage)"):
        optimizer.step()
    params[0].data = torch.ones(6)
    with pytest.raises(ValueError, match=r"parameter 0 .* has shape \(4,\)"):
        run(optimizer, params, [1])
    del optimizer.state[params[0]]
    run(optimizer, params, [1])
    assert optimizer.state[params[0]]["step"] == 1
