"""Files are written in a hidden folder beside their place, and then moved in together."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

_NAME = re.compile(r"\.onnxgrad-[0-9a-f]{12}")


def as_it_will_be(path: object) -> str:
    """A path for a message, without the hidden folders that it is still in."""
    return re.sub(rf"{_NAME.pattern}[/\\]new[/\\]", "", str(path))


@contextlib.contextmanager
def _locked(path: Path, flags: int, wait: bool = True) -> Iterator[bool]:
    """Whether the lock was got. It ends with its process, however that ends."""
    with contextlib.ExitStack() as stack:
        held = False
        if sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # some file systems have no locks
                handle = os.open(path, flags, 0o666)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                held = True
        yield held


def sole_writer(folder: Path) -> contextlib.AbstractContextManager[bool]:
    """Makes other writers in this folder wait."""
    return _locked(folder, os.O_RDONLY)


class Stage:
    """One writer's hidden folder. What it writes in `new` is meant for `folder`."""

    def __init__(self, root: Path) -> None:
        self.root, self.folder, self.new = root, root.parent, root / "new"
        self._old, self._plan = root / "old", root / "plan.json"

    def in_use(self, wait: bool) -> contextlib.AbstractContextManager[bool]:
        return _locked(self.root / "lock", os.O_RDWR | os.O_CREAT, wait)

    def commit(self, names: Sequence[str], obsolete: Sequence[str] = ()) -> None:
        """Move these in, all or none, as the folder's sole writer. The last one completes it."""
        present = [name for name in names if os.path.lexists(self.folder / name)]
        for name in names:
            self._make_durable(name)
        self._plan.write_text(json.dumps([names, obsolete]), encoding="utf-8")
        try:
            # One rename replaces one file. Of several, old and new must never be seen together.
            if present != [names[-1]]:
                self._old.mkdir()
                for name in reversed(present):
                    (self.folder / name).replace(self._old / name)
            for name in names:
                (self.new / name).replace(self.folder / name)
        finally:
            self._settle()

    def _make_durable(self, name: str) -> None:
        file, place = self.new / name, self.folder / name
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())
        # safetensors makes its files private to their owner
        usual = self.new.stat().st_mode & 0o666
        with contextlib.suppress(PermissionError):  # some file systems have no modes
            file.chmod(stat.S_IMODE(place.stat().st_mode) if place.exists() else usual)

    def _settle(self) -> None:
        """Finish a commit that got to its last file, and undo one that did not."""
        try:
            names, obsolete = json.loads(self._plan.read_bytes())
        except (FileNotFoundError, ValueError):  # nothing has been moved
            return
        moved = [name for name in names if not (self.new / name).exists()]
        if moved == names:
            for name in obsolete:
                with contextlib.suppress(OSError):
                    (self.folder / Path(name).name).unlink()
        else:
            for name in (Path(name).name for name in moved):
                with contextlib.suppress(FileNotFoundError):
                    (self.folder / name).replace(self.new / name)
            for name in (Path(name).name for name in names):
                if (self._old / name).exists() and not (self.folder / name).exists():
                    (self._old / name).replace(self.folder / name)
        self._plan.unlink()

    def remove(self) -> None:
        if not self._plan.exists():  # or else it holds old files that have yet to go back
            shutil.rmtree(self.root, ignore_errors=True)

    def recover(self) -> None:
        """Clear up after a writer that was killed."""
        with self.in_use(wait=False) as abandoned, contextlib.suppress(OSError):
            if abandoned:
                self._settle()
                self._plan.unlink(missing_ok=True)
                self.remove()


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Stage]:
    stage = Stage(folder / f".onnxgrad-{uuid.uuid4().hex[:12]}")
    with contextlib.ExitStack() as stack:
        stack.callback(stage.remove)
        with sole_writer(folder):
            for other in folder.glob(".onnxgrad-*"):
                if _NAME.fullmatch(other.name) and not other.is_symlink():
                    Stage(other).recover()
            stage.root.mkdir()
            stack.enter_context(stage.in_use(wait=True))
        stage.new.mkdir()
        yield stage
