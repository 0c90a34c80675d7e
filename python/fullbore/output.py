"""The output folder. Only the files that a run writes are ever removed from it."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fullbore.errors import UserError


@dataclass(frozen=True)
class Output:
    folder: Path
    overwrite: bool

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def staging(self) -> Path:
        """Where the export grows until it is whole."""
        return self.folder / ".model.partial"

    @property
    def _records(self) -> list[Path]:
        return [self.folder / "metrics.jsonl", self.folder / "trace.json"]

    def check(self, inputs: Iterable[str] = ()) -> None:
        """Refuses a folder that cannot be written, or not without loss. Changes nothing."""
        nearest = next(path for path in (self.folder, *self.folder.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise UserError(f"--out {self.folder}: {nearest} is not a folder.")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise UserError(f"--out {self.folder}: no permission to write in {nearest}.")
        held = [path.name for path in (*self._records, self.model) if _holds_something(path)]
        if held and not self.overwrite:
            raise UserError(
                f"{self.folder} already holds a run ({', '.join(held)}). "
                "Choose another --out, or add --overwrite."
            )
        for name in inputs:
            if self.model.resolve() in Path(name).resolve().parents:
                raise UserError(
                    f"{name} lies in {self.model}, which this run would replace. Choose another --out."
                )

    @contextlib.contextmanager
    def claim(self, source_model: Path) -> Iterator[None]:
        """Clears the folder of an earlier run, and keeps other runs out of it meanwhile."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.folder, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"cannot create {self.folder}: {error.strerror}.") from None
        try:
            self._lock(descriptor)
            self.check()
            for path in (*self._records, self.staging):
                _remove(path)
            # The model that training starts from stays until its successor is whole.
            if self.model.resolve() != source_model.resolve():
                _remove(self.model)
            yield
        finally:
            os.close(descriptor)

    def stage(self, files: dict[str, bytes]) -> None:
        """Starts the export with the files that the engine does not write."""
        self.staging.mkdir()
        for name, contents in files.items():
            (self.staging / name).write_bytes(contents)

    def publish(self) -> None:
        """Makes the staged export the model, all at once."""
        for path in (*self.staging.iterdir(), self.staging):
            _sync(path)
        replaced = self.folder / ".model.replaced"
        if os.path.lexists(self.model):
            _remove(replaced)
            self.model.rename(replaced)
        self.staging.rename(self.model)
        _sync(self.folder)
        _remove(replaced)

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another run is writing to {self.folder}. Choose another --out.") from None
        except OSError:
            pass  # Some network file systems cannot lock a folder, which is no reason not to train.


def _holds_something(path: Path) -> bool:
    """A run that failed in its first step leaves an empty metrics.jsonl, which is not worth keeping."""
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
