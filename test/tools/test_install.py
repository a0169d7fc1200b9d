"""The ways in which people get offstep, each outside the checkout."""

import ctypes
import fcntl
import re
import shutil
import sys

import pytest

from commands import BUILD, ROOT, attempt, output_of
from offstep._native import abi

EXAMPLES = ROOT / "docs/examples"


@pytest.fixture(scope="module")
def prefix():
    """Made once, though tests run in several processes. The copy needs only to be linked again."""
    build, prefix = BUILD.parent / "install", BUILD.parent / "prefix"
    with open(BUILD.parent / "install.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not build.exists():
            shutil.copytree(BUILD, build, symlinks=True)
        options = [f"--prefix={prefix}", "--libdir=lib", "-Dpython=false"]
        output_of("meson", "setup", "--reconfigure", build, ROOT, *options)
        output_of("meson", "install", "--only-changed", "-C", build)
    return prefix


def compiled(prefix, source, program, package="offstep"):
    flags = output_of(
        "pkg-config", "--cflags", "--libs", package, PKG_CONFIG_PATH=prefix / "lib/pkgconfig"
    )
    strict = ["-std=c99", "-pedantic-errors", "-Wall", "-Werror", "-O2", f"-I{EXAMPLES}"]
    output_of(
        "cc", *strict, source, *flags.split(), "-lm", f"-Wl,-rpath,{prefix}/lib", "-o", program
    )
    return program


def loss_after(program, **environment):
    return float(output_of(program, ROOT / "LICENSE", **environment).split("-> ")[1].split()[0])


def test_a_trainer_on_hooks_builds_with_pkg_config_and_cmake_and_learns_as_before(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.16)
        project(trainer C)
        find_package(offstep 0.1 REQUIRED)
        add_executable(trainer "{EXAMPLES}/hooks_after.c")
        target_link_libraries(trainer offstep::hooks m)
    """)
    output_of("cmake", "-S", tmp_path, "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", tmp_path)
    before, after = (
        loss_after(compiled(prefix, EXAMPLES / f"hooks_{name}.c", tmp_path / name, "offstep-hooks"))
        for name in ("before", "after")
    )
    assert after == pytest.approx(before, rel=0.01) and after < 2.1
    assert loss_after(tmp_path / "trainer", OFFSTEP_TRANSFER="stream") == after


@pytest.mark.parametrize("pair", ["hooks_{}.c", "cuda_{}.cu"])
def test_switching_to_hooks_takes_about_ten_lines(pair):
    before, after = ((EXAMPLES / pair.format(name)).read_text() for name in ("before", "after"))
    statements = [
        set(re.split(r"[;{}]\s*", text[text.index("int main") :])) for text in (before, after)
    ]
    assert 5 < len(statements[1] - statements[0]) <= 11


def test_the_cuda_examples_have_been_compiled_and_linked():
    libraries = {"LD_LIBRARY_PATH": BUILD / "lib"}
    for name in ("cuda_before", "cuda_after"):
        done = attempt(
            BUILD.parent / "bundle" / name, ROOT / "LICENSE", CUDA_VISIBLE_DEVICES="", **libraries
        )
        assert (done.returncode, done.stderr[:5]) == (1, "CUDA:")
    assert "U offstep_hooks_step" in output_of("nm", "-D", BUILD.parent / "bundle/cuda_after")


def test_a_c_program_builds_with_pkg_config_and_trains(prefix, tmp_path):
    program = compiled(prefix, ROOT / "docs/examples/language_model.c", tmp_path / "example")
    before, after = re.findall(r"\d\.\d+", output_of(program, ROOT / "LICENSE"))
    assert float(after) < float(before) / 2
    assert "roof" in output_of(prefix / "bin/offload-bench", "step", "--params", "1M")


@pytest.mark.parametrize(
    ("name", "headers"), [("offstep", ["offstep", "pager"]), ("offstep_hooks", ["hooks"])]
)
def test_a_library_exports_its_headers_alone_and_needs_no_cuda(prefix, name, headers):
    library = prefix / f"lib/lib{name}.so.0"
    text = "".join((prefix / f"include/offstep/{header}.h").read_text() for header in headers)
    if name == "offstep":  # and the calls that only its own Python package makes
        text += (ROOT / "lib/capi/private.h").read_text()
    symbols = output_of("nm", "-D", "--defined-only", library)
    declared = set(re.findall(r"OFFSTEP_API [^(;]*?(offstep_\w+)\(", text))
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
    for struct in abi.Struct.__subclasses__():
        name = "offstep" + "_private" * (struct in (abi.Update, abi.Array))
        name += re.sub("([A-Z])", r"_\1", struct.__name__).lower()
        lines += [
            f"sizeof({name})",
            *(f"offsetof({name}, {field})" for field, _ in struct._fields_),
        ]
        expected += [
            ctypes.sizeof(struct),
            *(getattr(struct, field).offset for field, _ in struct._fields_),
        ]
    prints = "".join(f'printf("%zu\\n", {line});' for line in lines)
    headers = ("<stdio.h>", "<offstep/pager.h>", f'"{ROOT}/lib/capi/private.h"')
    source = "".join(f"#include {x}\n" for x in headers) + f"int main(void) {{ {prints} }}\n"
    (tmp_path / "layout.c").write_text(source)
    found = output_of(compiled(prefix, tmp_path / "layout.c", tmp_path / "layout"))
    assert list(map(int, found.split())) == expected


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{x}.md"
            for x in ("python", "gpu", "paging", "ranks", "checkpoints", "average", "any-optimizer")
        ),
    ],
)
def test_the_manuals_python_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    setting = """
import torch, offstep
class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).square().mean()
model, batches = Model(8, 8, dtype=torch.bfloat16), torch.randn(6, 4, 8).bfloat16()
before, device = model(batches).item(), "cpu"
store = torch.distributed.HashStore()
torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
"""
    assert blocks
    script = setting + "".join(blocks) + "assert model(batches).item() < before"
    output_of(sys.executable, "-c", script, cwd=tmp_path, GLOO_SOCKET_IFNAME="lo")


def test_without_root_the_missing_packages_are_named(tmp_path):
    not_root = "sudo() { false; }; id() { echo 1000; }"
    script = f'root={tmp_path}; source "{ROOT}/tools/setup.sh"; {not_root}; need_system absent'
    done = attempt("bash", "-c", script)
    assert done.returncode == 1
    assert "As root, run: apt-get install absent" in done.stderr
