import json

import pytest

from commands import ROOT, attempt, output_of


@pytest.mark.parametrize(
    ("word", "count"),
    [("1.5M", 1_500_000), ("0.002b", 2_000_000), ("7e5", 700_000), ("33", 33), ("1", 1)],
)
def test_step_reports_its_speed_beside_the_roof(word, count):
    result = json.loads(
        output_of("offload-bench", "step", "--params", word, "--threads", 3, "--json")
    )
    assert (result["params"], result["threads"]) == (count, 3)
    assert result["params_per_second"] == pytest.approx(count / result["step_seconds"], rel=1e-4)
    assert result["roof_fraction"] == pytest.approx(
        result["roof_seconds"] / result["step_seconds"], rel=1e-2
    )
    assert result["simd_target"] in output_of("offload-bench", "step", "--params", word)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *(
            (["step", "--params", word], "--params")
            for word in ("x", "B", "0", "1.5", "1GB", "nan", "1,5B")
        ),
        (["step", "--params", "100T"], "need 800 TB of host memory"),
        (["step", "--threads", "0"], "--threads"),
        (["step", "--fast"], "--fast"),
        ([], "step"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_status(arguments, cause):
    done = attempt("offload-bench", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


def test_the_comparison_with_torch_runs():
    printed = output_of(ROOT / "tools/dev", "bench", "--params", 100000, "--repeats", 1, "--json")
    result = json.loads(printed)
    ratio = result["seconds"]["torch fused"] / result["seconds"]["offstep"]
    assert result["ratios"]["speed against torch fused"] == ratio
