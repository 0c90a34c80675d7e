"""A model's tokenizer, as the files that transformers reads."""

import json
from dataclasses import dataclass
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from fullbore import hub
from fullbore.errors import UserError


@dataclass(frozen=True)
class TokenizerFiles:
    origin: str  # As the user named it.
    contents: dict[str, bytes]

    @property
    def definition(self) -> bytes:
        if "tokenizer.json" not in self.contents:
            raise UserError(
                f"text needs a tokenizer, and {self.origin} has no tokenizer.json. "
                "Give --tokenizer a hub name, a folder that has one, or `bytes`."
            )
        return self.contents["tokenizer.json"]

    def load(self) -> tokenizers.Tokenizer:
        definition = self.definition
        try:
            tokenizer = tokenizers.Tokenizer.from_buffer(definition)
        except Exception as error:  # The library raises no narrower type.
            raise UserError(f"cannot read the tokenizer.json of {self.origin}: {error}") from None
        # The file may keep the settings of whoever last used it.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if isinstance(tokenizer.model, models.BPE):
            tokenizer.model.dropout = None
        return tokenizer


def of_model(name: str, folder: Path) -> TokenizerFiles:
    return TokenizerFiles(name, hub.read_files(folder, hub.TOKENIZER_FILES))


def named(name: str) -> TokenizerFiles:
    """The tokenizer that --tokenizer names."""
    if name == "bytes":
        return _bytes()
    files = of_model(name, hub.find_tokenizer(name))
    files.load()
    return files


def _bytes() -> TokenizerFiles:
    """Each byte of UTF-8 is a token, whose id is its value."""
    # The byte-level pre-tokenizer spells a visible Latin-1 byte as itself, and the others from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    contents = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config, indent=2)}
    return TokenizerFiles("bytes", {name: text.encode() for name, text in contents.items()})
