"""OFFSTEP_TRACE."""

import json
import resource
from collections import Counter
from itertools import pairwise

import pytest
import torch

from support import IN_PLACE, assert_same_bits, run, snapshot, train


def spans_by_track(path):
    events = json.loads(path.read_text())
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    return {
        name.partition(",")[0]: [e for e in events if e["ph"] == "X" and e["tid"] == track]
        for track, name in names.items()
    }


def test_a_trace_has_every_copy_and_update_in_order_and_changes_no_result(
    streamed, tmp_path, monkeypatch
):
    results = []
    for path in ("", tmp_path / "trace.json"):
        monkeypatch.setenv("OFFSTEP_TRACE", str(path))
        model = streamed.model(torch.bfloat16)
        optimizer = streamed.adamw(model.parameters(), offload_gradients=True, bucket_bytes=20000)
        train(model, optimizer, 3, micro_batches=2)
        results.append(snapshot(optimizer))
    assert_same_bits(*results)

    tracks = spans_by_track(path)  # while the optimizer is still open
    assert [span["name"] for span in tracks["calls"]] == ["step"] * 3
    elements = Counter()
    for spans in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in pairwise(spans))
        for span in spans:
            elements[span["name"]] += span.get("args", {}).get("elements", 0)
    count = sum(param.numel() for param in model.parameters())
    assert [elements[name] / count for name in ("norm", "sum", "update", "copy up")] == [3] * 4
    assert elements["copy down"] == 7 * count  # the weights come once
    assert tracks["copies to the host"][0]["ts"] < tracks["copies to the device"][0]["ts"]


def test_two_optimizers_write_a_file_each_whatever_their_tensors_are_called(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFSTEP_TRACE", str(tmp_path / "trace.json"))
    (tmp_path / "trace.json").write_text("an older and longer file" * 1000)
    optimizers = []
    for steps in (1, 2):
        params = IN_PLACE.params(shapes=[(5,)])
        optimizers.append(IN_PLACE.adamw([{"params": params, "param_names": ['"a\\b"\né']}]))
        run(optimizers[-1], params, range(steps))
    found = [
        len(spans_by_track(tmp_path / name)["calls"]) for name in ("trace.json", "trace-1.json")
    ]
    assert found == [1, 2]


def test_a_trace_that_cannot_start_raises_before_any_update(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFSTEP_TRACE", str(tmp_path / "missing/trace.json"))
    params = IN_PLACE.params()
    with pytest.raises(OSError, match=r"cannot write a trace to .*missing"):
        run(IN_PLACE.adamw(params), params, [0])
    assert_same_bits(params, IN_PLACE.params())


def test_a_full_disk_ends_the_trace_whole_and_training_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFSTEP_TRACE", str(tmp_path / "trace.json"))
    params = IN_PLACE.params()
    optimizer = IN_PLACE.adamw(params)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        with pytest.warns(RuntimeWarning, match="ends here: File too large") as warned:
            run(optimizer, params, range(40))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (len(warned), optimizer.state[params[0]]["step"]) == (1, 40)
    assert 0 < len(spans_by_track(tmp_path / "trace.json")["calls"]) < 40


def test_a_rebuilt_engine_leaves_the_earlier_trace(tmp_path, monkeypatch):
    monkeypatch.setenv("OFFSTEP_TRACE", str(tmp_path / "trace.json"))
    params = IN_PLACE.params(shapes=[(5,)])
    optimizer = IN_PLACE.adamw(params)
    run(optimizer, params, range(3))
    params[0].grad, params[0].data = None, params[0].data.bfloat16()
    run(optimizer, params, [3])
    found = {path.name: len(spans_by_track(path)["calls"]) for path in tmp_path.iterdir()}
    assert found == {"trace.json": 3, "trace-1.json": 1}
