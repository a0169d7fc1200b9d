"""Unpacks Debian's arm64 libraries into a folder, to cross-build against. Installs nothing."""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

_PACKAGES = ["libhwy-dev", "libtbb-dev", "libhwloc-dev"]

_CROSS_FILE = """\
[binaries]
c = 'aarch64-linux-gnu-gcc'
cpp = 'aarch64-linux-gnu-g++'
ar = 'aarch64-linux-gnu-ar'
strip = 'aarch64-linux-gnu-strip'
pkg-config = 'pkg-config'

[properties]
sys_root = '{root}'
pkg_config_libdir = '{libraries}/pkgconfig'

[built-in options]
cpp_args = ['-isystem', '{root}/usr/include/aarch64-linux-gnu']
c_link_args = ['-Wl,--allow-shlib-undefined']
cpp_link_args = ['-Wl,--allow-shlib-undefined']

[host_machine]
system = 'linux'
cpu_family = 'aarch64'
cpu = 'aarch64'
endian = 'little'
"""


def _run(*command: str | Path, cwd: Path) -> str:
    done = subprocess.run(
        command, cwd=cwd, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return done.stdout


def _unpack(root: Path) -> None:
    (root / "lists/partial").mkdir(parents=True, exist_ok=True)
    (root / "status").touch()
    options = [
        "-oAPT::Architecture=arm64",
        "-oAPT::Architectures=arm64",
        f"-oDir::State::Lists={root / 'lists'}",
        f"-oDir::State::Status={root / 'status'}",
        f"-oDir::Cache={root}",
    ]
    _run("apt-get", *options, "update", cwd=root)
    # The names of the libraries themselves change from one release to the next.
    needs = _run("apt-cache", *options, "depends", "--recurse", "--important", *_PACKAGES, cwd=root)
    wanted = re.findall(r"^lib(?:hwy|tbb|hwloc|udev|cap)\S*$", needs, re.MULTILINE)
    _run("apt-get", *options, "download", *wanted, cwd=root)
    for package in root.glob("*.deb"):
        _run("dpkg", "--extract", package, root, cwd=root)


def prepare(root: Path) -> tuple[Path, list[str]]:
    """Returns Meson's cross file, and the command that runs what is built with it."""
    libraries = root / "usr/lib/aarch64-linux-gnu"
    cross_file = root / "cross.ini"
    if not cross_file.exists():
        _unpack(root)
        cross_file.write_text(_CROSS_FILE.format(root=root, libraries=libraries))
    search = f"LD_LIBRARY_PATH={libraries}:{root}/lib/aarch64-linux-gnu"
    return cross_file, ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-E", search]
