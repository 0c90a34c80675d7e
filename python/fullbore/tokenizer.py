"""A model's tokenizer, as the files that transformers reads."""

import codecs
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from fullbore import hub, json_text
from fullbore.errors import UserError

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerFiles:
    origin: str  # As the user named it.
    contents: dict[str, bytes]
    # Ends documents where these files name no token for that, as GPT-2's do not.
    spare_eos: int | None = None

    @property
    def definition(self) -> bytes:
        if "tokenizer.json" not in self.contents:
            raise UserError(
                f"text needs a tokenizer, and {self.origin} has no tokenizer.json. "
                "Give --tokenizer a hub name, a folder that has one, or `bytes`."
            )
        return self.contents["tokenizer.json"]

    def load(self) -> tokenizers.Tokenizer:
        definition = self.definition.removeprefix(codecs.BOM_UTF8)
        try:
            tokenizer = tokenizers.Tokenizer.from_buffer(definition)
        except Exception as error:  # The library raises no narrower type.
            raise UserError(f"cannot read the tokenizer.json of {self.origin}: {error}") from None
        # The file may keep the settings of whoever last used it.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if isinstance(tokenizer.model, models.BPE):
            tokenizer.model.dropout = None
        self._add_tokens_of_config(tokenizer)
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
            return {"default": self._decode("chat_template.jinja", self.contents["chat_template.jinja"])}
        config = self._json("chat_template.json") | self._json("tokenizer_config.json")
        given = config.get("chat_template") or []
        if isinstance(given, str):
            return {"default": given}
        if isinstance(given, list) and all(map(_is_named_template, given)):
            return {named["name"]: named["template"] for named in given}
        raise UserError(f"the chat_template of {self.origin} is neither text nor a list of named templates.")

    def with_templates(self, files: dict[str, bytes]) -> "TokenizerFiles":
        """Moves NAME.jinja files into the config, since a checkpoint keeps no folders of files."""
        more = {name.removesuffix(".jinja"): self._decode(name, text) for name, text in files.items()}
        templates = self.chat_templates() | more
        listed = [{"name": name, "template": template} for name, template in templates.items()]
        config = self._json("tokenizer_config.json") | {"chat_template": listed}
        contents = self.contents | {"tokenizer_config.json": json.dumps(config, indent=2).encode()}
        contents.pop("chat_template.jinja", None)
        return replace(self, contents=contents)

    def _add_tokens_of_config(self, tokenizer: tokenizers.Tokenizer) -> None:
        """Text is never split within these, though tokenizer.json may not know that."""
        listed = self._json("tokenizer_config.json").get("added_tokens_decoder") or {}
        if not (isinstance(listed, dict) and all(map(_is_added_token, listed, listed.values()))):
            raise UserError(
                f"the tokenizer_config.json of {self.origin}: added_tokens_decoder must map ids to tokens."
            )
        tokenizer.add_tokens([_added_token(listed[key]) for key in sorted(listed, key=int)])
        added = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        named = sorted(set(self.special_tokens().values()) - added)
        tokenizer.add_special_tokens([token for token in named if tokenizer.token_to_id(token) is not None])

    def _decode(self, name: str, contents: bytes) -> str:
        try:
            return contents.decode("utf-8-sig")
        except UnicodeError:
            raise UserError(f"the {name} of {self.origin} is not UTF-8.") from None

    def _json(self, name: str) -> dict[str, Any]:
        if name not in self.contents:
            return {}
        try:
            value = json_text.parse(self.contents[name])
        except ValueError as error:
            raise UserError(f"the {name} of {self.origin} is not valid JSON: {error}.") from None
        if not isinstance(value, dict):
            raise UserError(f"the {name} of {self.origin} does not hold a JSON object.")
        return value


def _is_named_template(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in ("name", "template"))


def _is_added_token(key: str, value: Any) -> bool:
    return (
        re.fullmatch("[0-9]{1,10}", key) is not None
        and isinstance(value, dict)
        and isinstance(value.get("content"), str)
        and all(isinstance(value.get(flag, False), bool) for flag in _TOKEN_FLAGS)
    )


def _added_token(value: dict[str, Any]) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(
        value["content"], **{key: value[key] for key in _TOKEN_FLAGS if key in value}
    )


def find_with_model(model: str, tokenizer: str | None) -> tuple[Path, TokenizerFiles]:
    """The model's folder and the tokenizer. A mistake in the second should not wait for the weights."""
    chosen = None if tokenizer is None else named(tokenizer)
    folder = hub.find_model(model)
    return folder, chosen or of_model(model, folder)


def of_model(name: str, folder: Path) -> TokenizerFiles:
    files = TokenizerFiles(name, hub.read_files(folder, hub.TOKENIZER_FILES), _eos_of_model(folder))
    templates = folder / hub.NAMED_TEMPLATES
    named = hub.read_files(templates, sorted(path.name for path in templates.glob("*.jinja")))
    return files.with_templates(named) if named else files


def _eos_of_model(folder: Path) -> int | None:
    try:
        given = json_text.parse(hub.read_files(folder, ["config.json"])["config.json"])["eos_token_id"]
        first = given[0] if isinstance(given, list) else given
    except (ValueError, LookupError, TypeError):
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
