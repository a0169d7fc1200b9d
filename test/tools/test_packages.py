"""The wheel, the sdist, a git URL and gpu-check's bundle, each outside the checkout."""

import json
import re
import shutil
import site
import sys
import tarfile
import zipfile

import pytest

import make_dist
from commands import BUILD, ROOT, attempt, output_of
from loops import LOOPS, PAGED, ZERO_2

DIST = BUILD.parent / "dist"
OBSTACLE = make_dist.obstacle()
SYSTEM_LIBRARIES = r"(lib(?:tbb|hwloc|hwy)\.so\S*) => (\S+)"

FINE_TUNE = """
import sys, torch, transformers, offstep
assert offstep.__file__.startswith(sys.prefix)
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
model.requires_grad_(False).transformer.h[-1].requires_grad_()
tokens = torch.arange(300, 316)[None]
optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
for _ in range(3):
    losses.append(model(tokens, labels=tokens).loss)
    losses[-1].backward()
    optimizer.step()
    optimizer.zero_grad()
assert losses[2] + 0.4 < losses[1] + 0.2 < losses[0], losses
assert optimizer.stats()["bytes_to_host"] > 0
"""


@pytest.fixture
def system_libraries():
    found = dict(re.findall(SYSTEM_LIBRARIES, output_of("ldd", BUILD / "lib/liboffstep.so")))
    assert len(found) == 3
    return found


@pytest.fixture
def without_them(system_libraries, tmp_path):
    """Empty files by their names make any use of the system's copies fail."""
    (tmp_path / "empty").mkdir()
    for name in system_libraries:
        (tmp_path / "empty" / name).touch()
    return {"LD_LIBRARY_PATH": tmp_path / "empty"}


def installed(folder, *arguments):
    """A new environment, which borrows PyTorch from this one."""
    output_of(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python = folder / "venv/bin/python"
    output_of(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *arguments)
    (own,) = folder.glob("venv/lib/*/site-packages")
    (own / "borrowed.pth").write_text(site.getsitepackages()[0])
    return python


def fine_tunes_and_has_the_bench(python, **environment):
    launched = [python, "-m", "offstep", "--transfer=stream", "env", python, "-c", FINE_TUNE]
    output_of(*launched, cwd=python.parent, **environment)
    bench = ["offload-bench", "step", "--params=100K", "--repeats=1"]
    assert "roof" in output_of("/usr/bin/env", f"PATH={python.parent}", *bench, **environment)


def test_a_git_url_installs(tmp_path):
    source = tmp_path / "source"
    names = output_of("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines()
    for name in filter(lambda name: (ROOT / name).exists(), names):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], [*author, "commit", "--no-verify", "-m", "Test"]):
        output_of("git", *words, cwd=source)
    options = ["optimization=0", "unity=on", "unity_size=40", "cpp_args=-DOFFSTEP_FEW_TARGETS"]
    quick = [f"-Csetup-args=-D{option}" for option in options]
    fine_tunes_and_has_the_bench(installed(tmp_path, *quick, f"git+{source.as_uri()}"))


@pytest.mark.skipif(bool(OBSTACLE), reason=str(OBSTACLE))
def test_the_wheel_needs_no_system_libraries_and_loads_beside_another_onetbb(
    system_libraries, without_them, tmp_path
):
    (wheel,) = DIST.glob("offstep-*-py3-none-manylinux_2_28_*.whl")
    audit = " ".join(output_of(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert int(re.search(r'platform tag: "manylinux_2_(\d+)_', audit)[1]) <= 28
    assert wheel.stat().st_size < 15e6
    assert any(name.endswith("offstep/py.typed") for name in zipfile.ZipFile(wheel).namelist())
    python = installed(tmp_path, wheel)
    fine_tunes_and_has_the_bench(python, **without_them)

    (other,) = (path for name, path in system_libraries.items() if "tbb" in name)
    script = f"""
import ctypes, re
ctypes.CDLL("{other}", ctypes.RTLD_GLOBAL)
import torch, offstep
param = torch.ones(1_000_000, requires_grad=True)
param.grad = torch.ones_like(param)
offstep.AdamW([param], lr=0.5, weight_decay=0, threads=2).step()
torch.testing.assert_close(param, torch.full_like(param, 0.5))
assert len(set(re.findall("/libtbb[-.].*", open("/proc/self/maps").read()))) == 2
"""
    output_of(python, "-c", script, cwd=tmp_path)


def test_the_sdist_has_every_committed_file():
    (sdist,) = DIST.glob("offstep-*.tar.gz")
    with tarfile.open(sdist) as archive:
        found = {name.partition("/")[2] for name in archive.getnames()}
    committed = output_of("git", "ls-tree", "-r", "--name-only", "HEAD", cwd=ROOT).splitlines()
    assert found >= {"PKG-INFO", *(name for name in committed if (ROOT / name).exists())}


def test_gpu_check_rehearses_on_the_simulated_gpu_with_no_system_libraries(without_them, tmp_path):
    bundle = shutil.copytree(BUILD.parent / "bundle", tmp_path / "bundle")
    libraries = f"LD_LIBRARY_PATH={BUILD.parent / 'sim'}:{without_them['LD_LIBRARY_PATH']}"
    simulated = [ROOT / "tools/dev", "sim", "env", libraries]
    rehearse = [sys.executable, bundle / "gpu_check", "--rehearse"]
    printed = output_of(*simulated, *rehearse, cwd=tmp_path, OFFSTEP_TEST_SAMPLE=1)
    assert "The rehearsal passed" in printed
    assert len(re.findall(r"^(offstep|torchao|fused).* \d+\.\d+$", printed, re.MULTILINE)) == 8

    results = json.loads((tmp_path / "gpu-check.json").read_text())
    assert (results["finished"], results["rehearsal"], results["failures"]) == (True, True, {})
    assert "simulated GPU" in results["machine"]["description"]
    assert results["steps"]["on 1 thread"]["threads"] == 1
    limits = results["limits"]
    assert min(limits.pop("link_bytes_per_second").values()) > 0
    assert limits["host_bytes_per_second"] > 0 < limits["matmul_flops_per_second"]
    assert results["tests"]["Python tests"]["passed"] > 20
    assert all(row["loss"] < row["first_loss"] for row in results["training"].values())
    loops = results["iterations"]
    assert loops.keys() == LOOPS.keys()
    assert loops.pop(ZERO_2.name) == {"skipped": "it needs 2 GPUs"}
    assert all(row["ratio"] > 0 < row["plan"]["iteration_ratio"] for row in loops.values())
    for row in (loops[loop.name] for loop in PAGED):
        assert row["misses"] == 0 < row["peak_gpu_bytes"] <= row["gpu_cap_bytes"]
    assert {"paged.py", "pager"} <= {path.name for path in (bundle / "test").iterdir()}


def test_gpu_check_goes_on_after_a_hang_and_after_a_failed_test(tmp_path):
    bundle = shutil.copytree(BUILD.parent / "bundle", tmp_path / "bundle")
    (bundle / "driver_tests").write_text("#!/bin/sh\nsleep 600 & wait\n")
    (bundle / "test/step/test_step.py").write_text(
        "def test_in_place_fails(): assert 1 == 2\ndef test_in_place_passes(): assert 1\n"
    )
    options = ["--rehearse", "--only=tests", "--seconds=60", "--output", tmp_path / "results"]
    done = attempt(sys.executable, bundle / "gpu_check", *options)
    results = json.loads((tmp_path / "results").read_text())
    assert done.returncode == 1
    assert "It was stopped after" in results["failures"]["C++ tests"]
    assert any(
        "assert 1 == 2" in text for name, text in results["failures"].items() if "::" in name
    )
    assert results["tests"]["Python tests"]["failed"] == 1
    assert results["tests"]["Python tests"]["passed"] >= 1
