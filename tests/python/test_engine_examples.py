"""The examples, and a failure, on real ranks. One job runs them all, since ranks are slow to start."""

import re
from pathlib import Path

from safetensors.torch import load_file

from processes import TORCHRUN

EXAMPLES = Path(__file__).parents[2] / "examples"
SCRIPT = f"""
import runpy, sys, torch, fullbore

for name, *words in ["mlp"], ["unet"], ["lora", "run"]:
    sys.argv[1:] = words
    runpy.run_path(f"{EXAMPLES}/{{name}}.py", run_name="__main__")

class Brittle(torch.nn.Linear):
    def forward(self, x):
        if torch.is_grad_enabled():
            raise ZeroDivisionError("a mistake in the module")
        return super().forward(x)

engine = fullbore.Engine([torch.nn.Linear(2, 2), Brittle(2, 2)], torch.nn.MSELoss(), pp=2, transport="gloo")
engine.step(torch.ones(4, 2), torch.ones(4, 2))
"""


def test_the_examples_learn_and_an_exception_ends_the_job(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    Path("script.py").write_text(SCRIPT)
    with open("output", "w") as output:
        job = start(
            *TORCHRUN,
            "--standalone",
            "--local-addr=127.0.0.1",
            "--nproc-per-node=2",
            "script.py",
            stdout=output,
        )
    assert job.wait() != 0
    assert re.search(
        r"in forward\n.*raise ZeroDivisionError.*\n(.*\n)?.*a mistake in the module", job.stderr
    ), job.stderr

    printed = Path("output").read_text()
    curves = [re.findall(r"loss (\S+)", f"loss {part}") for part in printed.split("step 1: loss ")[1:]]
    assert len(curves) == 3
    assert all(float(curve[-1]) < float(curve[0]) / 2 for curve in curves), printed
    assert float(re.search(r"accuracy (\S+)", printed)[1]) > 0.95
    adapter = load_file("run/adapter/adapter_model.safetensors")
    assert all("lora_" in name and weight.any() for name, weight in adapter.items())
    assert len(adapter) == 16
