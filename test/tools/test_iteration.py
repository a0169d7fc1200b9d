"""plan's arithmetic for an iteration, and the benchmark that is held against it."""

import json

import pytest

import iteration
from commands import ROOT, attempt, bench_json, output_of
from machines import PARAMS, ROWS

BENCH = [ROOT / "tools/dev", "bench", "iteration"]
HASTILY = ["--dilation=0.01", "--iterations=1"]
# With 16 equal tensors, the embedding is 1/16 of the bytes, and the head 1/15 of the compute.
# At these rates forward takes 1.5 s, and each byte of a parameter takes host memory 0.16 s.
ROUND = ["16B", "--tokens=5000", "--tflops=100", "--host-bandwidth=100", "--link=1000"]


def planned(mode, *flags):
    plan = bench_json("plan", *ROUND, *flags)
    row = next(x for x in plan["options"] if (x["precision"], x["mode"]) == ("default", mode))
    return (row["least_ratio"] - 1) * plan["compute_seconds"], row


@pytest.mark.parametrize(
    ("name", "ratio", "bound"),
    [
        ("server 16K default", 1.94, "host_memory"),
        ("server 16K step_in_backward", 1.06, "host_memory"),
        ("server 2x8K step_in_backward", 1.58, "host_memory"),
        ("desktop 16K offload_gradients", 1.08, "host_memory"),
        ("desktop 16K offload_gradients int8", 1.02, "none"),
        ("desktop 16K offload_gradients paged", 1.08, "host_memory"),
        ("desktop 16K step_in_backward paged", 1.02, "none"),
        ("desktop 16K offload_gradients paged LoRA", 1.00, "none"),
        # 667 TFLOP of Newton-Schulz, beside 738 or 984 of forward and backward.
        ("server 16K default Muon", 1.90, "none"),
        ("desktop 16K default Muon", 1.68, "none"),
    ],
)
def test_llama_3_8b_has_the_bounds_that_were_worked_out_by_hand(tmp_path, name, ratio, bound):
    assert PARAMS == 8_030_261_248
    plan = iteration.plan(ROWS[name], tmp_path)
    assert (round(plan["least_ratio"], 2), plan["bound"]) == (ratio, bound)
    # Only weights that stay on the GPU need kernels for checksums.
    has_kernels = "offload_gradients paged" not in name
    assert (plan["iteration_ratio"] > plan["least_ratio"]) == has_kernels


@pytest.mark.parametrize(
    ("mode", "flags", "seconds"),
    [
        ("plain", [], 18 * 0.16),
        ("plain", ["--accumulation=4"], 18 * 0.16),
        ("offload_gradients", [], 4 * 0.16 / 16 + (16 * 0.16 + 1.5 / 15 - 1.5)),
        ("offload_gradients", ["--accumulation=3"], 8 * 0.16 / 16 + 1.16),
        ("offload_gradients", ["--accumulation=3", "--gpu-gradient-bytes=80GB"], 0.04 + 1.16),
        ("offload_gradients", ["--ranks=2"], 0.04 + 16 * 0.16),
        ("step_in_backward", [], 18 * 0.16 / 16),
        ("step_in_backward", ["--accumulation=2"], 20 * 0.16 / 16),
    ],
)
def test_the_least_delay_is_the_manuals(mode, flags, seconds):
    assert planned(mode, *flags)[0] == pytest.approx(seconds)


def test_a_row_names_what_it_mostly_waits_for():
    def bound(mode, *flags):
        plan = bench_json("plan", "16B", "--host-bandwidth=100", *flags)
        return next(row["bound"] for row in plan["options"] if row["mode"] == mode)

    assert bound("plain") == "host_memory"
    assert bound("plain", "--link=1") == "link"
    assert bound("plain", "--tokens=1000000") == "none"
    for mode in ("plain", "offload_gradients", "FSDP2"):
        assert bound(mode, "--ranks=2", "--peer-bandwidth=1") == "collectives"


def test_muons_rows_have_its_state_and_the_gradients_of_their_mode():
    plan = bench_json("plan", "8B", "--host-bandwidth=100")
    rows = {row["mode"]: row for row in plan["muon_options"]}
    embeddings = 2 * plan["shape"]["vocabulary"] * plan["shape"]["width"]
    matrices = plan["params"] - embeddings
    for mode, width in [("plain", 4), ("offload_gradients", 6)]:
        assert rows[mode]["host_bytes"] == pytest.approx(
            width * matrices + 8 * embeddings, rel=0.02
        )
    assert "Muon with AdamW" in output_of("offload-bench", "plan", "8B", "--host-bandwidth=100")
    assert bench_json("plan", "8B", "--host-bandwidth=100", "--trainable=40M")["muon_options"] == []


def test_the_benchmark_of_other_classes_counts_each_stage():
    words = ["--only=server SGD offload_gradients", "--steps=1", "--dilation=0.01", "--json"]
    results = json.loads(output_of(ROOT / "tools/dev", "bench", "classes", *words))
    (row,) = results["rows"]
    found = [row[stage] for stage in ("copies up", "copies down", "host memory")]
    assert found == pytest.approx(
        [6 * PARAMS / 50e9, 4 * PARAMS / 50e9, 10 * PARAMS / 100e9], rel=0.01
    )
    assert results["simulated"] is True and row["ratio"] > 1


def test_sums_that_stay_on_the_gpu_take_its_memory():
    plain, kept = (
        planned("offload_gradients", "--accumulation=2", f"--gpu-gradient-bytes={budget}")[1]
        for budget in (0, "1TB")
    )
    assert kept["gpu_bytes"] - plain["gpu_bytes"] == 4 * 16e9


def test_plan_says_which_rate_it_assumed():
    table = output_of("offload-bench", "plan", "8B", "--host-bandwidth=60")
    assert "of 2048 tokens" in table
    assert "140 TFLOP/s, assumed" in table


@pytest.mark.parametrize("flag", ["--tokens=0", "--tflops=nan", "--gpu-gradient-bytes=much"])
def test_plan_names_a_bad_flag(flag):
    done = attempt("offload-bench", "plan", "8B", flag)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert flag.partition("=")[0] in done.stderr


def test_the_benchmark_is_labelled_and_charges_every_byte_that_the_bound_counts():
    wanted = {
        "server 16K default": 18,
        "server 2x8K offload_gradients": 4 + 8 + 16,
        "server 2x8K step_in_backward": 4 + 20,
        "server 16K ZeRO-2": 4 + 16,
        "desktop 16K offload_gradients int8": 4 + 12,
        # Backward fetches neither the embedding nor the output layer, which are 13% of the model.
        "desktop 16K step_in_backward paged": 2 + 14 + 2 + 2 * 0.87,
    }
    done = attempt(*BENCH, *wanted, *HASTILY, "--json")
    assert done.returncode == 0, done.stderr
    assert "SIMULATED" in done.stderr
    results = json.loads(done.stdout)
    assert results["simulated"] is True
    charged = {row["row"]: row["host_bytes_per_param"] for row in results["rows"]}
    assert charged == pytest.approx(wanted, rel=0.02)
    assert {row["misses"] for row in results["rows"]} == {None, 0}
    for row in results["rows"]:
        beyond_compute = sum(row["idle_seconds"].values()) + row["kernel_seconds"]
        assert row["ratio"] == pytest.approx(1 + beyond_compute / row["compute_seconds"])
        assert f"| {row['row']} | {row['ratio']:.2f} |" in done.stderr


def test_the_benchmark_of_pagings_own_time_has_rows_with_copies_and_without():
    printed = output_of(ROOT / "tools/dev", "bench", "paging", "--rounds=3", "--json")
    rows = json.loads(printed)
    assert rows["no copies, checkpointing"]["copies"] == 0
    assert rows["default budget"]["copies"] == pytest.approx(2, abs=0.1)


def test_the_benchmark_names_a_row_that_it_lacks():
    done = attempt(*BENCH, "laptop")
    assert done.returncode == 2
    assert 'no row has the words "laptop"' in done.stderr
