"""Turns documents into tokens, in order, on all cores and in bounded memory."""

import collections
import contextlib
import functools
import os
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from tokenizers import Encoding

from fullbore.data import cuts
from fullbore.data.datatrove import Tokens
from fullbore.data.documents import Conversation, Pair, Text
from fullbore.data.sandbox import Sandboxes
from fullbore.errors import UserError
from fullbore.tokenizer import TokenizerFiles

_BATCH_CHARACTERS = 1 << 18
_BATCH_PIECES = 256
_MOST_THREADS = 32  # Each hands a batch to the tokenizer's own threads.
_NO_ID = 2**32 - 1


@dataclass(frozen=True)
class _Piece:
    """Text that is tokenized by itself."""

    place: str
    text: str
    answers: list[tuple[int, int]] | None = None  # The spans of characters to learn, where not all are.
    context_tokens: int = 0  # See `cuts`.
    opens_prompt: bool = False  # It gets what the tokenizer puts before a prompt, such as BOS.
    ends_document: bool = True
    ends_with_eos: bool = False


class Encoder:
    def __init__(self, files: TokenizerFiles) -> None:
        self._files = files
        self._tokenizer = files.load()
        self.width = 2 if max(self._tokenizer.get_vocab().values(), default=0) < 2**16 else 4

    def encode(self, documents: Iterable[Text | Pair | Conversation]) -> Generator[Tokens, None, None]:
        threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        pending: collections.deque[Future[Tokens]] = collections.deque()
        with contextlib.closing(Sandboxes(self._files, self._tokenizer)) as sandboxes:
            pool = ThreadPoolExecutor(threads)
            try:
                for batch in _batches(piece for document in documents for piece in self._pieces(document)):
                    pending.append(pool.submit(self._encode_batch, batch, sandboxes))
                    if len(pending) > threads:
                        yield pending.popleft().result()
                yield from (future.result() for future in pending)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)
                sandboxes.stop()
                pool.shutdown()

    def _pieces(self, document: Text | Pair | Conversation) -> Iterator[_Piece | Conversation]:
        if isinstance(document, Conversation):
            yield document
        elif isinstance(document, Pair):
            text = document.prompt + document.completion
            answer = (len(document.prompt), len(text))
            yield _Piece(document.place, text, [answer], opens_prompt=True, ends_with_eos=True)
        else:
            with self._blaming(document.place):
                pieces = (
                    _Piece(document.place, text, context_tokens=context_tokens, ends_document=False)
                    for text, context_tokens in cuts.split(self._tokenizer, document.blocks, document.place)
                )
                last = next(pieces)
                for piece in pieces:
                    yield last
                    last = piece
            if last.text:
                yield replace(last, ends_document=True, ends_with_eos=document.ends_with_eos)

    def _encode_batch(self, batch: list[_Piece | Conversation], sandboxes: Sandboxes) -> Tokens:
        rendered = iter(sandboxes.render([item for item in batch if isinstance(item, Conversation)]))
        pieces = [
            _Piece(item.place, *next(rendered)) if isinstance(item, Conversation) else item for item in batch
        ]
        examples = any(piece.answers is not None for piece in pieces)
        ids: list[int] = []
        ends, masks = [], []
        for piece, encoding in zip(pieces, self._tokenize(pieces, with_offsets=examples), strict=True):
            before = self._opening if piece.opens_prompt else []
            own = encoding.ids[piece.context_tokens :]
            if own[: len(before)] == before:  # The user has written it.
                before = []
            after = [self._eos] if piece.ends_with_eos and own[-1:] != [self._eos] else []
            ids += before + own + after
            if piece.ends_document:
                ends.append(len(ids))
            if examples:
                masks.append(_mask(piece, encoding, len(before), len(after)))
        mask = np.concatenate(masks) if examples else None
        return Tokens(np.array(ids, f"<u{self.width}"), np.array(ends, np.int64), mask)

    def _tokenize(self, pieces: list[_Piece], *, with_offsets: bool) -> list[Encoding]:
        encode = self._tokenizer.encode_batch if with_offsets else self._tokenizer.encode_batch_fast
        try:
            encodings: list[Encoding] = encode([piece.text for piece in pieces], add_special_tokens=False)
        except Exception:
            for piece in pieces:
                with self._blaming(piece.place):
                    encode([piece.text], add_special_tokens=False)
            raise
        return encodings

    @contextlib.contextmanager
    def _blaming(self, place: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if type(error) is not Exception:  # The tokenizers library raises no narrower type.
                raise
            raise UserError(f"the tokenizer of {self._files.origin} cannot encode {place}: {error}") from None

    @functools.cached_property
    def _eos(self) -> int:
        return self._files.eos(self._tokenizer)

    @functools.cached_property
    def _opening(self) -> list[int]:
        probe = self._tokenizer.encode("", add_special_tokens=False)
        probe.pad(1, pad_id=_NO_ID)  # Now it has a token that the special ones go around.
        ids: list[int] = self._tokenizer.post_process(probe).ids
        return ids[: ids.index(_NO_ID)]


def _batches(pieces: Iterable[_Piece | Conversation]) -> Iterator[list[_Piece | Conversation]]:
    batch: list[_Piece | Conversation] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += piece.characters if isinstance(piece, Conversation) else len(piece.text)
        if characters >= _BATCH_CHARACTERS or len(batch) == _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _mask(piece: _Piece, encoding: Encoding, before: int, after: int) -> NDArray[np.bool_]:
    """A token is learnt if it overlaps an answer. So is the EOS after it, and not the BOS before it."""
    starts, ends = np.array(encoding.offsets[piece.context_tokens :], np.int64).reshape(-1, 2).T
    learnt = np.full(len(starts), piece.answers is None)
    for start, end in piece.answers or []:
        learnt |= (starts < end) & (ends > start)
    mask = np.concatenate([np.zeros(before, bool), learnt, np.ones(after, bool)])
    if piece.answers is not None and not mask[1:].any():
        raise UserError(f"{piece.place}: there is nothing to learn, as no token belongs to an answer.")
    return mask
