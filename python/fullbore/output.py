"""The output folder. Only the files that a run writes are ever removed from it."""

import contextlib
import fcntl
import itertools
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fullbore.errors import UserError

_MARK = ".mark-"
_LOCK_SECONDS = 2.0  # The ranks of a run that was killed take a moment to go.


@dataclass(frozen=True)
class Output:
    folder: Path
    overwrite: bool = False
    resume: bool = False
    restarted: bool = False  # By a launcher, and not by the user.

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def checkpoints(self) -> Path:
        return self.folder / "checkpoints"

    @property
    def staging(self) -> Path:
        """Where the export grows until it is whole."""
        return self.folder / ".model.partial"

    @property
    def _replaced(self) -> Path:
        """Where the last model waits while its successor moves in."""
        return self.folder / ".model.replaced"

    @property
    def _trash(self) -> Path:
        return self.folder / ".removed"

    @property
    def _records(self) -> list[Path]:
        return [self.folder / name for name in ("metrics.jsonl", "trace.json", "loss.svg")]

    def check(self, inputs: Iterable[str] = ()) -> None:
        """Refuses a folder that cannot be written, or not without loss. Changes nothing."""
        if self.resume and self.overwrite:
            raise UserError(
                "--resume goes on with the run in --out, and --overwrite removes it. Give only one."
            )
        self.check_restart()
        nearest = next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise UserError(f"--out {self.folder}: {nearest} is not a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"--out {self.folder}: no permission to write in {nearest}.")
        held = [
            path.name for path in (*self._records, self.model, self.checkpoints) if _holds_something(path)
        ]
        if held and not (self.overwrite or self.resume):
            raise UserError(
                f"{self.folder} already holds a run ({', '.join(held)}). "
                "Choose another --out, or add --overwrite to replace it or --resume to go on with it."
            )
        for name, folder in itertools.product(inputs, (self.model, self.checkpoints)):
            if folder.resolve() in Path(name).resolve().parents:
                raise UserError(
                    f"{name} lies in {folder}, which this run would replace. Choose another --out."
                )

    def check_restart(self) -> None:
        if self.overwrite and self.restarted and any(self.checkpoints.glob("*/manifest.json")):
            raise UserError(
                f"the launcher has restarted this job, and --overwrite would remove {self.checkpoints}. "
                "Give --resume in its place."
            )

    def create(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot create {self.folder}: {error.strerror}.") from None

    @contextlib.contextmanager
    def marked(self) -> Iterator[str]:
        """Leaves a mark for a while, by which other hosts can tell that they see the same folder."""
        self.create()
        mark = self.folder / (_MARK + secrets.token_hex(8))
        mark.touch()
        try:
            yield mark.name
        finally:
            mark.unlink(missing_ok=True)

    def has_mark(self, mark: str) -> bool:
        with contextlib.suppress(UserError):
            self.create()  # A network file system may remember that the folder was not there.
        return (self.folder / mark).exists()

    def clear(self, source_model: Path) -> None:
        """Makes room for this run, under the folder's lock."""
        self.check()
        if os.path.lexists(self._replaced) and not os.path.lexists(self.model):
            self._replaced.rename(self.model)
        for litter in (self.staging, self._replaced, self._trash, *self.folder.glob(_MARK + "*")):
            _remove(litter)
        if self.resume:
            return
        # The model that training starts from stays until its successor is whole.
        old_model = [self.model] * (self.model.resolve() != source_model.resolve())
        for path in filter(os.path.lexists, (self.checkpoints, *self._records, *old_model)):
            _remove(path.rename(self._trash))  # A kill leaves all of it or nothing.

    def stage(self, files: dict[str, bytes]) -> None:
        """Starts the export with the files that the engine does not write."""
        self.staging.mkdir()
        for name, contents in files.items():
            (self.staging / name).write_bytes(contents)

    def publish(self) -> None:
        """Makes the staged export the model, all at once."""
        for path in (*self.staging.iterdir(), self.staging):
            _sync(path)
        if os.path.lexists(self.model):
            self.model.rename(self._replaced)
        self.staging.rename(self.model)
        _sync(self.folder)
        _remove(self._replaced)


class Lock:
    """Keeps other runs out of a folder. The kernel lets go of it however this process ends."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None

    def take(self) -> None:
        if self._descriptor is None:
            self._descriptor = os.open(self._folder, os.O_RDONLY)
        deadline = time.monotonic() + _LOCK_SECONDS
        while _is_locked_by_another(self._descriptor):
            if time.monotonic() > deadline:
                raise UserError(f"another run is writing to {self._folder}. Choose another --out.")
            time.sleep(0.1)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)


def _is_locked_by_another(descriptor: int) -> bool:
    """Takes the lock if not."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass  # Some network file systems cannot lock a folder, which is no reason not to train.
    return False


def _holds_something(path: Path) -> bool:
    """A run that failed in its first step leaves an empty metrics.jsonl, which is not worth keeping."""
    if path.is_dir():
        return any(path.iterdir())
    return path.stat().st_size > 0 if path.is_file() else os.path.lexists(path)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
