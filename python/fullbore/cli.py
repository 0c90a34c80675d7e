"""The `fullbore` command: parses the line, and turns failures into one message and an exit code."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from fullbore import (
    __version__,
    eval_command,
    export_command,
    generate_command,
    options,
    plan_command,
    prepare_command,
    schedule_command,
)
from fullbore.ending import Ending, silence
from fullbore.errors import RunError, UserError
from fullbore.spelling import did_you_mean

_OTHER_COMMANDS = [
    ("plan", plan_command, "rank the layouts of a job by speed, and show their memory"),
    ("eval", eval_command, "measure a model's loss and perplexity"),
    ("generate", generate_command, "continue a prompt"),
    ("prepare", prepare_command, "tokenize data ahead of training"),
    ("export", export_command, "make a Hugging Face folder of a checkpoint"),
    ("schedule", schedule_command, "show a pipeline schedule and what it costs"),
]


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = parse(words)
        args.run(args)
        sys.stdout.flush()
    except (Ending, UserError, RunError, OSError, KeyboardInterrupt) as error:
        if isinstance(error, BrokenPipeError):
            silence(sys.stdout)
        if isinstance(error, UserError) and words[:1] in (["train"], ["eval"]):
            from fullbore.launch import cluster  # Its imports would slow down --help.

            cluster.share_mistake(error)
        ending = Ending.of(error)
        ending.announce()
        return ending.code
    return 0


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="fullbore", description="Trains language models through zero-bubble pipelines.")
    parser.add_argument("--version", action="version", version=f"fullbore {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    train = commands.add_parser(
        "train",
        help="train or fine-tune a model",
        usage="%(prog)s [RUN.toml] --model NAME|FOLDER --data FILE... --out FOLDER [flags]",
        description="Trains a Hugging Face model. Starts pp x dp x tp ranks, unless a launcher has done so.",
    )
    options.add_arguments(train)
    train.set_defaults(run=_train)

    for name, module, purpose in _OTHER_COMMANDS:
        command_parser = commands.add_parser(name, help=purpose)
        module.add_arguments(command_parser)
        command_parser.set_defaults(run=module.run)

    command, *rest = argv or ["--help"]
    if command in commands.choices:
        _refuse_unknown_flags(commands.choices[command], rest)
    elif command.startswith("-"):
        _refuse_unknown_flags(parser, [command])
    else:
        known = ", ".join(commands.choices)
        raise UserError(
            f"unknown command {command}; there are {known}.{did_you_mean(command, commands.choices)}"
        )
    return parser.parse_args([command, *rest])


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        # An abbreviation in a script would break when a flag is added.
        super().__init__(allow_abbrev=False, **settings)
        # argparse would take -1e-3 or -1,2 for a flag, and report a missing value.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _refuse_unknown_flags(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    """Comes before parsing, where a misspelt flag would be reported as a missing one or a stray value."""
    flags = [flag for action in parser._actions for flag in action.option_strings]
    for word in words:
        flag = word.partition("=")[0]
        if re.fullmatch(r"--?[A-Za-z]\S*", flag) and flag not in flags:
            hint = did_you_mean(flag, flags) or f" See `{parser.prog} --help`."
            raise UserError(f"unknown flag {flag}.{hint}")


def _train(args: argparse.Namespace) -> None:
    given = options.gather(args)
    from fullbore import train_command  # Its imports would slow down --help.

    train_command.run(given)
