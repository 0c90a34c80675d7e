"""Trains a small Llama on this repository's own text, on two pipeline ranks, and lets it write."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "runs/demo"
TEXTS = ("*.md", "docs/*.md", "src/**/*.h", "src/**/*.cpp", "python/**/*.py")
PROMPT = "// The "

# A folder with only config.json starts from random weights.
CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "bos_token_id": None,
    "eos_token_id": None,
}
RUN = """\
model = "untrained"
tokenizer = "bytes"
data = "text.txt"
out = "."
overwrite = true

pp = 2
schedule = "zb-v"

steps = 600
batch-size = 12
micro-batch-size = 3
lr = 4e-3
"""


def write_inputs() -> None:
    (WORK / "untrained").mkdir(parents=True, exist_ok=True)
    (WORK / "untrained/config.json").write_text(json.dumps(CONFIG, indent=2))
    (WORK / "text.txt").write_bytes(
        b"\n".join(f.read_bytes() for glob in TEXTS for f in sorted(ROOT.glob(glob)))
    )
    (WORK / "run.toml").write_text(RUN)


def print_losses() -> None:
    losses = [json.loads(line)["loss"] for line in (WORK / "metrics.jsonl").read_text().splitlines()]
    print(f"\nThe loss fell from {losses[0]:.2f} to {sum(losses[-20:]) / 20:.2f} nats a byte.")


def print_sample() -> None:
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(WORK / "model")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(WORK / "model")
    print("Loaded with transformers, the model writes:\n")
    prompt = tokenizer(PROMPT, return_tensors="pt")
    samples = model.generate(
        **prompt, max_length=128, do_sample=True, temperature=0.6, num_return_sequences=3
    )
    print(*tokenizer.batch_decode(samples), sep="\n\n---\n\n")


def main() -> None:
    write_inputs()
    print(f"$ cd {WORK.relative_to(ROOT)} && fullbore train run.toml", flush=True)
    if code := subprocess.call([sys.executable, "-m", "fullbore", "train", "run.toml"], cwd=WORK):
        sys.exit(code)
    print_losses()
    print_sample()


if __name__ == "__main__":
    main()
