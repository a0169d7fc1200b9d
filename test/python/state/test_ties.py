"""optimizer.state stays the engine's, and whatever trains can be saved."""

import collections
import copy
import decimal
import fractions
import io
import multiprocessing.reduction

import numpy as np
import pytest
import torch
import torch.multiprocessing

from support import IN_PLACE, Twin, assert_same_bits, needs_locks, python, run, snapshot


def send_away(value):
    """As a queue does, which moves every tensor's memory."""
    multiprocessing.reduction.ForkingPickler.dumps(value)


@pytest.mark.parametrize("edits", [False, True])
def test_state_that_has_been_sent_to_another_process_stays_the_optimizers(route, edits):
    params = route.params()
    twin, optimizer = Twin(params), route.adamw(params)
    twin.step_beside(optimizer, [0])
    early = [copy.deepcopy(one.state_dict()) for one in (optimizer, twin.optimizer)]
    for one in (optimizer, twin.optimizer):
        send_away(sent := one.state_dict())
        if edits:
            sent["state"][1]["exp_avg"].mul_(3)
    twin.step_beside(optimizer, [1, 2])
    twin.check(optimizer)
    for one, saved in zip((optimizer, twin.optimizer), early, strict=True):
        send_away(one.state_dict())
        one.load_state_dict(saved)
    twin.step_beside(optimizer, [3])
    twin.check(optimizer)


def test_a_moment_that_a_queue_moves_in_mid_step_is_not_taken_for_an_edit(route):
    params = route.params()
    twin, optimizer = Twin(params), route.adamw(params)
    twin.step_beside(optimizer, [0])
    moment = optimizer.state[params[1]]["exp_avg"]
    old = moment.clone()
    twin.step_beside(optimizer, [1])
    moment.share_memory_().data.copy_(old)  # what the queue's thread would have copied
    twin.step_beside(optimizer, [2])
    twin.check(optimizer)


def test_a_load_from_disk_shows_in_state_that_had_been_sent_away(route, tmp_path):
    params = route.params()
    run(optimizer := route.adamw(params), params, [0])
    optimizer.save(tmp_path)
    saved = snapshot(optimizer)[1]
    run(optimizer, params, [1])
    send_away(optimizer.state_dict())
    optimizer.load(tmp_path)
    assert_same_bits(snapshot(optimizer)[1], saved)


def test_two_entries_can_change_places(route):
    params = route.params(shapes=[(9,), (9,)])
    twin, optimizer = Twin(params), route.adamw(params)
    twin.step_beside(optimizer, [0])
    for state, (a, b) in [(optimizer.state, params), (twin.optimizer.state, twin.copies)]:
        state[a], state[b] = state[b], state[a]
    twin.step_beside(optimizer, [1])
    twin.check(optimizer)


@needs_locks
def test_a_forked_child_is_refused_the_state_but_can_use_a_copy():
    printed = python("""
        import copy, io, os, torch, offstep
        torch.set_num_threads(1)
        for moments in ("fp32", "int8"):
            param = torch.ones(300, requires_grad=True)
            optimizer = offstep.AdamW([param], moments=moments, offload_gradients=True)
            param.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            entry, copied = optimizer.state[param], copy.deepcopy(optimizer.state[param])
            if os.fork() == 0:
                for use in (entry["exp_avg"].sum, lambda: torch.save(entry, io.BytesIO())):
                    try:
                        use()
                    except RuntimeError as error:
                        print("does not inherit" in str(error))
                print(bool(copied["exp_avg"].all()), flush=True)
                os._exit(0)
            print(os.wait()[1] == 0, flush=True)
    """)
    assert printed.split() == ["True"] * 8


ODD = {
    "betas": [
        collections.UserList([0.5, 0.75]),
        collections.deque([fractions.Fraction(1, 2), np.float32(0.75)]),
        np.array([0.5, 0.75]),
        torch.tensor([0.5, 0.75]),
        collections.namedtuple("Betas", "first second")(0.5, 0.75),
    ],
    "lr": [fractions.Fraction(1, 8), decimal.Decimal("0.125"), np.float64(0.125), np.array(0.125)],
    "seed": [np.int64(5)],
    "maximize": [np.True_],
}
USUAL = {"betas": (0.5, 0.75), "lr": 0.125, "seed": 5, "maximize": True}


@pytest.mark.parametrize("where", ["constructor", "group", "later"])
@pytest.mark.parametrize(("key", "value"), [(k, v) for k, values in ODD.items() for v in values])
def test_hyperparameters_of_any_type_that_trains_are_saved(key, value, where, tmp_path):
    params, others = IN_PLACE.params(), IN_PLACE.params()
    group = {"params": params, **({key: value} if where == "group" else {})}
    optimizer = IN_PLACE.adamw([group], **{key: value} if where == "constructor" else {})
    expected = IN_PLACE.adamw(others, **{key: USUAL[key]})
    if where == "later":
        optimizer.param_groups[0][key] = value
    optimizer.param_groups[0]["extra"] = collections.UserDict(sizes=range(2), odd=value)
    optimizer.save(tmp_path)
    optimizer.load(tmp_path)
    assert optimizer.param_groups[0].pop("extra")["sizes"] == (0, 1)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    run(optimizer, params, [0, 1])
    run(expected, others, [0, 1])
    assert_same_bits(snapshot(optimizer), snapshot(expected))


def test_a_state_dict_must_be_a_dict():
    with pytest.raises(TypeError, match="must be a dict, not a str"):
        IN_PLACE.adamw(IN_PLACE.params()).load_state_dict("optimizer.pt")


@pytest.mark.parametrize("entry", [torch.zeros(3), np.zeros(3), [1], "x"])
def test_an_entry_that_is_no_dict_is_named_and_the_state_survives(route, entry):
    params, others = route.params(), route.params()
    optimizer, expected = route.adamw(params), route.adamw(others)
    run(optimizer, params, [0])
    own, optimizer.state[params[1]] = optimizer.state[params[1]], entry
    with pytest.raises(TypeError, match=r"state of parameter 1 .* must be a dict"):
        run(optimizer, params, [1])
    optimizer.state[params[1]] = own
    run(optimizer, params, [1])
    run(expected, others, [0, 1])
    assert_same_bits(snapshot(optimizer), snapshot(expected))


def test_hyperparameters_in_arrays_may_be_edited_in_place_and_are_saved_as_numbers():
    params = IN_PLACE.params()
    optimizer, twin = IN_PLACE.adamw(params), Twin(params)
    lr, betas = np.array(0.1), np.array([0.9, 0.99])
    optimizer.param_groups[0].update(lr=lr, betas=betas)
    for step in range(3):
        twin.optimizer.param_groups[0].update(lr=float(lr), betas=tuple(betas.tolist()))
        twin.step_beside(optimizer, [step])
        saved = optimizer.state_dict()["param_groups"][0]
        assert (type(saved["lr"]), type(saved["betas"])) == (float, tuple)
        lr *= 0.5
        betas[0] -= 0.1
    twin.check(optimizer)
