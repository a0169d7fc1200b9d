"""Makes a manylinux_2_28 wheel and an sdist in build/dist. Run by tools/dev dist."""

from __future__ import annotations

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
DIST = ROOT / "build/dist"
BUILD = ROOT / "build/manylinux"
TOOLCHAIN = ROOT / "build/manylinux-toolchain"
ARCHITECTURE = platform.machine()
SUBDIR = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[ARCHITECTURE]
PACKAGES = [
    f"gxx_{SUBDIR}=13",
    f"sysroot_{SUBDIR}=2.28",
    "tbb-devel=2021.7",  # later builds need a newer libstdc++ than manylinux_2_28 promises
    *["pkg-config", "libhwloc", "libboost-headers", "cli11", "nlohmann_json", "xxhash"],
]
# The packages whose libraries auditwheel copies into the wheel.
CARRIED = ["tbb", "libhwloc", "libxml2-16", "libiconv", "liblzma"]


def run(*command: str | Path, **environment: str) -> None:
    done = subprocess.run(
        command,
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if done.returncode != 0:
        sys.exit(f"{done.stdout}\nthis failed: {' '.join(map(str, command))}")


def build_wheel(folder: Path, build: Path, *options: str, **environment: str) -> Path:
    settings = [f"-Cbuild-dir={build}", *(f"-Csetup-args={option}" for option in options)]
    pip = [sys.executable, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps"]
    run(*pip, *settings, "-w", folder, ROOT, **environment)
    return next(folder.glob("*.whl"))


def repair(wheel: Path, folder: Path, *options: str, **environment: str) -> None:
    """Copies oneTBB, hwloc and Highway in, under names of their own."""
    run(sys.executable, "-m", "auditwheel", "repair", *options, "-w", folder, wheel, **environment)


def highway(question: str) -> str:
    """The wheel has the system's Highway, since all of conda-forge's need too new a libgcc."""
    return subprocess.check_output(["pkg-config", question, "libhwy"], text=True).strip()


def obstacle() -> str | None:
    """Why this machine cannot make the wheel."""
    if not shutil.which("micromamba"):
        return "the wheel needs micromamba, to fetch a compiler for glibc 2.28"
    if not highway("--modversion").startswith("1.0."):
        return "the wheel needs Highway 1.0, as Debian 12 has; later ones need too new a libgcc"
    return None


def link_highway_in() -> None:
    headers, libraries = (Path(highway(f"--variable={x}")) for x in ("includedir", "libdir"))
    (TOOLCHAIN / "include/hwy").symlink_to(headers / "hwy")
    for library in libraries.glob("libhwy.so*"):
        shutil.copy(library, TOOLCHAIN / "lib")
    version, flags = highway("--modversion"), highway("--cflags-only-other")
    (TOOLCHAIN / "lib/pkgconfig/libhwy.pc").write_text(
        f"Name: libhwy\nDescription:\nVersion: {version}\nCflags: {flags}\nLibs: -lhwy\n"
    )


def need_toolchain() -> None:
    stamp = TOOLCHAIN / "packages.json"
    if stamp.exists() and json.loads(stamp.read_text()) == PACKAGES:
        return
    for folder in (TOOLCHAIN, BUILD):
        shutil.rmtree(folder, ignore_errors=True)
    channel = ["--override-channels", "--channel=conda-forge"]
    # hwloc links to libxml2, whose usual build would bring 35 MB of Unicode tables.
    pinned = {"MAMBA_PINNED_PACKAGES": "icu<0"}
    run("micromamba", "create", "--yes", "--prefix", TOOLCHAIN, *channel, *PACKAGES, **pinned)
    link_highway_in()
    stamp.write_text(json.dumps(PACKAGES))


def with_licenses(wheel: Path, scratch: Path) -> Path:
    run(sys.executable, "-m", "wheel", "unpack", "-d", scratch / "unpacked", wheel)
    (info,) = scratch.glob("unpacked/*/*.dist-info")
    for record in TOOLCHAIN.glob("conda-meta/*.json"):
        if (package := json.loads(record.read_text()))["name"] in CARRIED:
            source = Path(package["extracted_package_dir"], "info/licenses")
            shutil.copytree(source, info / "licenses" / package["name"])
    for notice in Path("/usr/share/doc").glob("libhwy-dev/copyright"):
        shutil.copy(notice, info / "licenses/highway")
    run(sys.executable, "-m", "wheel", "pack", "-d", wheel.parent, info.parent)
    return wheel


def add_manylinux_wheel(folder: Path) -> None:
    need_toolchain()
    tools, libraries = f"{TOOLCHAIN}/bin/{ARCHITECTURE}-conda-linux-gnu", f"{TOOLCHAIN}/lib"
    environment = {
        "CC": f"{tools}-gcc",
        "CXX": f"{tools}-g++",
        "CPPFLAGS": f"-isystem {TOOLCHAIN}/include",
        # C++20's library is newer than the one that such a system has.
        "LDFLAGS": f"-L{libraries} -Wl,-rpath-link,{libraries} -static-libstdc++",
        "PKG_CONFIG_PATH": "",
        "PKG_CONFIG_LIBDIR": f"{libraries}/pkgconfig",
    }
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        wheel = build_wheel(scratch, BUILD, **environment)
        policy = ["--plat", f"manylinux_2_28_{ARCHITECTURE}", "--only-plat", "--strip"]
        repair(with_licenses(wheel, scratch), folder, *policy, AUDITWHEEL_LD_LIBRARY_PATH=libraries)


def main() -> None:
    shutil.rmtree(DIST, ignore_errors=True)
    DIST.mkdir(parents=True)
    run(sys.executable, "-c", "import mesonpy, sys; mesonpy.build_sdist(sys.argv[1])", DIST)
    if reason := obstacle():
        sys.exit(f"made only the sdist, because {reason}")
    add_manylinux_wheel(DIST)
    for path in sorted(DIST.iterdir()):
        print(f"{path.relative_to(ROOT)}  {path.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
