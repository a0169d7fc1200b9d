"""Runs each stage in a process of its own, so that no failure ends the check."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import threading
import time
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from report import Report

BUNDLE = Path(__file__).resolve().parent.parent


def _kill(process: subprocess.Popen[str]) -> None:
    """With its children, since a rank that stayed would hold the GPU."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


class Runner:
    def __init__(self, scratch: Path, seconds: float, report: Report) -> None:
        self.scratch, self.report = scratch, report
        self._deadline = time.monotonic() + seconds
        # Unpacked, not installed: the machine may have no pip, or a read-only Python.
        for wheel in (BUNDLE / "wheels").glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(scratch)
        for nested in scratch.glob("*.data/*lib"):
            shutil.copytree(nested, scratch, dirs_exist_ok=True)
        self._libraries: list[str] = []

    def use_the_double(self) -> None:
        """In place of the driver and NCCL, for the programs that are not Python."""
        self._libraries.append(str(BUNDLE / "double"))

    def library_path(self, *more: str | Path) -> dict[str, str]:
        folders = [*self._libraries, os.getenv("LD_LIBRARY_PATH", ""), *map(str, more)]
        return {"LD_LIBRARY_PATH": ":".join(filter(None, folders))}

    def program(self, name: str) -> str:
        """A copy that can be run, whatever has become of the bundle's permissions."""
        path = str(shutil.copy(BUNDLE / name, self.scratch))
        os.chmod(path, 0o755)
        return path

    def offload_bench(self) -> str:
        # The wheel also has a script of this name, which starts the program.
        program = max(self.scratch.rglob("offload-bench"), key=lambda path: path.stat().st_size)
        program.chmod(0o755)
        return str(program)

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def run(
        self,
        name: str,
        command: list[str],
        share: float,
        environment: dict[str, str] | None = None,
        on_line: Callable[[str], None] = lambda line: None,
    ) -> list[str] | None:
        """Gives the command this share of the time left. Returns its lines if it passed."""
        seconds = max(1, share * self.seconds_left())
        lines: list[str] = []
        try:
            process = subprocess.Popen(
                command,
                env=os.environ | {"PYTHONPATH": str(self.scratch)} | (environment or {}),
                cwd=self.scratch,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            self.report.fail(name, str(error))
            return None

        def limit_time() -> None:
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                lines.append(f"It was stopped after {seconds:.0f} s, its share of --seconds.")
            _kill(process)

        timer = threading.Thread(target=limit_time)
        timer.start()
        try:
            for line in process.stdout or ():
                lines.append(line.rstrip())
                on_line(lines[-1])
        except BaseException:
            _kill(process)
            raise
        finally:
            timer.join()
        if process.wait() == 0:
            return lines
        self.report.fail(name, "\n".join([f"status {process.returncode}", *lines[-40:]]))
        return None

    def run_for_json(
        self, name: str, command: list[str], share: float, environment: dict[str, str] | None = None
    ) -> Any:
        """The last object that the command printed, or None if it failed."""
        if (lines := self.run(name, command, share, environment)) is None:
            return None
        for line in reversed(lines):
            if line.startswith("{"):
                with contextlib.suppress(ValueError):
                    return json.loads(line)
        self.report.fail(name, "\n".join(["it printed no result", *lines[-40:]]))
        return None
