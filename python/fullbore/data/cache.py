"""Text is tokenized once. Its tokens are kept under a hash of all that they depend on."""

import fcntl
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import tokenizers

from fullbore.data import datatrove, formats
from fullbore.data.prepare import prepare
from fullbore.data.sources import name_some
from fullbore.errors import RunError
from fullbore.text_files import cannot_read
from fullbore.tokenizer import TokenizerFiles

_VERSION = 2  # Raise it when the same files and tokenizer would give other tokens.


def tokens_of(
    names: list[str], tokenizer: TokenizerFiles, field: str | None, announce: Callable[[str], None]
) -> str:
    """One token file for all the named files."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fullbore", "tokens")
    cached = folder / f"{_key(names, tokenizer, field)}.ds"
    if datatrove.is_whole(cached):
        return str(cached)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with cached.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Under torchrun every rank comes here, and one does the work.
            if not datatrove.is_whole(cached):
                announce(f"Tokenizing {name_some(names)}")
                prepare(names, tokenizer, field, cached, cached.with_suffix(".partial"))
    except BrokenPipeError:  # From announcing.
        raise
    except OSError as error:
        raise RunError(
            f"cannot cache the tokens of {name_some(names)} in {folder}: {error.strerror}. "
            "XDG_CACHE_HOME chooses another place."
        ) from None
    return str(cached)


def _key(names: list[str], tokenizer: TokenizerFiles, field: str | None) -> str:
    facts = [_VERSION, tokenizers.__version__, field, tokenizer.spare_eos]
    facts += [
        f"{name} {hashlib.sha256(contents).hexdigest()}" for name, contents in tokenizer.contents.items()
    ]
    facts += [f"{formats.of(name).name} {_hash_of_file(name)}" for name in names]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def _hash_of_file(name: str) -> str:
    digest = hashlib.sha256()
    try:
        with open(name, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise cannot_read(name, error) from None
    return digest.hexdigest()
