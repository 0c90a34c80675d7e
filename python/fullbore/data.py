"""Turns the user's data files into token files for the engine. Text is tokenized once and cached."""

import fcntl
import hashlib
import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import tokenizers

from fullbore import encoding, text_files
from fullbore.errors import RunError, UserError
from fullbore.tokenizer import TokenizerFiles

_TOKEN_SUFFIXES = (".npy", ".bin")
# Taken for text, these would train on their syntax, or fail with a message that misses the point.
_UNREAD_FORMATS = {
    "JSON": (".json", ".jsonl", ".ndjson"),
    "tabular": (".csv", ".tsv", ".parquet", ".arrow", ".xlsx"),
    "compressed or archived": (".gz", ".tgz", ".bz2", ".xz", ".zst", ".zip", ".tar"),
    "word-processor or PDF": (".doc", ".docx", ".odt", ".rtf", ".pdf"),
    "datatrove": (".ds",),
    "Megatron index": (".idx",),
    "tensor": (".npz", ".pt", ".pth", ".pkl", ".safetensors"),
}
_CACHE_VERSION = 1  # Raise it when the same file and tokenizer would give other tokens.


def check(name: str) -> None:
    """What can be known at a glance, before a model is downloaded."""
    suffix = Path(name).suffix.lower()
    for kind, suffixes in _UNREAD_FORMATS.items():
        if suffix in suffixes:
            raise UserError(
                f"{name}: Fullbore does not read {kind} files ({suffix}). "
                "Give plain text, or tokens as .npy or headerless .bin."
            )
    try:
        status = os.stat(name)
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}.") from None
    if stat.S_ISDIR(status.st_mode):
        raise UserError(f"{name} is a folder. Name the files in it, as in {os.path.join(name, '*.txt')}.")
    if not stat.S_ISREG(status.st_mode):
        raise UserError(f"{name} is a pipe or a device. Save the data to a file.")
    if status.st_size == 0:
        raise UserError(f"{name} is empty.")


def token_file(name: str, tokenizer: TokenizerFiles, announce: Callable[[str], None]) -> str:
    """The file itself if it holds tokens, or else the cached tokens of its text."""
    if Path(name).suffix.lower() in _TOKEN_SUFFIXES:
        return name
    cached = _cache_folder() / f"{_cache_key(name, tokenizer)}.npy"
    if not _is_whole(cached):
        try:
            _fill_cache(cached, name, tokenizer, announce)
        except OSError as error:
            raise RunError(
                f"cannot cache the tokens of {name} in {cached.parent}: {error.strerror}. "
                "XDG_CACHE_HOME chooses another place."
            ) from None
    return str(cached)


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fullbore", "tokens")


def _cache_key(name: str, tokenizer: TokenizerFiles) -> str:
    digest = hashlib.sha256(f"{_CACHE_VERSION} {tokenizers.__version__}".encode())
    digest.update(hashlib.sha256(tokenizer.definition).digest())
    try:
        with open(name, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise UserError(f"cannot read {name}: {error.strerror}.") from None
    return digest.hexdigest()[:32]


def _is_whole(cached: Path) -> bool:
    try:
        np.load(cached, mmap_mode="r")
    except (OSError, ValueError, EOFError):
        return False
    return True


def _fill_cache(cached: Path, name: str, files: TokenizerFiles, announce: Callable[[str], None]) -> None:
    cached.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = cached.with_suffix(".partial")
    with cached.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Under torchrun every rank comes here, and one does the work.
        if _is_whole(cached):
            return
        tokenizer = files.load()
        announce(f"Tokenizing {name}")
        dtype = "<u2" if max(tokenizer.get_vocab().values(), default=0) < 2**16 else "<u4"
        try:
            with partial.open("wb") as file:
                if _write_npy(file, dtype, encoding.encode(tokenizer, text_files.read_blocks(name))) == 0:
                    raise UserError(f"{name} holds no text.")
            partial.replace(cached)
        except Exception as error:
            if type(error) is Exception:  # The tokenizers library raises no narrower type.
                raise UserError(f"the tokenizer of {files.origin} cannot encode {name}: {error}") from None
            raise
        finally:
            partial.unlink(missing_ok=True)


def _write_npy(file: BinaryIO, dtype: str, pieces: Iterable[list[int]]) -> int:
    def write_header(count: int) -> None:  # NumPy pads it so that its length does not depend on the count.
        np.lib.format.write_array_header_1_0(
            file, {"descr": dtype, "fortran_order": False, "shape": (count,)}
        )

    write_header(0)
    count = 0
    for ids in pieces:
        file.write(np.array(ids, dtype).tobytes())
        count += len(ids)
    file.seek(0)
    write_header(count)
    file.flush()
    os.fsync(file.fileno())
    return count
