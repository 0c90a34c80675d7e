"""`fullbore generate`: a quick look at what a model writes."""

import argparse
import sys
import unicodedata

from fullbore import options
from fullbore.errors import UserError
from fullbore.options import OPTIONS, Option
from fullbore.values import Integer, Number, Switch, Text

_OPTIONS = [
    OPTIONS["model"]._replace(help="a hub name, or a folder"),
    Option("prompt", Text(), "the text to continue"),
    Option("chat", Switch(), "make the prompt a user's message, through the model's chat template"),
    Option("max_tokens", Integer(), "stop after so many, if no end token comes first", "100"),
    Option("temperature", Number(), "0 takes the likeliest token each time", "0"),
    Option("top_k", Integer(), "sample among so many of the likeliest tokens", "all"),
    Option("top_p", Number("P"), "sample among the likeliest tokens that make up this probability", "1"),
    OPTIONS["seed"]._replace(help="of the sampling"),
    OPTIONS["tokenizer"]._replace(help="for the prompt and the answer"),
    OPTIONS["dtype"],
    OPTIONS["device"]._replace(help="where the model runs"),
    OPTIONS["threads"]._replace(help="threads", default="the allowed cores"),
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Continues a prompt on one device, and prints the new text as it comes."
    options.add_flags(parser, _OPTIONS, required=("model", "prompt"))


def run(args: argparse.Namespace) -> None:
    given = options.read_flags(args, _OPTIONS)
    if given.get("temperature", 0) < 0:
        raise UserError("--temperature must not be negative.")
    if not 0 < given.get("top_p", 1) <= 1:
        raise UserError("--top-p must be above 0 and at most 1.")
    for key in ("top_k", "top_p", "seed"):
        if key in given and not given.get("temperature"):
            raise UserError(f"--{key.replace('_', '-')} is for sampling. Give a --temperature above 0.")

    from fullbore import generation  # Imports torch, which takes seconds.

    for text in generation.generate(given):
        # A terminal would obey the control characters that a model can write.
        shown = (
            "".join(c for c in text if unicodedata.category(c) != "Cc" or c in "\n\t")
            if sys.stdout.isatty()
            else text
        )
        print(shown, end="", flush=True)
    print()
