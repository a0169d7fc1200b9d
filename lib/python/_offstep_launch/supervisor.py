"""Runs a program for the launcher, stands for it towards signals, and ends as it ends.

The launcher turns into this, so that PyTorch does not stay in its memory. Arguments: the program's
extra environment as JSON, and then its command line.
"""

import contextlib
import json
import os
import resource
import signal
import subprocess
import sys
from typing import NoReturn

from _offstep_launch import ledger, processes

_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_PASSED_ON = _ENDING | {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU}
_SAVING_SECONDS = 600


class Witness:
    """An idle process in this one's group, which says what signals it gets.

    Ctrl-C goes to the whole group, and passing it on as well would interrupt the program's handling
    of the first. The witness also ends the command if the launcher is killed outright.
    """

    def __init__(self, folder: str) -> None:
        # It inherits the blocked signals. Its name is not one that `pkill -f offstep` would match.
        package = os.path.dirname(os.path.dirname(__file__))
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", "exec(input())"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self._tell(
            f"import sys; sys.path.append({package!a}); import {__spec__.name} as supervisor; "
            f"supervisor.Witness.serve({folder!a})"
        )

    @staticmethod
    def serve(folder: str) -> None:
        for asked in sys.stdin:
            print(signal.sigtimedwait([int(asked)], 0.1) is not None, flush=True)
        processes.end_all(folder)
        ledger.end(folder, pages=False, speaks=False)

    def _tell(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{line}\n".encode())

    def also_got(self, number: int) -> bool:
        assert self._process.stdout
        self._tell(str(int(number)))
        return self._process.stdout.readline() == b"True\n"

    def dismiss(self) -> None:
        self._process.kill()
        self._process.wait()


def _in_this_group(pids: set[int]) -> set[int]:
    found = set()
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            found |= {pid} if os.getpgid(pid) == os.getpgrp() else set()
    return found


def _wait_for(program: subprocess.Popen[bytes], witness: Witness, folder: str) -> bool:
    """Returns whether it was told to end, in which case no process of the command is left."""
    endings: set[int] = set()
    asked: set[int] = set()  # those that got a SIGTERM with the group
    while received := (
        signal.sigwaitinfo(_PASSED_ON | {signal.SIGCHLD})
        if program.poll() is None
        else signal.sigtimedwait(_ENDING, 0)
    ):
        if (number := received.si_signo) == signal.SIGCHLD:
            continue
        if number in _ENDING and signal.getsignal(number) != signal.SIG_IGN:
            endings.add(number)
        roots = {program.pid} if program.poll() is None else set()
        group = _in_this_group(processes.of_command(folder, roots))
        if witness.also_got(number):
            asked |= group if number == signal.SIGTERM else set()
            processes.send(roots - group, number)
        else:  # SIGINT goes where a terminal would send it, since a shell does not pass it on
            processes.send(roots | group if number == signal.SIGINT else roots, number)
    if signal.SIGTERM in endings:  # as on pre-emption, when a trainer may be saving a checkpoint
        processes.end_all(folder, (), asked, _SAVING_SECONDS, _is_urged)
    elif endings:
        processes.end_all(folder, is_urged=_is_urged)
    return bool(endings)


def _is_urged() -> bool:
    return bool(signal.sigpending() & _ENDING)


def _end_like(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the program's core is the one to keep
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)


def main() -> None:
    environment, command = json.loads(sys.argv[1]), sys.argv[2:]
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON | {signal.SIGCHLD})
    folder = ledger.begin()
    environment[ledger.VARIABLE] = os.pathsep.join(ledger.folders)
    witness, speaks = Witness(folder), False
    try:
        program = subprocess.Popen(
            command,
            env=os.environ | environment,
            close_fds=False,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, blocked),
        )
    except OSError as error:
        ledger.say(f"cannot run {command[0]}: {error.strerror}")
        status = 126
    else:
        was_told = _wait_for(program, witness, folder)
        status = program.returncode
        speaks = not was_told and len(ledger.folders) == 1 and os.environ.get("RANK", "0") == "0"
    witness.dismiss()
    options = json.loads(environment[ledger.OPTIONS_VARIABLE])
    ledger.end(folder, bool(options.get("page") or options.get("page_activations")), speaks)
    _end_like(status)


if __name__ == "__main__":
    main()
