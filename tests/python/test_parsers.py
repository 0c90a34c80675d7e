"""Seeded property tests: a reader gives back what was written, and refuses damage only by a UserError."""

import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch  # noqa: F401  It loads the libraries that the native module needs.

from conftest import TINY_LLAMA
from fullbore import UserError, _native, options, text_files
from fullbore.data import documents, json_records

LETTERS = 'ab "\\/{}[],:\t\n\x7fé世🙂\u2028'
SCALARS = [None, True, False, 0, 1, -1, 3, 0.5, -1.5e-300, 1e300, 2**31, 2**63, 2**64, float("-inf")]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "é"}]
RECORDS = [{"text": "one"}, {"messages": CHAT, "tools": "[]"}, {"prompt": "a", "completion": "b"}]


def any_text(dice):
    return "".join(dice.choices(LETTERS, k=dice.randrange(12)))


def any_value(dice, depth=3):
    kind = dice.randrange(4 if depth else 2)
    if kind < 2:
        return any_text(dice) if kind else dice.choice(SCALARS)
    items = [any_value(dice, depth - 1) for _ in range(dice.randrange(4))]
    return items if kind == 2 else {any_text(dice): item for item in items}


def damaged(dice, contents):
    contents = bytearray(contents)
    for _ in range(dice.randint(1, 3)):
        start = dice.randrange(len(contents) + 1)
        byte = dice.choice([dice.randrange(256), *dice.choices(contents or b" ", k=2)])
        contents[start : start + dice.choice([0, 1, 1, 1, 4, len(contents)])] = [byte] * dice.randrange(2)
    return bytes(contents)


def put(path, contents):
    path.unlink(missing_ok=True)  # Truncating it instead makes ext4 wait for the disk.
    path.write_bytes(contents)
    return str(path)


def refusals(read, path, versions):
    """How many versions of the file are refused, each with one line that names it."""
    messages = []
    for contents in versions:
        try:
            read(put(path, contents))
        except UserError as error:
            messages.append(str(error))
    assert all(path.name in message and "\n" not in message for message in messages)
    return len(messages)


def test_text_comes_back_however_it_is_saved_and_cut_into_blocks(tmp_path):
    dice = random.Random(1)
    for _ in range(300):
        text = any_text(dice) * 3
        saved = text.replace("\n", dice.choice(["\n", "\r", "\r\n"]))
        contents = saved.encode(dice.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
        path = put(tmp_path / "a.txt", dice.choice([bytes, gzip.compress])(contents))
        assert "".join(text_files.read_blocks(path, dice.randint(1, 9))) == text


def test_records_come_back_with_their_lines_wherever_the_blocks_end(tmp_path, monkeypatch):
    dice = random.Random(2)
    read_blocks = text_files.read_blocks
    monkeypatch.setattr(
        text_files, "read_blocks", lambda path, on_read: read_blocks(path, dice.randint(1, 30))
    )
    for _ in range(300):
        values = [{"a": any_value(dice)} for _ in range(dice.randint(1, 4))]
        text, separator, end = dice.choice(
            [("", "\n", ""), ("\n", "\n\n", "\n"), ("[", ",", "]"), ("[\n", ",\n", "\n]")]
        )
        expected = []
        for value in values:
            text += separator if expected else ""
            line = text.count("\n") + 1
            expected.append((f"{tmp_path}/a.json, line {line}", value))
            text += json.dumps(value, indent=dice.choice([None, 1]), ensure_ascii=dice.random() < 0.5)
        assert list(json_records.read(put(tmp_path / "a.json", (text + end).encode()))) == expected


def read_documents(path):
    return [list(getattr(document, "blocks", [])) for document in documents.read(path, None, lambda _: None)]


def as_parquet(records):
    file = io.BytesIO()
    keys = {key: None for record in records for key in record}
    pq.write_table(pa.Table.from_pylist([keys | record for record in records]), file)
    return file.getvalue()


WHOLE = {
    "a.txt": LETTERS.encode("utf-16"),
    "a.txt.gz": gzip.compress(LETTERS.encode(), mtime=0),
    "a.jsonl": "\n".join(map(json.dumps, RECORDS)).encode(),
    "a.json": json.dumps(RECORDS, indent=1, ensure_ascii=False).encode(),
    "a.parquet": as_parquet(RECORDS),
}


@pytest.mark.parametrize("name", WHOLE)
def test_damaged_data(tmp_path, name):
    dice = random.Random(3)
    assert refusals(read_documents, tmp_path / name, [WHOLE[name]]) == 0
    assert (
        100
        < refusals(read_documents, tmp_path / name, (damaged(dice, WHOLE[name]) for _ in range(500)))
        < 500
    )


def test_records_with_any_values(tmp_path):
    dice = random.Random(4)
    keys = ["text", "messages", "prompt", "completion", "tools"]
    records = (dice.choice(RECORDS) | {dice.choice(keys): any_value(dice)} for _ in range(500))
    assert (
        100
        < refusals(read_documents, tmp_path / "a.json", (json.dumps(one).encode() for one in records))
        < 500
    )


def test_damaged_toml(tmp_path):
    dice = random.Random(5)
    whole = b'model = "m"\ndata = ["a", "b"]\nsteps = 10\nlr = 1e-3\nbetas = [0.9, 0.95]\nno-shuffle = true\n'
    assert (
        100
        < refusals(options.read_toml, tmp_path / "a.toml", (damaged(dice, whole) for _ in range(500)))
        < 500
    )


def test_toml_with_any_value_for_any_key(tmp_path):
    values = [
        "-1",
        "0.5",
        "nan",
        "inf",
        "9" * 400,
        "true",
        '""',
        '"a"',
        "[]",
        "[[]]",
        '[1, "a"]',
        "2020-01-01",
        "{}",
    ]
    lines = [f"{key} = {value}".encode() for key in options.OPTIONS for value in values]
    assert len(lines) / 2 < refusals(options.read_toml, tmp_path / "a.toml", lines) < len(lines)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2"])
def test_configs_that_are_damaged_or_have_any_values(tmp_path, family):
    dice = random.Random(6)
    rope = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4, "beta_fast": 32}
    whole = TINY_LLAMA | {"model_type": family, "num_key_value_heads": 1, "rope_scaling": rope}
    keys = [*whole, "head_dim", "sliding_window", "layer_types", "pad_token_id", "n_inner", "hidden_act"]
    configs = [whole | {dice.choice(keys): any_value(dice, 1)} for _ in range(150)]
    configs += [
        whole | {"rope_scaling": rope | {dice.choice([*rope]): any_value(dice, 1)}} for _ in range(50)
    ]
    versions = [json.dumps(config).encode() for config in configs]
    versions += [damaged(dice, json.dumps(whole).encode()) for _ in range(100)]
    assert 100 < refusals(_native.check_config, tmp_path / "config.json", versions) < len(versions)
