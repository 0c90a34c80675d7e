"""Turns a prompt into tokens, draws each next one from the engine's logits, and turns those into text."""

import contextlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from fullbore import hub, tokenizer
from fullbore._native import Generator
from fullbore.data.documents import Conversation
from fullbore.data.sandbox import Sandboxes
from fullbore.devices import take_device
from fullbore.ending import tell
from fullbore.errors import RunError, UserError
from fullbore.place import Place, take_cores
from fullbore.tokenizer import TokenizerFiles

_HALF_A_CHARACTER = "\ufffd"


@dataclass(frozen=True)
class Sampler:
    temperature: float
    top_k: int | None
    top_p: float
    random: torch.Generator

    def draw(self, logits: torch.Tensor) -> int:
        if not logits.isfinite().all():
            raise RunError("the model's logits are infinite or NaN.")
        if self.temperature == 0:
            return int(logits.argmax())
        ranked, tokens = logits.double().sort(descending=True, stable=True)
        chances = ((ranked - ranked[0]) / self.temperature)[: self.top_k].softmax(0)
        needed = chances.cumsum(0) - chances < self.top_p
        return int(tokens[torch.multinomial(chances * needed, 1, generator=self.random)])


def generate(given: dict[str, Any]) -> Iterator[str]:
    """The new text, piece by piece, for the flags of `fullbore generate`."""
    model, files = tokenizer.find_with_model(given["model"], given.get("tokenizer"))
    codec = files.load()
    prompt = _encode(given["prompt"], files, codec, as_message=given.get("chat", False))

    settings = {
        "model": str(model),
        "device": take_device(given.get("device"), "auto", Place()),
        "threads": take_cores(Place(), given.get("threads")),
        "dtype": given.get("dtype"),
    }
    random = torch.Generator().manual_seed(given.get("seed", 0))
    sampler = Sampler(given.get("temperature", 0), given.get("top_k"), given.get("top_p", 1), random)
    generator = Generator(json.dumps(settings))
    tokens = _continue(generator, prompt, sampler, given.get("max_tokens", 100), _ends(model, files, codec))
    return _decode(codec, prompt, tokens)


def _encode(text: str, files: TokenizerFiles, codec: Tokenizer, *, as_message: bool) -> list[int]:
    if as_message:
        question = Conversation("--chat", [{"role": "user", "content": text}], None, 1, len(text))
        with contextlib.closing(Sandboxes(files, codec)) as sandboxes:
            ((text, _),) = sandboxes.render([question])
    ids: list[int] = codec.encode(text, add_special_tokens=not as_message).ids
    if not ids:
        raise UserError("--prompt has no token to continue from.")
    return ids


def _ends(model: Path, files: TokenizerFiles, codec: Tokenizer) -> set[int]:
    """The EOS that training puts after an answer, and those of the first config that names any."""
    ends = set()
    with contextlib.suppress(UserError):
        ends.add(files.eos(codec))
    for contents in hub.read_files(model, [hub.GENERATION_CONFIG, "config.json"]).values():
        with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
            named = json.loads(contents)["eos_token_id"]
            if named is not None:
                return ends.union(named if isinstance(named, list) else [named])
    return ends


def _continue(
    generator: Generator, prompt: list[int], sampler: Sampler, most: int, ends: set[int]
) -> Iterator[int]:
    latest = prompt
    for count in range(most):
        if count > 0 and len(prompt) + count > generator.room():
            tell(f"warning: the model has embeddings for only {generator.room()} positions.")
            return
        latest = [sampler.draw(generator.extend(latest))]
        if latest[0] in ends:
            return
        yield latest[0]


def _decode(codec: Tokenizer, prompt: list[int], tokens: Iterator[int]) -> Iterator[str]:
    """A token's text depends on those before it, and a character may take several tokens."""
    ids = list(prompt)
    shown = text = codec.decode(ids)
    for token in tokens:
        ids.append(token)
        text = codec.decode(ids)
        if not text.endswith(_HALF_A_CHARACTER):
            yield text[len(shown) :]
            shown = text
    yield text[len(shown) :]
