"""The options of `fullbore train`. One table gives the flags, the TOML keys and the help.

Options that are not given stay absent: the engine knows their defaults, which depend on model and device.
"""

import argparse
import functools
import re
import sys
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from fullbore import json_text, text_files
from fullbore.errors import UserError
from fullbore.spelling import did_you_mean
from fullbore.values import (
    Choice,
    Files,
    Integer,
    Kind,
    Name,
    Number,
    Pair,
    Positive,
    Seconds,
    Subset,
    Switch,
)

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

DEFAULT_TIMEOUT = 600.0
USUAL_BATCH = 8


class Option(NamedTuple):
    key: str
    kind: Kind
    help: str
    default: str = ""

    @property
    def flag(self) -> str:
        return "--" + self.key.replace("_", "-")


_AXIS_DEFAULT = "chosen, or 1 once any of --pp, --dp and --tp is given"
GROUPS = {
    "input and output": [
        Option("model", Name("NAME|FOLDER"), "a hub name, or a folder; config.json alone is untrained"),
        Option("data", Files(), "files, folders or patterns of text or tokens; NAME@WEIGHT mixes them"),
        Option(
            "field",
            Name("NAME"),
            "the field of a record to learn",
            "messages, prompt and completion, or text",
        ),
        Option("out", Name("FOLDER"), "where metrics.jsonl, model/ and checkpoints/ go"),
        Option("overwrite", Switch(), "replace the run that the output folder holds"),
        Option("tokenizer", Name("NAME|FOLDER|bytes"), "for text and for the export", "the model's"),
        Option("token_bytes", Integer(), "width of a token in .bin files, 2 or 4", "from the vocabulary"),
    ],
    "validation": [
        Option("val_data", Files(), "held-out data, whose loss is taken during the run"),
        Option("val_every", Integer(), "steps between two validations", "a tenth of the steps"),
        Option("val_samples", Integer(), "validate on only the first N sequences", "all"),
    ],
    "checkpoints": [
        Option(
            "save_every", Integer(), "steps between checkpoints", "only when SIGTERM or Ctrl-C stops the run"
        ),
        Option("keep_checkpoints", Integer(), "how many of the newest stay", "2"),
        Option("resume", Switch(), "go on from the output folder's newest checkpoint, if it has one"),
    ],
    "batch": [
        Option("steps", Integer(), "optimizer steps", "from --epochs"),
        Option("epochs", Number(), "passes over the data, in place of --steps", "1"),
        Option("seq_len", Integer(), "tokens a sequence", "the model's, up to 256 on a CPU, 2048 on a GPU"),
        Option(
            "batch_size",
            Integer(),
            "sequences a step, over all ranks",
            f"{USUAL_BATCH}, rounded up to suit --dp",
        ),
        Option("micro_batch_size", Integer(), "sequences a microbatch", "to suit the batch"),
        Option("seed", Integer(least=0), "seed of data order, dropout and random weights", "0"),
        Option(
            "pack",
            Choice("auto", "stream", "documents", "whole"),
            "how documents fill a sequence",
            "auto: whole for instruction data, else stream",
        ),
        Option("no_shuffle", Switch(), "take samples in the order of the files"),
        Option(
            "balance_loss",
            Number(),
            "coefficient of the experts' balancing loss",
            "the model's if its config has output_router_logits, else 0",
        ),
    ],
    "AdamW": [
        Option("lr", Number(), "peak learning rate", "5e-5, or 1e-3 from random weights"),
        Option("lr_schedule", Choice("constant", "cosine", "linear", "wsd"), "after warm-up", "cosine"),
        Option("warmup_steps", Integer(least=0), "steps of linear warm-up", "a twentieth of the steps"),
        Option("betas", Pair(), "decay rates of the two moments", "0.9,0.95"),
        Option("eps", Number(), "added to the denominator", "1e-8"),
        Option("weight_decay", Number(), "on matrices and embeddings only", "0.1"),
        Option("clip", Number(), "largest gradient norm; 0 is off", "1"),
    ],
    "precision": [
        Option("dtype", Choice("fp32", "bf16", "fp16"), "of the arithmetic", "fp32 on a CPU, bf16 on a GPU"),
        Option(
            "master",
            Choice("shared", "separate"),
            "fp32 master weights; shared ones extend the bf16 weights",
            "shared in bf16",
        ),
        Option("moments", Choice("fp32", "bf16", "8bit"), "storage of AdamW's moments", "fp32"),
        Option("loss_scale", Number(), "initial loss scale, in fp16", "65536"),
        Option("dropout", Number("P"), "dropout probability", "the model's"),
    ],
    "layout": [
        Option("pp", Integer(), "pipeline ranks", _AXIS_DEFAULT),
        Option("dp", Integer(), "data-parallel replicas of the pipeline", _AXIS_DEFAULT),
        Option("tp", Integer(), "tensor-parallel ranks of each stage", _AXIS_DEFAULT),
        Option("sp", Switch(), "split the sequence among the --tp ranks between blocks"),
        Option("ep", Integer(), "replicas among which the experts are dealt out; divides --dp", "1"),
        Option("zero", Integer(0, 3), "shard the optimizer's state (1), gradients (2) and weights (3)", "0"),
        Option(
            "shard_group",
            Integer(),
            "replicas that share one set of weights under --zero 3; divides --dp",
            "--dp",
        ),
        Option(
            "accumulate",
            Choice("shard", "full"),
            "reduce each microbatch's gradient into the shard, or a full-size sum once a step",
            "shard from --zero 2 on several replicas and with --reproducible, else full",
        ),
        Option(
            "schedule",
            Name("KIND|FILE.csv"),
            "a kind of `fullbore schedule`, or a file",
            "zb-v in a pipeline, else 1f1b",
        ),
        Option("chunks", Integer(), "stages a rank", "the schedule's"),
        Option(
            "schedule_memory",
            Number(),
            "limit on the schedule's activation memory, as a multiple of 1f1b's",
            "1 for zb-auto and zb-v, else none",
        ),
        Option(
            "post_validation",
            Choice("auto", "on", "off"),
            "start a step before the last one's gradient norm is known",
            "auto",
        ),
    ],
    "memory": [
        Option("recompute", Switch(), "recompute activations in the backward pass"),
        Option(
            "offload",
            Subset("grads", "optimizer", "activations", "deferred"),
            "what waits in host memory (from a GPU) or in a file (from a CPU)",
            "nothing",
        ),
        Option("offload_dir", Name("FOLDER"), "where offloaded data goes from a CPU", "the output folder"),
        Option(
            "device_memory",
            Positive("GIB"),
            "of a GPU, or of a host without any; the job must fit it",
            "what there is",
        ),
    ],
    "run": [
        Option(
            "device",
            Name("cpu|cuda|cuda:N"),
            "cuda is a GPU a rank; cuda:N puts all ranks on one",
            "cuda if there is a GPU",
        ),
        Option("threads", Integer(), "threads a rank", "the allowed cores, divided among the ranks"),
        Option(
            "transport",
            Choice("auto", "shm", "gloo", "nccl"),
            "how ranks talk",
            "auto: nccl between GPUs, else shm inside a host and gloo between hosts",
        ),
        Option("reproducible", Switch(), "give the same bits with any --pp, --dp and --zero"),
        Option("timeout", Seconds(), "how long a rank waits for another", f"{DEFAULT_TIMEOUT:g}"),
        Option("trace", Switch(), "write trace.json, for Perfetto"),
    ],
}
OPTIONS = {option.key: option for group in GROUPS.values() for option in group}
_MOST_TOML_CHARACTERS = 1 << 20
_LENGTHS = ("steps", "epochs")
# The parser takes quadratic time and memory for the parts of a dotted key.
_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){100}""")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_file", nargs="?", metavar="RUN.toml", help="any flag as a key; a flag wins")
    for title, options in GROUPS.items():
        add_flags(parser.add_argument_group(title), options)


def add_flags(
    parser: argparse._ActionsContainer, options: Iterable[Option], required: Container[str] = ()
) -> None:
    for option in options:
        text = f"{option.help} (default: {option.default})" if option.default else option.help
        add = functools.partial(parser.add_argument, option.flag, help=text, required=option.key in required)
        if isinstance(option.kind, Switch):
            add(action="store_const", const=True)
        elif isinstance(option.kind, Files):
            add(action="extend", nargs="+", metavar="FILE")
        else:
            add(metavar=option.kind.metavar)


def read_flags(args: argparse.Namespace, options: Iterable[Option]) -> dict[str, Any]:
    """The flags that were given, by key."""
    given = {}
    for option in options:
        if (value := getattr(args, option.key)) is not None:
            convert = option.kind.from_text if isinstance(value, str) else option.kind.from_value
            try:
                given[option.key] = convert(value)
            except ValueError as error:
                raise UserError(f"{option.flag} {error}") from None
    return given


def gather(
    args: argparse.Namespace, command: str = "train", required: Iterable[str] = ("model", "data", "out")
) -> dict[str, Any]:
    """The options of `train` that were given, by key."""
    given = read_toml(args.run_file) if args.run_file is not None else {}
    flags = read_flags(args, OPTIONS.values())
    if not flags.keys().isdisjoint(_LENGTHS):  # A flag wins over a key that says the same in other words.
        given = {key: value for key, value in given.items() if key not in _LENGTHS}
    given |= flags
    for key in ("data", "val_data"):
        for name in given.get(key, []):
            if name.endswith(".toml"):
                raise UserError(
                    f"{OPTIONS[key].flag} took {name} for data. Name the run's file before the flags."
                )
    if missing := [OPTIONS[key].flag for key in required if key not in given]:
        raise UserError(f"{command} needs {' and '.join(missing)}, on the command line or in a TOML file.")
    return given


def read_toml(path: str) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for written, value in _parse_toml(path).items():
        key = written.replace("-", "_")
        if isinstance(value, dict):
            raise UserError(
                f"{path}: there are no tables such as [{written}]. Put every key at the top level."
            )
        if key not in OPTIONS:
            raise UserError(f"{path}: unknown key {written}.{did_you_mean(key, OPTIONS)}")
        if key in given:
            raise UserError(f"{path}: {key} is set twice, with dashes and with underscores.")
        try:
            given[key] = OPTIONS[key].kind.from_value(value)
        except ValueError as error:
            raise UserError(f"{path}: {written} {error}") from None
    return given


def _parse_toml(path: str) -> dict[str, Any]:
    text = text_files.read_short(path, _MOST_TOML_CHARACTERS)
    try:
        if (
            not _LONG_DOTTED_KEY.search(text)
            and json_text.depth(table := tomllib.loads(text)) <= json_text.MAX_DEPTH
        ):
            return table
    except ValueError as error:
        raise UserError(f"{path} is not valid TOML: {error}.") from None
    except RecursionError:
        pass
    raise UserError(f"{path} is {json_text.TOO_DEEP}.")
