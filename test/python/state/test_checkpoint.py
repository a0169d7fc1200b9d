"""save() and load() in one process."""

import _thread
import copy
import fcntl
import json
import os
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import offstep
from support import (
    IN_PLACE,
    PRECISIONS,
    Route,
    assert_same_bits,
    loss_of,
    run,
    snapshot,
    train,
)

FIXTURE = Path(__file__).parents[1] / "checkpoint-v1"


def stepped(route=IN_PLACE, steps=2, dtype=torch.float32, shapes=((700, 500), (3,)), **options):
    params = route.params(dtype, shapes)
    optimizer = route.adamw(params, **options)
    run(optimizer, params, range(steps))
    return optimizer


def shard_in(folder):
    (shard,) = folder.glob("*.safetensors")
    return shard


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model_first", [True, False])
def test_a_resumed_run_is_bit_identical_after_an_accumulated_overlapped_step(
    route, precision, model_first, tmp_path
):
    dtype, options = PRECISIONS[precision]

    def start(**more):
        model = route.model(dtype)
        optimizer = route.adamw(model.parameters(), offload_gradients=True, **options, **more)
        optimizer.overlap_forward(model)
        return model, optimizer

    settings = {"lr": 0.01, "betas": (0.8, 0.9), "seed": 2**63 + 1}
    unbroken, saving = start(**settings), start(**settings)
    for model, optimizer in (unbroken, saving):
        train(model, optimizer, 2, micro_batches=2)
    saving[1].save(tmp_path)
    weights = copy.deepcopy(saving[0].state_dict())

    resumed = start(bucket_bytes=1)
    loads = [lambda: resumed[0].load_state_dict(weights), lambda: resumed[1].load(tmp_path)]
    for load in loads if model_first else loads[::-1]:
        load()
    for model, optimizer in (unbroken, saving, resumed):
        train(model, optimizer, 2, micro_batches=2)
        assert_same_bits(snapshot(optimizer), snapshot(unbroken[1]))


def test_a_live_optimizer_goes_back_to_its_checkpoint(route, tmp_path):
    params = route.params()
    params[1].requires_grad_(False)
    optimizer = route.adamw(params, amsgrad=True)
    run(optimizer, params[2:], range(2))
    optimizer.save(tmp_path)
    saved = snapshot(optimizer)[1]
    run(optimizer, params, range(3))
    optimizer.load(tmp_path)
    assert_same_bits(snapshot(optimizer)[1], saved)
    assert sorted(saved) == [2, 3, 4]
    run(optimizer, params, [0])
    assert_same_bits(optimizer.state[params[0]]["exp_avg"], 0.1 * params[0].grad.cpu())


@pytest.mark.parametrize("source", PRECISIONS)
def test_a_checkpoint_is_converted_to_any_other_precision(source, tmp_path):
    dtype, options = PRECISIONS[source]
    saved = stepped(dtype=dtype, **options)
    saved.save(tmp_path)
    expected = saved.state_dict()["state"][0]
    for other_dtype, other_options in PRECISIONS.values():
        if other_options.get("moments") == "int8" != options.get("moments"):
            continue  # that rounds, as test_int8.py checks
        loaded = stepped(Route("cpu", "stream"), 1, other_dtype, **other_options)
        loaded.load(tmp_path)
        for key, value in loaded.state_dict()["state"][0].items():
            kept = key != "master_remainder" or (key in expected and other_dtype == dtype)
            assert_same_bits(value, expected[key].to(value.dtype) if kept else value * 0)


def test_what_schedulers_and_users_put_in_the_groups_comes_back(tmp_path):
    def make(**extra):
        params = IN_PLACE.params()
        optimizer = offstep.AdamW(
            [{"params": params[:2], **extra}, {"params": []}, {"params": params[2:]}]
        )
        return params, optimizer

    extra = {"lr": torch.tensor(0.5), "name": "décay", "plan": {1: [None, (True, float("inf"))]}}
    params, saved = make(**extra)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(saved, 0.1, total_steps=9)
    run(saved, params, [0])
    scheduler.step()
    saved.save(tmp_path)
    _, loaded = make()
    loaded.load(tmp_path)
    assert repr(loaded.state_dict()["param_groups"][1:]) == repr(
        saved.state_dict()["param_groups"][1:]
    )
    assert loaded.state_dict()["param_groups"][0] == saved.state_dict()["param_groups"][0]
    assert isinstance(loaded.param_groups[0]["lr"], torch.Tensor)
    saved.param_groups[1]["hook"] = print
    with pytest.raises(TypeError, match="'hook' in parameter group 1"):
        saved.save(tmp_path)


def test_a_checkpoint_from_before_the_first_step_is_a_fresh_start(tmp_path):
    stepped(steps=0, lr=0.25).save(tmp_path)
    optimizer = stepped()
    optimizer.load(tmp_path)
    assert not optimizer.state
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_a_checkpoint_that_c_saved_brings_its_hyperparameters(tmp_path):
    saved = stepped(lr=0.25, betas=(0.5, 0.75), maximize=True)
    saved._session.engine.call("save", bytes(tmp_path), b"epoch 3", False)
    loaded = stepped(steps=0)
    loaded.load(tmp_path)
    assert loaded.state_dict()["param_groups"] == saved.state_dict()["param_groups"]
    assert_same_bits(snapshot(loaded)[1], snapshot(saved)[1])


def test_the_version_1_checkpoint_opens_whole():
    """Two ranks saved it, after two steps on gradients of 1, 2, 3 and so on, from weights of 1."""
    shapes = [
        ((5, 7), torch.bfloat16),
        ((1,), torch.float16),
        ((0,), torch.float32),
        ((2, 3), torch.float32),
    ]
    params = [nn.Parameter(torch.ones(shape, dtype=dtype)) for shape, dtype in shapes]
    groups = [{"params": params[:2]}, {"params": params[2:], "amsgrad": True}]
    optimizer = offstep.AdamW(groups, master_weights=True)
    optimizer.load(FIXTURE)
    settings = {"lr": 2**-12, "betas": (0.5, 0.75), "eps": 0, "weight_decay": 0, "seed": 7}
    assert optimizer.param_groups[0].items() >= {**settings, "name": "first"}.items()
    assert optimizer.param_groups[1].items() >= {**settings, "maximize": True}.items()
    for param, sign in zip(params, [1, 1, -1, -1], strict=True):
        gradient = torch.arange(1.0, param.numel() + 1).view(param.shape)
        entry = optimizer.state[param]
        assert entry["step"] == 2
        torch.testing.assert_close(
            entry["exp_avg"].float(), sign * 0.75 * gradient, rtol=2**-6, atol=0
        )
        for key in ("exp_avg_sq", "max_exp_avg_sq")[: 1 + (sign < 0)]:
            torch.testing.assert_close(entry[key].float(), 0.4375 * gradient**2, rtol=2**-6, atol=0)
    # The master weight is 1 - 2^-11, which is 2^13 of fp32's last places below 1.
    remainder = optimizer.state[params[0]]["master_remainder"].float()
    torch.testing.assert_close(remainder, torch.full((5, 7), -(2.0**13)), rtol=0.01, atol=0)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def edit_manifest(folder, old, new):
    manifest = folder / "manifest.json"
    assert old in manifest.read_text()
    manifest.write_text(manifest.read_text().replace(old, new))


def swap_in_a_foreign_shard(folder):
    stepped(steps=3).save(folder / "other")
    shutil.copy(shard_in(folder / "other"), shard_in(folder))


def reformat(folder):
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=1))


def replace_with_a_pipe(path):
    path.unlink()
    os.mkfifo(path)


SHARD = r"offstep-\w+-0\.safetensors"
DAMAGE = {
    "truncated": (lambda f: os.truncate(shard_in(f), 2_000_000), f"{SHARD}: it has 2000000 bytes"),
    "last byte": (lambda f: flip(shard_in(f), -1), f"{SHARD}: its bytes from 2097152 .* damaged"),
    "header": (lambda f: flip(shard_in(f), 100), f"{SHARD}: its bytes from 0 "),
    "missing": (lambda f: shard_in(f).unlink(), f"{SHARD}: this shard is missing"),
    "foreign": (swap_in_a_foreign_shard, f"{SHARD}: .* of another checkpoint"),
    "pipe": (lambda f: replace_with_a_pipe(shard_in(f)), f"{SHARD}: it is not a regular file"),
    "edited": (lambda f: edit_manifest(f, '"step":2', '"step":3'), "manifest.json: .* edited"),
    "newer": (lambda f: edit_manifest(f, '"version":1', '"version":9'), "version 9, .* Upgrade"),
    "cut": (lambda f: os.truncate(f / "manifest.json", 300), "manifest.json: it is cut short"),
    "reformatted": (reformat, "manifest.json: it has been reformatted"),
    "huge": (lambda f: os.truncate(f / "manifest.json", 2**40), "over the limit of 67.1 MB"),
    "deep": (lambda f: (f / "manifest.json").write_text("[" * 10**7), "limit of 8"),
    "not ours": (lambda f: (f / "manifest.json").write_text('{"a": 1}'), "not offstep's"),
    "no manifest": (lambda f: (f / "manifest.json").unlink(), "manifest.json: No such file"),
    "other shape": (lambda f: stepped(shapes=[(500, 700), (3,)]).save(f), "another model's"),
    "other count": (lambda f: stepped(shapes=[(700, 500)]).save(f), r"sizes \[1\], but .* \[2\]"),
    "amsgrad": (lambda f: stepped(amsgrad=True).save(f), "with amsgrad, and this .* without"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_checkpoint_is_refused_by_name_and_changes_nothing(damage, tmp_path):
    stepped(lr=0.5).save(tmp_path)
    spoil, message = DAMAGE[damage]
    spoil(tmp_path)
    for steps in (0, 1):
        optimizer, untouched = stepped(steps=steps), stepped(steps=steps)
        with pytest.raises((ValueError, OSError), match=message):
            optimizer.load(tmp_path)
        assert len(optimizer.state) == 2 * steps
        for each in (optimizer, untouched):
            run(each, each.param_groups[0]["params"], [5])
        assert_same_bits(snapshot(optimizer), snapshot(untouched))


def test_saving_does_not_follow_a_model_that_has_left_its_device(tmp_path):
    saved, loaded = stepped(), stepped(steps=0)
    expected = snapshot(saved)[1]
    saved.zero_grad()
    for param in saved.param_groups[0]["params"]:
        torch.utils.swap_tensors(param, nn.Parameter(torch.empty_like(param, device="meta")))
    saved.save(tmp_path)
    loaded.load(tmp_path)
    assert_same_bits(snapshot(loaded)[1], expected)


def test_named_parameters_in_another_order_are_refused(tmp_path):
    def named(names):
        params = IN_PLACE.params(shapes=[(3,), (3,)])
        return offstep.AdamW([{"params": params, "param_names": names}])

    named(["q", "k"]).save(tmp_path)
    named(["module.q", "module.k"]).load(tmp_path)
    with pytest.raises(ValueError, match="'q' where this optimizer has 'k'"):
        named(["k", "q"]).load(tmp_path)


def test_ctrl_c_during_a_load_leaves_it_whole(tmp_path):
    saved, loaded = stepped(lr=0.5), stepped(steps=5)
    saved.save(tmp_path)
    lock = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)  # holds the load up inside the library

    def interrupt():
        while len(os.listdir("/proc/self/fd")) <= open_files:
            time.sleep(0.01)
        time.sleep(0.2)
        _thread.interrupt_main()
        os.close(lock)

    open_files = len(os.listdir("/proc/self/fd"))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        loaded.load(tmp_path)
    assert_same_bits(snapshot(loaded)[1], snapshot(saved)[1])
    assert loaded.param_groups[0]["lr"] == 0.5


def test_a_checkpoint_in_another_memory_format_is_refused(tmp_path):
    saved = stepped(shapes=[(2, 3, 4, 5)])
    saved.save(tmp_path)
    param = nn.Parameter(torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last))
    with pytest.raises(ValueError, match=r"is \[2, 3, 4, 5\] in order \[0, 2, 3, 1\]"):
        offstep.AdamW([param]).load(tmp_path)


@pytest.mark.parametrize("mode", ["offload_gradients", "step_in_backward"])
def test_saving_with_gradients_pending_raises(route, mode, tmp_path):
    model = route.model()
    optimizer = route.adamw(model.parameters(), **{mode: True})
    loss_of(model, 0).backward()
    with pytest.raises(RuntimeError, match="has not been stepped"):
        optimizer.save(tmp_path)
    assert not list(tmp_path.iterdir())
    optimizer.step()
    optimizer.save(tmp_path)  # before zero_grad()
    if mode == "offload_gradients":
        loss_of(model, 0).backward()
        model.zero_grad()
        optimizer.save(tmp_path)


def test_save_deletes_only_its_own_files(tmp_path):
    name = "offstep-0123456789abcdef"
    others = ["model.safetensors", f"{name}-0.safetensors", f"{name}.draft", "notes.txt"]
    for other in others:
        (tmp_path / other).write_text("the user's own")
    optimizer = stepped()
    optimizer.save(tmp_path)
    (first,) = {path.name for path in tmp_path.glob("*.safetensors")} - set(others)
    others.append(Path(shutil.copy(tmp_path / first, tmp_path / f"{first}.bak")).name)
    optimizer.save(tmp_path)
    left = {path.name for path in tmp_path.iterdir()}
    assert len(left - {*others, "manifest.json"}) == 1
    assert left >= set(others) and first not in left

    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    with pytest.raises(ValueError, match="would be overwritten"):
        optimizer.save(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == left


@pytest.mark.parametrize(
    "path",
    ["a b/été 日本語/", "./x/../y//", Path("as path"), b"not \xff utf-8", "-dash"],
    ids=ascii,
)
def test_paths_as_people_write_them(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved, loaded = stepped(), stepped(steps=0)
    saved.save(path)
    loaded.load(path)
    assert_same_bits(snapshot(loaded)[1], snapshot(saved)[1])


def test_a_path_that_cannot_be_a_checkpoint_is_named(tmp_path):
    optimizer, file = stepped(), tmp_path / "optimizer.pt"
    file.write_text("kept")
    for call in (optimizer.save, optimizer.load):
        with pytest.raises(OSError, match=r"optimizer\.pt"):
            call(file)
        with pytest.raises(TypeError, match="folder"):
            call(None)
        for path in ("", f"{tmp_path}\0x"):
            with pytest.raises(ValueError, match="path"):
                call(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        optimizer.load(tmp_path / "absent")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]


def test_a_limit_on_file_sizes_leaves_the_last_checkpoint(tmp_path):
    stepped(steps=1).save(tmp_path)
    optimizer, limits = stepped(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write .*{SHARD}: File too large"):
            optimizer.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list(tmp_path.iterdir())) == 2
    optimizer.load(tmp_path)
    assert optimizer.state_dict()["state"][0]["step"] == 1


def test_optimizers_that_save_to_one_folder_take_turns(tmp_path):
    """As DDP's ranks do, if each calls save()."""
    optimizers, errors = [stepped(steps=steps) for steps in (1, 2, 3)], []

    def save_and_load(optimizer):
        try:
            for _ in range(4):
                optimizer.save(tmp_path)
                optimizer.load(tmp_path)
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=save_and_load, args=[each]) for each in optimizers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not errors
    assert len(list(tmp_path.iterdir())) == 2


def test_a_saved_state_dict_is_sent_to_load_state_dict(tmp_path):
    optimizer = stepped(shapes=[(3,)])
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    with pytest.raises(OSError, match=r"is a file.* load_state_dict"):
        optimizer.load(tmp_path / "optimizer.pt")


def test_version_2_opens_with_its_clipping_history():
    """It took one step, on gradients of ones that were clipped to half."""
    params = IN_PLACE.params(shapes=[(9,), (16,)])
    optimizer = IN_PLACE.adamw(params, step_in_backward=True, clipping="running")
    optimizer.load(FIXTURE.with_name("checkpoint-v2"))
    history = optimizer.state_dict()["running_clipping"]
    assert history == {"norm_shares": pytest.approx([9 / 25, 16 / 25]), "limit": 2.5}
    for param in params:
        expected = {
            "exp_avg": torch.full_like(param, 1 / 4),
            "exp_avg_sq": param.detach() * 0 + 1 / 16,
        }
        torch.testing.assert_close(optimizer.state[param], expected | {"step": torch.tensor(1.0)})
