"""The launcher on programs: whom it reaches, what it leaves unchanged, and how it ends."""

import contextlib
import os
import pty
import signal
import site
import subprocess
import sys
import time
from pathlib import Path

import pytest

from commands import attempt, output_of
from test_launcher import said

LAUNCHER = [sys.executable, "-m", "offstep"]
TRAIN = """
import torch
weight = torch.ones(3, requires_grad=True)
optimizer = torch.optim.AdamW([weight])
weight.sum().backward()
optimizer.step()
print(type(optimizer).__module__.partition(".")[0], optimizer.defaults.get("seed"), flush=True)
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "temporary").mkdir()
    yield tmp_path
    assert not list(tmp_path.glob("temporary/offstep-*"))


def launch(folder, *words, **environment):
    return attempt(*LAUNCHER, *words, cwd=folder, TMPDIR=folder / "temporary", **environment)


def test_every_python_is_reached_however_it_is_started(folder):
    (folder / "trl").mkdir()  # as in a checkout, and not to be run
    (folder / "bin").mkdir()
    (folder / "bin/trl").write_text(
        "#!/bin/sh\n"
        "PYTHONPATH=. python train.py\n"
        "setsid -w python -I -c 'import offstep; exec(open(\"train.py\").read())'\n"
        "python -c 'from accelerate import Accelerator; exec(open(\"train.py\").read())'\n"
        "python -c 'import torch'; exit 5\n"
    )
    (folder / "bin/trl").chmod(0o755)
    done = launch(folder, "--seed=3", "trl", PATH=f"{folder}/bin:{os.environ['PATH']}")
    assert (done.returncode, done.stdout) == (5, "offstep 3\n" * 3), done.stderr
    assert ["took over torch" in line for line in said(done)] == [True] * 3


def test_a_scripts_own_children_are_reached_and_a_launcher_inside_adds_its_options(folder):
    inner = [*LAUNCHER, "--threads=1", "env", "python", "train.py"]
    (folder / "parent.py").write_text(f"import subprocess; subprocess.run({inner})")
    done = launch(folder, "--seed=3", "parent.py")
    (line,) = said(done)
    assert done.stdout == "offstep 3\n" and "with seed=3, threads=1" in line


def test_one_warning_speaks_for_the_whole_tree_and_names_what_it_found(folder):
    (folder / "sgd.py").write_text(TRAIN.replace("AdamW", "SGD"))
    (line,) = said(launch(folder, "sh", "-c", "python sgd.py & python sgd.py; wait"))
    assert "took over nothing" in line and "only torch.optim.sgd.SGD, which --any-optimizer" in line


def test_a_python_that_imports_no_torch_gets_its_own_sitecustomize_and_little_else(folder):
    (folder / "sitecustomize.py").write_text("import sys; print('own', __name__)")
    show = "import sys, sitecustomize as s; print(s.__file__, sys.path); print(*sys.modules)"
    command, environment = ["python", "-c", show], {"PYTHONPATH": folder}
    own = output_of(*command, cwd=folder, **environment).splitlines()
    ours = launch(folder, *command, **environment).stdout.splitlines()[-3:]
    assert ours[:2] == own[:2] and own[0] == "own sitecustomize"
    added = {name.partition(".")[0] for name in set(ours[2].split()) - set(own[2].split())}
    assert added <= {"_offstep_launch", "__future__"}
    assert "offstep" not in own[2]


def test_a_python_that_lacks_offstep_is_named(folder):
    output_of(sys.executable, "-m", "venv", "--without-pip", folder / "other")
    python = folder / "other/bin/python"
    (line,) = said(launch(folder, python, "-c", "pass"))
    assert line.endswith(f"offstep is not installed for {python}")
    (packages,) = folder.glob("other/lib/*/site-packages")
    for path in Path(site.getsitepackages()[0]).iterdir():
        if "offstep" not in path.name:
            (packages / path.name).symlink_to(path)
    done = launch(folder, "sh", "-c", f"{python} train.py; {python} train.py; python train.py")
    assert done.stdout == "torch None\ntorch None\noffstep None\n"
    assert [f"{python} does not have offstep" in line for line in said(done)] == [True, False]


def test_a_script_of_another_language_runs_only_if_it_is_executable(folder):
    (folder / "run.sh").write_text("#!/bin/sh\npython train.py")
    assert "run.sh is not executable" in launch(folder, "run.sh").stderr
    (folder / "run.sh").chmod(0o755)
    assert launch(folder, "run.sh").stdout == "offstep None\n"
    (folder / "run.sh").write_bytes(b"#!/bin/sh\r\n")
    done = launch(folder, "run.sh")
    assert done.returncode == 126 and "cannot run" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL, signal.SIGTERM])
def test_the_launcher_dies_as_its_program_does(number, folder):
    assert launch(folder, "sh", "-c", f"kill -{int(number)} $$").returncode == -number


WAITING = """
import os, signal, subprocess, sys, time
got = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: got.append(number))
worker = subprocess.Popen(["sleep", "300"], start_new_session=True)
print(os.getpid(), worker.pid, flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 * len(got) + got[0])
"""


def is_running(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@pytest.mark.parametrize(
    ("how", "number"),
    [
        ("terminal", signal.SIGINT),
        ("group", signal.SIGINT),
        ("launcher", signal.SIGINT),
        ("launcher", signal.SIGTERM),
        ("launcher", signal.SIGUSR1),
        ("launcher", signal.SIGKILL),
    ],
)
def test_a_signal_arrives_once_and_no_process_is_left(how, number, folder):
    keyboard, terminal = pty.openpty()
    launcher = subprocess.Popen(
        ["setsid", "--ctty", "env", "--default-signal", *LAUNCHER, "python", "-c", WAITING],
        stdin=terminal,
        stdout=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(folder / "temporary")},
    )
    pids = list(map(int, launcher.stdout.readline().split()))
    if how == "terminal":
        os.write(keyboard, b"\x03")
    else:
        (os.killpg if how == "group" else os.kill)(launcher.pid, number)
    assert launcher.wait(60) == (-number if number == signal.SIGKILL else 10 + number)
    if number == signal.SIGUSR1:  # which is no request to end, so the worker may go on
        assert is_running(pids[1])
        os.kill(pids[1], signal.SIGKILL)
    deadline = time.monotonic() + 30 * (number in (signal.SIGKILL, signal.SIGUSR1))
    while time.monotonic() < deadline and (
        any(map(is_running, pids)) or any(folder.glob("temporary/offstep-*"))
    ):
        time.sleep(0.05)
    assert not any(map(is_running, pids))


INTERRUPTED = """
import atexit, os, subprocess, sys
helper = subprocess.Popen(["sleep", "300"], env={}, start_new_session=True, stdout=-3, stderr=-3)
if os.fork() == 0:
    raise KeyboardInterrupt
os.wait()
atexit.register(lambda: print(helper.pid, helper.poll()))
raise KeyboardInterrupt
"""


def test_ctrl_c_in_a_script_ends_what_it_started_but_only_after_its_own_handlers(folder):
    (folder / "parent").write_text(f"#!/usr/bin/env -S uv run --script{INTERRUPTED}")
    done = launch(folder, "parent")
    pid, status_in_handler = done.stdout.split()
    assert (done.returncode, status_in_handler) == (-signal.SIGINT, "None")
    assert not is_running(int(pid))


def test_a_trainer_that_outlives_its_shell_gets_one_sigterm_and_time_to_save(folder):
    saving = WAITING.replace("sleep(0.5)", "sleep(11); print(got)")
    command = [*LAUNCHER, "sh", "-c", 'python -c "$0"; true', saving]
    launcher = subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, text=True)
    pids = list(map(int, launcher.stdout.readline().split()))
    os.killpg(launcher.pid, signal.SIGTERM)
    assert launcher.wait(60) == -signal.SIGTERM and not any(map(is_running, pids))
    assert launcher.stdout.read() == "[15]\n"
