"""Files are written in a hidden folder beside their place, and then moved in together.

A rename replaces only one file. So each of several files first becomes a link to its own old
contents, by way of one shared link. Renaming that link shows all the new contents at once, and
then the new files take the links' places. The folder's other files are never touched.
"""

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
_BEFORE, _AFTER, _SHOWN, _NEXT = "before", "after", "shown", "next"
_BEING_MOVED = re.compile(rf"{_NAME.pattern}[/\\]({_BEFORE}|{_AFTER}|{_SHOWN})[/\\]")


def resolved(path: str | os.PathLike[str]) -> Path:
    """Follows a user's links, but none that stands for a file while that is being replaced."""
    return Path(_BEING_MOVED.sub("", os.path.realpath(path)))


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


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Make other writers in this folder wait, and clear up after those that were killed."""
    with _locked(folder, os.O_RDONLY):
        for other in folder.glob(".onnxgrad-*"):
            if _NAME.fullmatch(other.name) and not other.is_symlink():
                Stage(other).recover()
        yield


class Stage:
    """One writer's hidden folder. What it writes in `new` is meant for `folder`.

    Files go by their paths within `folder`. Only its sole writer may commit them.
    """

    def __init__(self, root: Path) -> None:
        self.root, self.folder, self.new = root, root.parent, root / "new"
        self._plan = root / "plan.json"

    def in_use(self, wait: bool) -> contextlib.AbstractContextManager[bool]:
        return _locked(self.root / "lock", os.O_RDWR | os.O_CREAT, wait)

    def aside(self, place: Path) -> Path:
        """Where to write the file that is meant for `place`."""
        path = self.new / place.relative_to(self.folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def commit_one(self, name: str, data: Sequence[str] = (), obsolete: Sequence[str] = ()) -> None:
        """Replace one file by one rename. Its `data` files have unused names, and go in first."""
        with self._planned([*data, name], f"{_AFTER}/{name}", [], added=data, obsolete=obsolete):
            for each in (*data, name):
                (self.root / _AFTER / each).replace(self.folder / each)

    def commit_all(self, names: Sequence[str], obsolete: Sequence[str] = ()) -> None:
        """Replace these files and remove the `obsolete` ones, all at once or not at all."""
        has_links = self._make_switch()
        with self._planned(names, _NEXT, [*names, *obsolete]):
            # onnxruntime follows a link to a data file only if the model is a link too.
            for name in (*reversed(names), *obsolete):
                self._set_aside(name, has_links)
            (self.root / _NEXT).replace(self.root / _SHOWN)

    def _make_switch(self) -> bool:
        """Returns whether it is a link. FAT has none, and Windows cannot rename one over another."""
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                (self.root / _SHOWN).symlink_to(_BEFORE)
                (self.root / _NEXT).symlink_to(_AFTER)
                return True
        (self.root / _NEXT).touch()
        return False

    def _set_aside(self, name: str, has_links: bool) -> None:
        """Without links the file is missing for a moment, but old and new are never mixed."""
        place, kept, link = self.folder / name, self.root / _BEFORE / name, self.root / "link"
        kept.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(place) and not (has_links and _hard_linked(place, kept)):
            place.replace(kept)
        if has_links:
            link.symlink_to(os.path.relpath(self.root / _SHOWN / name, place.parent))
            link.replace(place)

    @contextlib.contextmanager
    def _planned(
        self,
        written: Sequence[str],
        switch: str,
        set_aside: Sequence[str],
        added: Sequence[str] = (),
        obsolete: Sequence[str] = (),
    ) -> Iterator[None]:
        """Record what `_settle` needs. The commit has happened once `switch` has been renamed."""
        for name in written:
            self._make_durable(name)
        self.new.rename(self.root / _AFTER)
        draft = self.root / "draft.json"
        draft.write_text(json.dumps([switch, set_aside, added, obsolete]), encoding="utf-8")
        draft.rename(self._plan)
        try:
            yield
            self._settle()
        except BaseException:
            self._settle()
            raise

    def _make_durable(self, name: str) -> None:
        file, place = self.new / name, self.folder / name
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())
        # safetensors makes its files private to their owner
        usual = self.new.stat().st_mode & 0o666
        with contextlib.suppress(PermissionError):  # some file systems have no modes
            file.chmod(stat.S_IMODE(place.stat().st_mode) if place.exists() else usual)

    def _settle(self) -> None:
        """Finish a commit that has happened, and undo one that has not."""
        if not self._plan.exists():
            return
        switch, set_aside, added, obsolete = json.loads(self._plan.read_bytes())
        # A downloaded folder could come with a plan that names files elsewhere.
        if not all(
            (self.folder / name).parent.resolve().is_relative_to(self.folder.resolve())
            for name in (*set_aside, *added, *obsolete)
        ):
            raise ValueError(f"{self._plan} names files outside its folder")
        is_done = not os.path.lexists(self.root / switch)
        for name in set_aside:
            place, kept = self.folder / name, self.root / (_AFTER if is_done else _BEFORE) / name
            is_our_link = place.is_symlink() and self.root.name in place.readlink().parts
            if os.path.lexists(kept) and (is_our_link or not os.path.lexists(place)):
                kept.replace(place)
            elif is_our_link:
                place.unlink()
        moved_in = [name for name in added if not (self.root / _AFTER / name).exists()]
        for name in obsolete if is_done else moved_in:
            with contextlib.suppress(OSError):
                (self.folder / name).unlink()
        self._plan.unlink()

    def remove(self) -> None:
        if not self._plan.exists():  # or else it holds files that have yet to go to their places
            shutil.rmtree(self.root, ignore_errors=True)

    def recover(self) -> None:
        """Clear up after a writer that was killed."""
        with self.in_use(wait=False) as abandoned, contextlib.suppress(OSError, ValueError):
            if abandoned:
                self._settle()
                self.remove()


def _hard_linked(file: Path, link: Path) -> bool:
    try:
        os.link(file, link, follow_symlinks=False)
    except OSError:  # some network file systems have only symbolic links
        return False
    return True


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Stage]:
    stage = Stage(folder / f".onnxgrad-{uuid.uuid4().hex[:12]}")
    with contextlib.ExitStack() as stack:
        stack.callback(stage.remove)
        with sole_writer(folder):
            stage.root.mkdir()
            stack.enter_context(stage.in_use(wait=True))
        stage.new.mkdir()
        yield stage
