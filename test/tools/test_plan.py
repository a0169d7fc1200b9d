"""offload-bench plan."""

import json
import struct
import sys

import pytest
import torch
from safetensors.torch import save_file

from commands import ON_THE_DOUBLE, attempt, bench_json, output_of

TRAIN = """
import gc, json, re, sys, torch, offstep

def resident():
    return 1024 * int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1])

def taken(count, options):
    params = [torch.ones(count, dtype=torch.bfloat16, requires_grad=True) for _ in range(16)]
    gc.collect()  # the last run
    before = resident()
    optimizer = offstep.AdamW(params, transfer="stream", **options)
    sum(param[0] for param in params).backward()
    optimizer.step()
    optimizer.zero_grad()
    grown = resident() - before
    optimizer.close()
    return grown

runs = json.loads(sys.argv[1])
taken(1000, runs[-1])  # loads the code, and starts the threads
print([taken(6_250_000, options) for options in runs])
"""


def options_of(*arguments, **environment):
    rows = bench_json("plan", *arguments, **environment)["options"]
    return {(row["precision"], row["mode"]): row for row in rows}


def test_host_memory_is_what_the_kernel_charges_a_real_run():
    runs = {
        ("default", "plain"): {},
        ("int8 moments", "plain"): {"moments": "int8"},
        ("master weights", "offload_gradients"): {
            "master_weights": True,
            "offload_gradients": True,
        },
    }
    frees = {"MALLOC_MMAP_THRESHOLD_": 65536}  # so that malloc gives the gradients back
    taken = output_of(sys.executable, "-c", TRAIN, json.dumps(list(runs.values())), **frees)
    planned = options_of("100M")
    assert [planned[row]["host_bytes"] for row in runs] == pytest.approx(
        json.loads(taken), rel=0.05
    )


def test_ranks_divide_memory_and_micro_batches_multiply_the_work_to_hide():
    one, four = options_of("8B"), options_of("--params=8B", "--ranks=4", "--accumulation=3")
    assert one["default", "plain"]["host_bytes"] == pytest.approx(64e9, rel=0.01)
    assert one["int8 moments", "offload_gradients"]["host_bytes"] <= 6.2 * 8e9
    assert four["default", "plain"]["host_bytes"] == pytest.approx(16e9, rel=0.02)
    assert one["default", "plain"]["gpu_bytes"] == 32e9
    assert 16e9 < one["default", "offload_gradients"]["gpu_bytes"] < 18e9
    assert four["default", "FSDP2"]["gpu_bytes"] < 11e9
    row = four["default", "offload_gradients"]
    assert row["seconds_to_hide"] == pytest.approx(
        row["step_seconds"] + 3 * row["backward_seconds"]
    )
    assert [mode for name, mode in four if name == "default" and "step_in_backward" in mode] == [
        "FSDP2, step_in_backward"
    ]


def test_a_slow_link_sets_the_time():
    row = options_of("1B", "--link=0.01")["default", "offload_gradients"]
    assert (row["step_seconds"], row["backward_seconds"]) == pytest.approx((200, 200))


def test_it_fits_only_within_the_hosts_memory_and_the_gpus():
    assert (bench_json("plan", "1M")["fits"], bench_json("plan", "100T")["fits"]) == (True, False)
    result = bench_json("plan", "1M", **ON_THE_DOUBLE)
    assert (result["total_gpu_bytes"], result["link_source"]) == (24e9, "measured")
    table = output_of("offload-bench", "plan", "100T", **ON_THE_DOUBLE)
    assert "no: both" in table
    assert "It does not fit" in table


def test_a_folder_counts_each_trained_tensor_once(tmp_path):
    first = {"embedding": torch.zeros(50, 8), "mask.bias": torch.ones(1, 1, 9, 9)}
    second = {"scale": torch.zeros((), dtype=torch.bfloat16), "ids": torch.arange(9)}
    save_file(first, tmp_path / "a.safetensors", metadata={"format": "pt"})
    save_file(second, tmp_path / "b.safetensors")
    assert bench_json("plan", tmp_path)["params"] == 401
    assert bench_json("plan", tmp_path / "a.safetensors")["params"] == 400

    save_file({"the same, under another name": torch.zeros(401)}, tmp_path / "whole.safetensors")
    index = {"weight_map": {"embedding": "a.safetensors", "scale": "b.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert bench_json("plan", tmp_path)["params"] == 401


@pytest.mark.parametrize(
    ("config", "saves_output", "is_tied"),
    [
        (None, False, True),
        (None, True, False),
        (b'{"tie_word_embeddings": false}', False, False),
        (b'\xef\xbb\xbf{"tie_word_embeddings": true}\r\n', True, True),
        (b'{"limit": Infinity}', False, True),
    ],
)
def test_a_tied_embeddings_gradient_counts_three_times(tmp_path, config, saves_output, is_tied):
    tensors = {"model.embed_tokens.weight": torch.zeros(50, 8), "norm.weight": torch.zeros(8)}
    if saves_output:
        tensors["lm_head.weight"] = torch.zeros(50, 8)
    save_file(tensors, tmp_path / "model.safetensors")
    if config:
        (tmp_path / "config.json").write_bytes(config)
    result = bench_json("plan", tmp_path)
    params = 408 + 400 * (saves_output and not is_tied)
    assert result["params"] == params
    for row in result["options"][:3]:
        assert row["gpu_bytes"] == 2 * (2 * params + 2 * 400 * is_tied)


def test_a_folder_of_hugging_faces_cache_is_followed(tmp_path):
    for revision, count in (("old", 5), ("new", 7)):
        (tmp_path / "snapshots" / revision).mkdir(parents=True)
        save_file({"w": torch.zeros(count)}, tmp_path / f"snapshots/{revision}/model.safetensors")
    (tmp_path / "refs").mkdir()
    (tmp_path / "refs/main").write_text("new")
    assert bench_json("plan", tmp_path)["params"] == 7


def with_header(header):
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("pytorch_model.bin", b"", "no .safetensors file"),
        ("model.safetensors", b"", "cut short"),
        ("model.safetensors", with_header({"w": {}})[:-1], "cut short"),
        ("model.safetensors", b"version https://", "Git LFS"),
        ("model.safetensors", with_header([1]), "not a JSON object"),
        ("model.safetensors", with_header({}), "no parameters"),
        ("model.safetensors", with_header({"w": {"dtype": "F32", "shape": [-1]}}), "no valid"),
        ("model.safetensors", with_header({"w": {"dtype": "F32", "shape": [2**40] * 2}}), "large"),
        ("model.safetensors", with_header({"w": {"dtype": "U8", "shape": [9]}}), "quantized"),
        ("model-00002-of-00002.safetensors", b"", "only 1 of a model's 2 shards"),
        ("model.safetensors.index.json", b"{", "weight_map"),
        ("model.safetensors.index.json", b'{"weight_map": {"w": "gone"}}', "gone"),
    ],
)
def test_a_bad_folder_gets_one_line_with_the_cause(tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    done = attempt("offload-bench", "plan", tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr.replace(str(tmp_path), "")
