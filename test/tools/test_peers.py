"""tools/dev bench."""

import json
import platform

import pytest
import torch

import contenders
import cycles
import scenes
from commands import ROOT, output_of


def test_the_comparison_writes_json_and_a_chart(tmp_path):
    flags = ["--params=100000", "--repeats=1", "--scenes=flat", "--no-deepspeed", "--json"]
    result = json.loads(output_of(ROOT / "tools/dev", "bench", *flags, "--out", tmp_path))
    assert result == json.loads((tmp_path / "step.json").read_text())
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")
    found = {(c["ours"], c["theirs"]): c for c in result["scenes"]["flat"]["comparisons"]}
    assert list(found) == [p for p in scenes.SCENES["flat"].pairs if "DeepSpeed" not in p[1]]
    for one in found.values():
        assert one["speed"] == one["their_seconds"] / one["our_seconds"]


@pytest.mark.parametrize("variant", ["", ", int8", ", clipping", ", mixed", ", mixed, clipping"])
def test_contenders_do_the_same_work(variant, monkeypatch):
    monkeypatch.setitem(contenders.SETTINGS, "lr", 0.1)
    monkeypatch.setitem(contenders.SETTINGS, "eps", 1.0)  # so that the gradient's size counts
    models = []
    for name in (f"offstep{variant}", f"torch{variant}".removesuffix(", int8")):
        torch.manual_seed(0)
        models.append(contenders.make_model([300, 5]))
        for gradient in contenders.gradients(models[-1]):
            gradient.mul_(1000)
        contenders.CONTENDERS[name].make(models[-1])()
    torch.testing.assert_close(*models, rtol=0.02, atol=1e-3)


def test_what_does_not_fit_together_takes_separate_heats():
    small, other, large = [("offstep", name) for name in ("torch", "roof", "torch, mixed")]
    assert scenes.heats_of([small, large, other], 10, room=1000) == [[small, large, other]]
    assert scenes.heats_of([small, large, other], 10, room=240) == [[small, other], [large]]
    assert scenes.heats_of([small, large, other], 10, room=120) == [[small], [other]]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it compiles for x86-64")
@pytest.mark.parametrize("moments", cycles.KERNELS.values())
def test_the_modelled_loop_has_one_root_and_two_divisions_for_every_16_elements(moments):
    avx2 = next(found for found in cycles.INSTRUCTION_SETS if found.name == "AVX2")
    names = [line.split()[0] for line in cycles.inner_loop(cycles.assembly(avx2, moments), avx2)]
    pairs = avx2.loop_elements // 16
    assert (names.count("vsqrtps"), names.count("vdivps")) == (pairs, 2 * pairs)
