"""The check that keeps the C++ folders' dependencies pointing one way."""

import shutil
import sys

import pytest

from commands import ROOT, attempt, output_of

CHECK = (sys.executable, ROOT / "tools/check_includes.py")


def check_with(tree, name, text):
    for top in ("lib", "gpu", "simd"):
        shutil.copytree(ROOT / top, tree / top, ignore=shutil.ignore_patterns("python"))
    (tree / name).parent.mkdir(exist_ok=True)
    (tree / name).write_text(text)
    return attempt(*CHECK, tree)


def test_the_tree_passes():
    output_of(*CHECK)


@pytest.mark.parametrize(
    ("name", "include"),
    [
        ("lib/plan/planted.h", '"lib/host/pool.h"'),
        ("lib/ranks/planted.cpp", '"lib/pipeline/pipeline.h"'),
        ("lib/checkpoint/planted.cpp", '"../engine/engine.h"'),
        ("simd/planted.h", "<lib/base/error.h>"),
    ],
    ids=["up", "sideways", "relative", "in angle brackets"],
)
def test_an_include_that_does_not_point_down_is_named(tmp_path, name, include):
    done = check_with(tmp_path, name, f"#include {include}\n")
    assert done.returncode == 1
    assert done.stderr.startswith(f"{name} includes {include[1:-1]}, but")


def test_a_folder_that_is_in_no_layer_is_named(tmp_path):
    done = check_with(tmp_path, "lib/planted/planted.h", "")
    assert done.returncode == 1
    assert "lib/planted is missing from LAYERS" in done.stderr
