"""Teaches a model from transformers to count, with PEFT's LoRA, on weights that the ranks share out.

torchrun --nproc-per-node 2 examples/lora.py OUT [MODEL]

It needs transformers and peft. Without MODEL, a folder or a hub name, it takes a tiny random GPT-NeoX.
"""

import argparse
from typing import Any

import peft
import torch
import transformers

import fullbore

STEPS = 21


def load(name: str | None) -> Any:
    if name is not None:
        return transformers.AutoModelForCausalLM.from_pretrained(name)
    config = transformers.GPTNeoXConfig(
        vocab_size=16,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.2,
    )
    return transformers.GPTNeoXForCausalLM(config)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", help="the folder for checkpoints and the adapter")
    parser.add_argument("model", nargs="?")
    args = parser.parse_args()

    torch.manual_seed(0)  # For the tiny model: the adapter is of no use without it.
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    model = peft.get_peft_model(load(args.model), lora).train()

    engine = fullbore.Engine(model, zero=3, lr=1e-2, steps=STEPS, out=args.out, save_every=10, resume=True)
    for step in range(engine.steps_done, STEPS):
        starts = torch.randint(16, (8, 1), generator=torch.Generator().manual_seed(step))
        ids = (starts + torch.arange(12)) % 16
        result = engine.step(ids, ids)
        if engine.rank == 0 and result.step % 10 == 1:
            print(f"step {result.step}: loss {result.loss:.4f}")

    weights = engine.state_dict()
    if engine.rank == 0:
        model.save_pretrained(f"{args.out}/adapter", state_dict=weights)
    engine.close()


if __name__ == "__main__":
    main()
