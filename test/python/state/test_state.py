import copy
import io
import pickle

import pytest
import torch

import offstep
from support import IN_PLACE, PRECISIONS, Twin, assert_same_bits, give_gradients, run, snapshot


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model_first", [False, True])
def test_a_resumed_run_has_the_same_bits(route, precision, model_first):
    dtype, options = PRECISIONS[precision]
    params = route.params(dtype)
    optimizer = route.adamw(params, lr=0.01, amsgrad=True, seed=7, **options)
    run(optimizer, params, range(3))
    weights, state = saved_and_loaded(([p.detach() for p in params], optimizer.state_dict()))
    run(optimizer, params, range(3, 6))

    fresh = route.params(dtype)
    resumed = route.adamw(fresh, **options)
    loads = [
        lambda: resumed.load_state_dict(state),
        lambda: [p.data.copy_(w) for p, w in zip(fresh, weights, strict=True)],
    ]
    for load in reversed(loads) if model_first else loads:
        load()
    run(resumed, fresh, range(3, 6))
    assert_same_bits(snapshot(resumed), snapshot(optimizer))


@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}])
def test_a_run_moves_to_torch_and_back(route, kind):
    params = route.params()
    twin, first = Twin(params, lr=0.01), route.adamw(params, lr=0.01)
    twin.step_beside(first, [0, 1])
    theirs = torch.optim.AdamW(params, **kind)
    state = saved_and_loaded(first.state_dict())
    state["param_groups"][0].update(kind)
    theirs.load_state_dict(state)
    twin.step_beside(theirs, [2, 3])
    last = route.adamw(params)
    last.load_state_dict(theirs.state_dict())
    twin.step_beside(last, [4, 5])
    twin.check(last)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights_that_torch_has_cast_are_dropped(dtype):
    params = IN_PLACE.params(dtype)
    optimizer, theirs = offstep.AdamW(params, master_weights=True), torch.optim.AdamW(params)
    run(optimizer, params, [0])
    theirs.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    optimizer.load_state_dict(theirs.state_dict())
    entry = optimizer.state[params[1]]
    assert not entry["master_remainder"].any()
    assert entry["exp_avg"].any()


def test_the_state_is_empty_at_first_and_then_views_that_outlive_close(route):
    params = route.params()
    optimizer = route.adamw(params)
    give_gradients(params, 0)
    optimizer.clip_grad_norm_(1e9)
    assert not optimizer.state
    optimizer.step()
    entry = optimizer.state_dict()["state"][1]
    assert (entry["step"].dtype, entry["exp_avg"].device.type) == (torch.float32, "cpu")
    run(optimizer, params, [1])
    expected = snapshot(optimizer)[1][1]
    optimizer.close()
    optimizer.close()
    assert_same_bits(entry, expected)
    for call in (optimizer.step, optimizer.state_dict, optimizer.stats):
        with pytest.raises(RuntimeError, match="closed"):
            call()


def test_loading_replaces_all_of_a_live_state(route):
    params = route.params()
    twin, optimizer = Twin(params), route.adamw(params)
    give_gradients(params[:2], 0)
    twin.step()
    optimizer.step()
    early = saved_and_loaded(twin.optimizer.state_dict())
    twin.step_beside(optimizer, [1, 2])
    optimizer.load_state_dict(optimizer.state_dict())
    twin.check(optimizer)
    optimizer.load_state_dict(early)
    twin.optimizer.load_state_dict(early)
    twin.step_beside(optimizer, [3])
    twin.check(optimizer)


def move_data(entry):
    entry["exp_avg"].data = entry["exp_avg"].data * 2


@pytest.mark.parametrize(
    "edit",
    [
        lambda state, p: state.clear(),
        lambda state, p: state.pop(p),
        lambda state, p: state[p]["exp_avg"].zero_(),
        lambda state, p: state[p]["step"].zero_(),
        lambda state, p: state[p].update(exp_avg_sq=torch.ones(p.shape), step=torch.tensor(9.0)),
        lambda state, p: move_data(state[p]),
    ],
)
def test_an_edit_of_the_state_counts_as_in_torch(route, edit):
    params = route.params()
    twin, optimizer = Twin(params), route.adamw(params)
    twin.step_beside(optimizer, [0, 1])
    edit(optimizer.state, params[1])
    edit(twin.optimizer.state, twin.copies[1])
    twin.step_beside(optimizer, [2, 3])
    twin.check(optimizer)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.pop("state"), "'state' and 'param_groups'"),
        (lambda d: d["param_groups"][0]["params"].pop(), r"sizes \[4\]"),
        (lambda d: d["param_groups"][0].update(lr=-1), "lr must be"),
        (lambda d: d["param_groups"][0].update(amsgrad=True), "no 'max_exp_avg_sq'"),
        (lambda d: d["param_groups"][0].update(decoupled_weight_decay=False), "L2 decay"),
        (lambda d: d["state"][4].pop("exp_avg_sq"), "parameter 4 .* no 'exp_avg_sq'"),
        (lambda d: d["state"][4].update(exp_avg=torch.zeros(3)), r"shape \(3,\)"),
        (lambda d: d["state"][4].update(exp_avg=None), "floating-point tensor"),
        (lambda d: d["state"][4].update(step=-1), "step count"),
        (lambda d: d["state"].update({"4": {}}), "in no group"),
    ],
)
def test_a_bad_state_dict_is_refused_and_changes_nothing(spoil, message):
    params = IN_PLACE.params()
    twin, optimizer = Twin(params), offstep.AdamW(params)
    twin.step_beside(optimizer, [0])
    bad = saved_and_loaded(optimizer.state_dict())
    twin.step_beside(optimizer, [1])
    spoil(bad)
    with pytest.raises((ValueError, TypeError), match=message):
        optimizer.load_state_dict(bad)
    twin.step_beside(optimizer, [2])
    twin.check(optimizer)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_optimizer_goes_on_alone(route, clone):
    params = route.params(torch.bfloat16)
    optimizer = route.adamw(params, master_weights=True)
    run(optimizer, params, [0, 1])
    other = clone(optimizer)
    run(optimizer, params, [2])
    run(other, other.param_groups[0]["params"], [2])
    assert_same_bits(snapshot(other), snapshot(optimizer))
