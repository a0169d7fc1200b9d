"""Proves that the race tests bite: with any one of the pipeline's waits taken out, one fails."""

import json
import re
import shlex

import pytest

from commands import BUILD, ROOT, attempt, output_of

SOURCE = (ROOT / "lib/pipeline/copy_engine.cpp").read_text()
WAITS = list(re.finditer(r"[\w>-]+->(wait\(.*?\)|synchronize\(\));", SOURCE))


def races_on(source, folder):
    (folder / "copy_engine.cpp").write_text(source)
    commands = json.loads((BUILD / "compile_commands.json").read_text())
    command = next(c["command"] for c in commands if c["file"].endswith("pipeline/copy_engine.cpp"))
    flags = shlex.split(command.partition(" -MD ")[0])
    # The linker takes this file's definitions, and so leaves the original out of the archive.
    parts = [*(BUILD / "lib/liboffstep.so.p").glob("*.o"), *BUILD.glob("*/lib[aegs]*.a")]
    libraries = output_of("pkg-config", "--libs", "libhwy", "tbb", "hwloc").split()
    link = [
        "-shared",
        "-o",
        folder / "liboffstep.so",
        "-Wl,--start-group",
        *parts,
        "-Wl,--end-group",
    ]
    output_of(*flags, "-O0", folder / "copy_engine.cpp", *link, *libraries, cwd=BUILD)
    return attempt(
        BUILD / "test/pipeline_tests",
        "--test-suite=races",
        "--abort-after=1",
        LD_LIBRARY_PATH=folder,
    )


def test_the_unchanged_source_passes(tmp_path):
    assert len(WAITS) == 4
    done = races_on(SOURCE, tmp_path)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("wait", WAITS, ids=lambda wait: wait.group())
def test_a_missing_wait_is_caught(tmp_path, wait):
    done = races_on(SOURCE[: wait.start()] + SOURCE[wait.end() :], tmp_path)
    assert re.search(r"races_test\.cpp:\d+: (FATAL )?ERROR", done.stdout), done.stdout + done.stderr
