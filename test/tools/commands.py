import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build/release"
ON_THE_DOUBLE = {"LD_LIBRARY_PATH": BUILD / "test"}


def attempt(*command, cwd=None, **environment):
    return subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env={**os.environ, **{key: str(value) for key, value in environment.items()}},
        capture_output=True,
        text=True,
        stdin=subprocess.DEVNULL,
        timeout=900,
    )


def output_of(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def bench_json(*arguments, **environment):
    return json.loads(output_of("offload-bench", *arguments, "--json", **environment))
