"""A model's tokenizer, as the files that transformers reads."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from fullbore import hub
from fullbore.errors import UserError


@dataclass(frozen=True)
class TokenizerFiles:
    origin: str  # As the user named it.
    contents: dict[str, bytes]
    spare_eos: int | None = (
        None  # Ends documents where these files name no token for that, as GPT-2's do not.
    )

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

    def special_tokens(self) -> dict[str, str]:
        """By name, such as eos_token."""
        config = self._json("tokenizer_config.json")
        if "added_tokens_decoder" not in config:  # Only then does transformers read the older file.
            config |= self._json("special_tokens_map.json")
        tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token")
        }
        return {name: token for name, token in tokens.items() if isinstance(token, str)}

    def eos(self, tokenizer: tokenizers.Tokenizer) -> int:
        token = self.special_tokens().get("eos_token")
        found: int | None = self.spare_eos if token is None else tokenizer.token_to_id(token)
        if found is None or tokenizer.id_to_token(found) is None:
            raise UserError(
                f"records end with the EOS token, and the tokenizer of {self.origin} has none. "
                "Name a token of its vocabulary as eos_token in its tokenizer_config.json."
            )
        return found

    def chat_templates(self) -> dict[str, str]:
        """By name. Most tokenizers have only `default`, and those of base models have none."""
        if "chat_template.jinja" in self.contents:
            return {"default": self._text("chat_template.jinja")}
        config = self._json("chat_template.json") | self._json("tokenizer_config.json")
        given = config.get("chat_template") or []
        if isinstance(given, str):
            return {"default": given}
        if isinstance(given, list) and all(map(_is_named_template, given)):
            return {named["name"]: named["template"] for named in given}
        raise UserError(f"the chat_template of {self.origin} is neither text nor a list of named templates.")

    def _text(self, name: str) -> str:
        try:
            return self.contents[name].decode("utf-8-sig")
        except UnicodeError:
            raise UserError(f"the {name} of {self.origin} is not UTF-8.") from None

    def _json(self, name: str) -> dict[str, Any]:
        if name not in self.contents:
            return {}
        try:
            value = json.loads(self.contents[name])
        except (ValueError, RecursionError) as error:
            raise UserError(f"the {name} of {self.origin} is not valid JSON: {error}.") from None
        if not isinstance(value, dict):
            raise UserError(f"the {name} of {self.origin} does not hold a JSON object.")
        return value


def _is_named_template(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("name", "template"))


def of_model(name: str, folder: Path) -> TokenizerFiles:
    return TokenizerFiles(name, hub.read_files(folder, hub.TOKENIZER_FILES), _eos_of_model(folder))


def _eos_of_model(folder: Path) -> int | None:
    try:
        given = json.loads((folder / "config.json").read_bytes())["eos_token_id"]
        first = given[0] if isinstance(given, list) else given
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None  # The engine says what is wrong with a model's config.
    return first if type(first) is int and 0 <= first < 2**32 else None


def named(name: str) -> TokenizerFiles:
    """The tokenizer that --tokenizer names."""
    if name == "bytes":
        return _bytes()
    files = of_model(name, hub.find_tokenizer(name))
    files.load()
    return files


def _bytes() -> TokenizerFiles:
    """Each byte of UTF-8 is a token, whose id is its value. NUL ends a document."""
    # The byte-level pre-tokenizer spells a visible Latin-1 byte as itself, and the others from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    contents = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(config, indent=2)}
    return TokenizerFiles("bytes", {name: text.encode() for name, text in contents.items()}, spare_eos=0)
