"""The optimizer folders beside Lightning's checkpoint files, and when each may be removed.

A file names the folder that was saved with it, so its own write commits both. A plugin may make
that write at any later time, or fail to, and reports neither. So a folder goes only when the file
is seen not to name it, and no write that names it can still come.
"""

import atexit
import contextlib
import dataclasses
import os
import sys
import uuid
import zipfile
from pathlib import Path
from typing import Any

from offstep._dropin import routing

KEY = "offstep_folder"


def new_name() -> str:
    return uuid.uuid4().hex


def beside(file: Any) -> Path:
    return Path(f"{file}.offstep")


def find(file: Any, name: str) -> Path:
    """The file may be a link, or the copy that Lightning makes where it cannot link."""
    name = Path(name).name
    places = [beside(file) / name, beside(os.path.realpath(file)) / name]
    places += Path(file).parent.glob(f"*.offstep/{name}")
    return next(filter(Path.exists, places), places[0])


def _pickle_in(file: Path) -> bytes:
    """What Lightning has given to torch.save, less its tensors. Empty for any other format."""
    with (
        contextlib.suppress(OSError, zipfile.BadZipFile),
        zipfile.ZipFile(file / "meta.pt" if file.is_dir() else file) as archive,
    ):
        for entry in archive.namelist():
            if entry.endswith("/data.pkl") and b"lightning_version" in (x := archive.read(entry)):
                return x
    return b""


@dataclasses.dataclass(eq=False)
class _Write:
    """A checkpoint that has gone to the plugin, and has not yet been seen in its file."""

    file: Path
    name: str
    is_cancelled: bool = False  # its file has been removed since
    is_obsolete: bool = False  # it has been overtaken, or its save raised

    def is_held(self) -> bool:
        """Whether the plugin still has the checkpoint: every copy of that shares this string."""
        unshared = _Write(self.file, new_name())
        return sys.getrefcount(self.name) > sys.getrefcount(unshared.name)


@dataclasses.dataclass
class _File:
    """A checkpoint file, as it is to be once its plugin has done all that was asked."""

    path: Path
    plugin: Any
    has_folder: bool

    def named_among(self, names: set[str], may_load: bool) -> set[str] | None:
        """The folders that it names now, or None if there is no telling."""
        if pickled := _pickle_in(self.path):
            return {name for name in names if name.encode() in pickled}
        if not (self.has_folder or self.path.exists()):
            return set()
        if not may_load:
            return None
        try:  # only the plugin knows its own format, and where it keeps the file
            return names & {self.plugin.load_checkpoint(str(self.path)).get(KEY)}
        except FileNotFoundError:
            return set()
        except Exception:  # it may be half written
            return None


class Folders:
    """Follows the writes of one process, and removes the folders that they leave unnamed."""

    def __init__(self) -> None:
        self._writes: list[_Write] = []  # the oldest first
        self._unsettled: dict[Path, _File] = {}

    def forget(self) -> None:
        self._writes, self._unsettled = [], {}

    def watch(self, file: Any, plugin: Any, has_folder: bool) -> None:
        path = Path(file).absolute()
        self._unsettled[path] = _File(path, plugin, has_folder)

    def expect(self, file: Any, name: str) -> _Write:
        self._writes.append(_Write(Path(file).absolute(), name))
        return self._writes[-1]

    def cancel(self, file: Any, plugin: Any) -> None:
        self.watch(file, plugin, has_folder=False)
        for write in self._writes:
            write.is_cancelled |= write.file == Path(file).absolute()

    def sweep(self) -> None:
        # Before any file is read: a write that is let go afterwards may have changed it.
        released = {write for write in self._writes if not write.is_held()}
        for file in list(self._unsettled.values()):
            self._sweep_beside(file, released)

    def finish(self, plugin: Any, is_idle: bool) -> None:
        """Follows the plugin's teardown. `is_idle` says that it certainly will write no more."""
        own = [write for write in self._writes if self._unsettled[write.file].plugin is plugin]
        for write in own:
            write.is_obsolete |= write.is_cancelled
            if is_idle:
                self._writes.remove(write)
        self.sweep()
        # The other files may now be another process's to save.
        self._unsettled = {write.file: self._unsettled[write.file] for write in self._writes}

    def _sweep_beside(self, file: _File, released: set[_Write]) -> None:
        names = {path.name for path in beside(file.path).glob("[0-9a-f]" * 32)}
        own = [write for write in self._writes if write.file == file.path]
        is_behind = bool(own) and released.isdisjoint(own)
        named = file.named_among(names, may_load=not is_behind) if names else set()
        if named is None:
            return
        for seen in (write for write in own if write.name in named):
            for earlier in self._writes[: self._writes.index(seen)]:
                earlier.is_obsolete |= earlier.file == file.path or earlier.is_cancelled
        ended = {x for x in own if x.name in named or (x.is_obsolete and x in released)}
        self._writes = [write for write in self._writes if write not in ended]
        coming = {write.name for write in own if write not in ended}
        for name in names - named - coming:
            routing.remove_all_in(beside(file.path) / name)
        with contextlib.suppress(OSError):
            beside(file.path).rmdir()
        if not coming and (file.has_folder or not named):
            del self._unsettled[file.path]


# A write may outlast the Trainer that asked for it.
folders = Folders()
atexit.register(folders.sweep)
os.register_at_fork(after_in_child=folders.forget)
