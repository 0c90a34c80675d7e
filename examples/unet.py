"""Teaches a U-Net to remove noise. Its way down is placed on one rank, and its way up on another.

torchrun --nproc-per-node 2 examples/unet.py
"""

import torch
from torch import nn
from torch.nn import functional

import fullbore

STEPS = 21


def level(inputs: int, outputs: int, rank: int) -> nn.Module:
    layers = nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU())
    return fullbore.placed(layers, rank)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([level(1, 8, rank=0), level(8, 16, rank=0)])
        self.middle = level(16, 16, rank=0)
        self.up = nn.ModuleList([level(32, 8, rank=1), level(16, 8, rank=1)])
        self.out = nn.Conv2d(8, 1, 1)  # It stays with the block before it.

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for block, skip in zip(self.up, reversed(skips), strict=True):
            x = block(torch.cat([functional.interpolate(x, size=skip.shape[-2:]), skip], dim=1))
        denoised: torch.Tensor = self.out(x)
        return denoised


def main() -> None:
    torch.manual_seed(0)  # Every rank must draw the same batches.
    engine = fullbore.Engine(UNet(), functional.mse_loss, microbatches=4, schedule="1f1b", lr=1e-2)
    for _ in range(STEPS):
        clean = functional.interpolate(torch.randn(8, 1, 3, 3), size=16, mode="bilinear")
        result = engine.step(clean + 0.5 * torch.randn_like(clean), clean)
        if engine.rank == 0 and result.step % 10 == 1:
            print(f"step {result.step}: loss {result.loss:.4f}")
    engine.close()


if __name__ == "__main__":
    main()
