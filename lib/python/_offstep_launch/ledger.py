"""What the processes under one command have done, kept as files in a temporary folder."""

from __future__ import annotations

import os
import sys

VARIABLE = "OFFSTEP_LAUNCH"  # has a folder for each launcher above this process, outermost first
OPTIONS_VARIABLE = "OFFSTEP_LAUNCH_OPTIONS"  # JSON
TOOK_OVER, PAGED, LEFT_ALONE = "took-over", "paged", "left-alone"
OTHER_OPTIMIZER, LACKS_OFFSTEP = "other-optimizer", "lacks-offstep"

folders: list[str] = [x for x in os.environ.get(VARIABLE, "").split(os.pathsep) if x]
own_folder: str | None = None  # the one that this process has begun
_own_notes: set[tuple[str, str]] = set()


def say(message: str) -> None:
    line = f"offstep: {message}\n"  # in one piece, beside other processes' lines
    if sys.stderr:
        bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
        if bars:  # or the line would run on from a progress bar
            bars.write(line, sys.stderr, end="", nolock=True)
        else:
            sys.stderr.write(line)
        sys.stderr.flush()


def note(event: str, detail: str = "") -> bool:
    """Returns whether this is the first process to note it."""
    import zlib

    is_first = (event, detail) not in _own_notes
    _own_notes.add((event, detail))
    name = f"{event}.{zlib.crc32(os.fsencode(detail))}"
    for folder in folders if is_first else ():
        try:
            with open(os.path.join(folder, name), "xb") as file:
                file.write(os.fsencode(detail))
        except FileExistsError:
            is_first = False
        except OSError:
            pass  # the command has ended, or began on another machine
    return is_first


def _notes_in(folder: str | None) -> set[tuple[str, str]]:
    notes = set(_own_notes)
    for entry in os.scandir(folder) if folder and os.path.isdir(folder) else ():
        with open(entry.path, "rb") as file:
            notes.add((entry.name.partition(".")[0], os.fsdecode(file.read())))
    return notes


def begin() -> str:
    import tempfile

    global own_folder
    own_folder = tempfile.mkdtemp(prefix="offstep-")
    folders.append(own_folder)
    return own_folder


def _warnings(notes: set[tuple[str, str]], pages: bool) -> list[str]:
    def details(event: str) -> list[str]:
        return sorted(detail for kind, detail in notes if kind == event)

    if details(LEFT_ALONE) and not details(TOOK_OVER):
        return [f"took over nothing, because {'; and '.join(details(LEFT_ALONE))}"]
    found = []
    if not details(TOOK_OVER):
        found.append("took over nothing, because no process made a torch.optim.AdamW")
        others, pythons = details(OTHER_OPTIMIZER), details(LACKS_OFFSTEP)
        if others:
            found[0] += f", only {' and '.join(others)}, which --any-optimizer takes over"
        if pythons:
            found[0] += f". offstep is not installed for {' or '.join(pythons)}"
    elif not details(LEFT_ALONE):
        others = [name for name in details(OTHER_OPTIMIZER) if name not in details(TOOK_OVER)]
        if others:
            found.append(f"left {' and '.join(others)} alone, which --any-optimizer takes over")
    if pages and not details(PAGED):
        found.append("paged nothing, because no process moved a model from the CPU to a GPU")
    return found


def end(folder: str | None, pages: bool, speaks: bool) -> None:
    """Warns of what no process has done, and removes the folder."""
    import shutil

    for warning in _warnings(_notes_in(folder), pages) if speaks else ():
        say(f"warning: {warning}")
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
