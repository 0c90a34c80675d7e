"""Tokenizes text of any length in bounded memory, to the tokens that one call on all of it would give.

The text is taken apart at *cuts*: ends of words where what follows does not change the earlier tokens.
Some tokenizers treat the start of their input specially, so a piece is encoded behind its *context*, the text
just before it, whose tokens are then dropped.
"""

import itertools
import re
from collections.abc import Iterable, Iterator

from tokenizers import Tokenizer

_CONTEXT = 256  # Characters; far more than a token spans.
_WORD_END = re.compile(r"(?<=\w)\W")
_TRIES_A_BLOCK = 64
_PIECES_AT_ONCE = 32  # The tokenizer spreads them over its threads.


def encode(tokenizer: Tokenizer, blocks: Iterable[str]) -> Iterator[list[int]]:
    pieces = _split(tokenizer, blocks)
    while batch := list(itertools.islice(pieces, _PIECES_AT_ONCE)):
        encodings = tokenizer.encode_batch_fast([text for text, _ in batch], add_special_tokens=False)
        for encoding, (_, context_tokens) in zip(encodings, batch, strict=True):
            yield encoding.ids[context_tokens:]


def _split(tokenizer: Tokenizer, blocks: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Each piece behind its context, and the number of tokens in that context."""
    pending: list[str] = []
    context_tokens = 0
    for block in blocks:
        cut = _find_cut(tokenizer, block)
        if cut is None:
            pending.append(block)
            continue
        yield "".join([*pending, block[:cut]]), context_tokens
        pending = [block[cut - _CONTEXT :]]
        context_tokens = len(_ids(tokenizer, block[cut - _CONTEXT : cut]))
    yield "".join(pending), context_tokens


def _find_cut(tokenizer: Tokenizer, block: str) -> int | None:
    for word_end in itertools.islice(
        _WORD_END.finditer(block, _CONTEXT, len(block) - _CONTEXT), _TRIES_A_BLOCK
    ):
        cut = word_end.start()
        before = _ids(tokenizer, block[cut - _CONTEXT : cut])
        if _ids(tokenizer, block[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before:
            return cut
    return None


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    ids: list[int] = tokenizer.encode(text, add_special_tokens=False).ids
    return ids
