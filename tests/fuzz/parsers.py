"""Fuzzes one of the parsers in Python, as parsers.cpp does the others:  parsers.py CORPUS/NAME [FLAGS]"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["fullbore", "tomllib", "tomli"]):
    from readers import READERS

corpus = Path(sys.argv[1])
reader = READERS[corpus.name]
corpus.mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory() as folder:
    for number, seed in enumerate(reader.seeds):
        assert not reader.refuses(seed, Path(folder))
        (corpus / f"seed-{number}").write_bytes(seed)
    atheris.Setup(sys.argv, lambda contents: reader.refuses(contents, Path(folder)))
    atheris.Fuzz()
