"""The ways in which people get offstep, each outside the checkout."""

import ctypes
import re
import shutil
import sys

import pytest

from commands import BUILD, ROOT, attempt, output_of
from offstep import _native

HEADER = ROOT / "lib/include/offstep/offstep.h"


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    prefix, build = tmp_path_factory.mktemp("prefix"), ROOT / "build/install"
    options = [f"--prefix={prefix}", "--libdir=lib", "-Doptimization=1"]
    output_of("meson", "setup", "--reconfigure", build, ROOT, *options)
    output_of("meson", "install", "-C", build)
    return prefix


def compiled(prefix, source, program):
    flags = output_of(
        "pkg-config", "--cflags", "--libs", "offstep", PKG_CONFIG_PATH=prefix / "lib/pkgconfig"
    )
    strict = ["-std=c99", "-pedantic-errors", "-Wall", "-Werror", "-O2"]
    strict.append(f"-I{ROOT}/docs/examples")
    output_of(
        "cc", *strict, source, *flags.split(), "-lm", f"-Wl,-rpath,{prefix}/lib", "-o", program
    )
    return program


def test_a_c_program_builds_with_pkg_config_and_trains(prefix, tmp_path):
    program = compiled(prefix, ROOT / "docs/examples/language_model.c", tmp_path / "example")
    before, after = re.findall(r"\d\.\d+", output_of(program, ROOT / "LICENSE"))
    assert float(after) < float(before) / 2
    assert "roof" in output_of(prefix / "bin/offload-bench", "step", "--params", "1M")


def test_the_library_exports_the_header_alone_and_needs_no_cuda(prefix):
    library = prefix / "lib/liboffstep.so.0"
    symbols = output_of("nm", "-D", "--defined-only", library)
    declared = set(re.findall(r"OFFSTEP_API [^(;]*?(offstep_\w+)\(", HEADER.read_text()))
    assert set(re.findall(r" [^A] (\w+)", symbols)) == declared
    assert "cuda" not in output_of("ldd", library)


def test_a_gpu_tensor_with_no_driver_is_a_clear_error(prefix, tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # hides any real one
    source = (ROOT / "docs/examples/language_model.c").read_text()
    (tmp_path / "gpu.c").write_text(
        source.replace("tensors[i].index = i;", "tensors[i].index = i, tensors[i].device = 0;")
    )
    done = attempt(
        compiled(prefix, tmp_path / "gpu.c", tmp_path / "gpu"),
        ROOT / "LICENSE",
        LD_LIBRARY_PATH=tmp_path,
    )
    assert done.returncode == 1
    assert "cannot use GPU 0: there is no CUDA driver" in done.stderr


def test_pythons_structs_are_the_headers(prefix, tmp_path):
    lines, expected = [], []
    for struct in _native.Struct.__subclasses__():
        name = "offstep" + re.sub("([A-Z])", r"_\1", struct.__name__).lower()
        lines += [
            f"sizeof({name})",
            *(f"offsetof({name}, {field})" for field, _ in struct._fields_),
        ]
        expected += [
            ctypes.sizeof(struct),
            *(getattr(struct, field).offset for field, _ in struct._fields_),
        ]
    prints = "".join(f'printf("%zu\\n", {line});' for line in lines)
    source = f"#include <stdio.h>\n#include <offstep/offstep.h>\nint main(void) {{ {prints} }}\n"
    (tmp_path / "layout.c").write_text(source)
    found = output_of(compiled(prefix, tmp_path / "layout.c", tmp_path / "layout"))
    assert list(map(int, found.split())) == expected


@pytest.mark.parametrize("page", ["README.md", "docs/python.md", "docs/gpu.md"])
def test_the_manuals_python_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    setting = """
import torch, offstep
class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()
model, batches = Model(8, 8, dtype=torch.bfloat16), torch.randn(6, 4, 8).bfloat16()
before = model(batches).item()
"""
    assert blocks
    script = setting + "".join(blocks) + "assert model(batches).item() < before"
    output_of(sys.executable, "-c", script, cwd=tmp_path)


def test_without_root_the_missing_packages_are_named(tmp_path):
    not_root = "sudo() { false; }; id() { echo 1000; }"
    script = f'root={tmp_path}; source "{ROOT}/tools/setup.sh"; {not_root}; need_system absent'
    done = attempt("bash", "-c", script)
    assert done.returncode == 1
    assert "As root, run: apt-get install absent" in done.stderr


def test_gpu_check_rehearses_from_a_bundle_that_needs_no_system_libraries(tmp_path):
    output_of(ROOT / "tools/dev", "bundle")
    bundle = shutil.copytree(BUILD.parent / "bundle", tmp_path / "bundle")
    # Empty files by these names make any use of the system's copies fail.
    for name in re.findall(
        r"lib(?:tbb|hwloc|hwy)\.so\S*(?= =>)", output_of("ldd", BUILD / "lib/liboffstep.so")
    ):
        (tmp_path / name).touch()
    assert len(list(tmp_path.glob("lib*"))) == 3
    printed = output_of(
        sys.executable, bundle / "gpu_check", "--rehearse", LD_LIBRARY_PATH=tmp_path
    )
    assert "The rehearsal passed" in printed
    assert len(re.findall(r"^offstep.* \d+\.\d+$", printed, re.MULTILINE)) == 6
