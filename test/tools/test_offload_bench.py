"""offload-bench step and tune, and its command line."""

import json
import re

import pytest
import torch

import offstep
from commands import ON_THE_DOUBLE, attempt, bench_json, output_of


@pytest.mark.parametrize(
    ("word", "count"),
    [("1.5M", 1_500_000), ("0.002b", 2_000_000), ("7e5", 700_000), ("33", 33), ("1", 1)],
)
def test_step_reports_its_speed_beside_the_roof(word, count):
    result = bench_json("step", "--params", word, "--threads", 3)
    assert (result["params"], result["threads"]) == (count, 3)
    assert result["params_per_second"] == pytest.approx(count / result["step_seconds"], rel=1e-4)
    assert result["roof_fraction"] == pytest.approx(
        result["roof_seconds"] / result["step_seconds"], rel=1e-2
    )
    assert result["simd_target"] in output_of("offload-bench", "step", "--params", word)


def test_step_covers_every_precision_in_place_and_streamed():
    rows = bench_json("step", "20M", "--all", "--repeats=1")
    found = {
        (row["dtype"], row["master_weights"], row["moments"], row["transfer"]): row["host_bytes"]
        for row in rows
    }
    in_place = {
        ("bf16", False, "bf16"): 4,
        ("bf16", False, "int8"): 2,
        ("bf16", True, "bf16"): 6,
        ("bf16", True, "fp32"): 10,
        ("fp16", True, "fp32"): 10,
        ("fp32", False, "fp32"): 8,
    }
    expected = {}
    for precision, size in in_place.items():
        expected[(*precision, "in_place")] = size * 20e6
        expected[(*precision, "stream")] = (size + (8 if precision[0] == "fp32" else 4)) * 20e6
    assert found == pytest.approx(expected, abs=0.2 * 20e6)


def test_step_takes_the_optimizers_options_and_writes_a_trace(tmp_path):
    flags = ["--master-weights", "--moments=int8", "--transfer=stream", "--bucket-bytes=1MiB"]
    trace = tmp_path / "trace.json"
    result = bench_json("step", "--params=3M", "--repeats=2", "--trace", trace, *flags)
    chosen = [result[key] for key in ("master_weights", "moments", "transfer", "bucket_bytes")]
    assert chosen == [True, "int8", "stream", 2**20]
    updates = [event for event in json.loads(trace.read_text()) if event["name"] == "update"]
    assert sum(event["args"]["elements"] for event in updates) == 3 * 3e6  # one step warms up


def test_step_on_a_gpu_measures_the_link_which_bounds_the_roof():
    result = bench_json("step", "--gpu=1", "--params=2M", "--repeats=1", **ON_THE_DOUBLE)
    link = result["link_bytes_per_second"]
    assert (result["backend"], set(link)) == ("cuda", {"to_host", "to_device", "both"})
    assert result["roof_seconds"] >= 0.999 * 4e6 / link["both"] > 0
    refused = attempt("offload-bench", "step", "--gpu=7", "--params=2M", **ON_THE_DOUBLE)
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)


def test_tune_prints_arguments_that_the_optimizer_takes():
    printed = output_of("offload-bench", "tune", "--params=1M", "--seconds=0.3")
    pasted = re.search(r"offstep\.AdamW +(.*)", printed)[1]
    options = eval(f"dict({pasted})")
    stats = offstep.AdamW([torch.zeros(1, requires_grad=True)], **options).stats()
    assert options == {key: stats[key] for key in ("threads", "bucket_bytes")}


def test_tune_tries_each_socket_and_other_threads_and_buckets():
    machine = {"HWLOC_SYNTHETIC": "pack:2 numa:1 core:2 pu:1"}
    result = bench_json("tune", "--params=100K", "--seconds=600", **machine)  # it ends when done
    tried = {key: {trial[key] for trial in result["trials"]} for key in result["trials"][0]}
    assert result["untried"] == 0
    assert {"0", "1"} <= tried["cpunodebind"]
    assert {1, 2, 3} <= tried["threads"]
    assert {2**20, 2**26} <= tried["bucket_bytes"]


def test_tune_says_what_it_had_no_time_for():
    assert bench_json("tune", "--params=200M", "--seconds=0.1")["untried"] > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *(
            ([command, "--params", word], "--params")
            for command in ("step", "plan")
            for word in ("x", "B", "0", "1.5", "1GB", "nan", "1,5B", "-1", "1e99")
        ),
        (["step", "--params", "100T"], "need 800 TB of host memory"),
        (["tune", "--params", "100T"], "of host memory"),
        (["step", "--threads", "0"], "--threads"),
        (["step", "--threads", "010"], "--threads"),
        (["step", "--moments", "int4"], "--moments"),
        (["step", "--bucket-bytes", "big"], "--bucket-bytes"),
        (["step", "--all", "--moments", "int8"], "--all cannot be used with --moments"),
        (["step", "--params=1", "--trace", "/no/such/folder/trace"], "cannot write a trace"),
        (["step", "--bucket-bytes", "4"], "--bucket-bytes"),
        (["step", "--fast"], '"--fast" is not an argument of step'),
        (["plan", "7B", "--moments", "int8"], '"--moments" is not an argument of plan'),
        (["pln", "7B"], '"pln" is not a command'),
        (["tune", "--seconds", "nan"], "--seconds"),
        (["plan"], "--params"),
        (["plan", "1B", "--ranks", "0"], "--ranks"),
        (["plan", "1B", "--accumulation", "1.5"], "--accumulation"),
        ([], "step"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(arguments, cause):
    done = attempt("offload-bench", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr
