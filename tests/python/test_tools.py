"""The check of include direction, clang-tidy's cache and the choice of torch."""

import subprocess
import sys
from importlib import metadata

import pytest

import check_includes
import tidy
import torch_requirement


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("file", "include", "objection"),
    [
        ("nn/a.cpp", '"fullbore/comm/group.h"', None),
        ("kernels/cpu/a.cpp", "<ATen/ops/mm.h>", None),
        ("comm/a.cpp", '"backend.h"', None),
        ("io/a.cpp", '"fullbore/comm/group.h"', "does not come before io/"),
        ("io/a.cpp", "<fullbore/comm/group.h>", "does not come before io/"),
        ("kernels/cpu/a.h", '"../../comm/group.h"', "does not come before kernels/"),
        ("schedule/a.h", "<c10/util/Half.h>", "schedule/ does not use torch"),
        ("nn/a.cpp", "<torch/csrc/distributed/c10d/Work.hpp>", "only comm/"),
        ("nn/a.cpp", '"fullbore/comm/backend.h"', "only comm/"),
        ("engine/a.cpp", "<pybind11/stl.h>", "does not use Python"),
        ("fullbore.h", '"fullbore/comm/group.h"', None),
        ("fullbore.h", '"fullbore/comm/backend.h"', "only comm/"),
        ("extras/a.cpp", "<vector>", "not in the list"),
    ],
)
def test_include_direction(tmp_path, file, include, objection):
    comm = {"comm/group.h": "", "comm/backend.h": "#include <torch/csrc/distributed/c10d/Backend.hpp>"}
    write(tmp_path / "src/fullbore", comm | {file: f"// A comment.\n#include {include}\n"})
    found = list(check_includes.violations(tmp_path / "src"))
    assert [file in line and objection in line for line in found] == ([True] if objection else [])


def test_a_tidy_key_follows_what_a_file_includes_and_not_the_checkout(tmp_path):
    files = {".clang-tidy": "", "src/a.cpp": '#include "b.h"', "src/b.h": "#include <c.h>", "inc/c.h": ""}

    def key(checkout, changes, flag="-O2"):
        root = tmp_path / checkout
        write(root, files | changes)
        return tidy.Unit(root / "src/a.cpp", [f"-I{root}/inc", flag]).key(root)

    assert key("here", {}) == key("there", {"inc/unused.h": "int x;"})
    changed = [key("here", {name: "// Changed."}) for name in files]
    assert len({key("here", {}), key("here", {}, "-DX"), *changed}) == len(files) + 2


def test_the_precompiled_header_is_kept_from_clang():
    command = "c++ -Isrc -std=c++20 -Winvalid-pch -include 'a b/cmake_pch.hxx' -o a.o -c a.cpp"
    assert tidy.flags_for_clang(command) == ["-Isrc", "-std=c++20"]


def test_a_build_takes_the_installed_torch_or_else_the_default(tmp_path, monkeypatch):
    monkeypatch.delenv("FULLBORE_TORCH", raising=False)
    assert torch_requirement.requirement() == "torch==" + metadata.version("torch").split("+")[0]

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    python = str(tmp_path / "bin/python")
    assert torch_requirement.requirement(python) == "torch==2.13.0"
    (packages,) = tmp_path.glob("lib/*/site-packages")
    write(packages, {"torch-2.11.0.dist-info/METADATA": "Name: torch\nVersion: 2.11.0+cu130\n"})
    assert torch_requirement.requirement(python) == "torch==2.11.0"
