"""A lean Llama in PyTorch, as a list of blocks, with the projections that share an input fused."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shapes import HEAD_SIZE, Shape


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads = [shape.heads, shape.kv_heads, shape.kv_heads]
        self.norm = nn.RMSNorm(shape.hidden, eps=1e-6)
        self.qkv = nn.Linear(shape.hidden, sum(self.heads) * HEAD_SIZE, bias=False)
        self.out = nn.Linear(shape.hidden, shape.hidden, bias=False)
        angles = torch.outer(
            torch.arange(shape.sequence), 10000 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        )
        self.cos, self.sin = angles.cos()[:, None], angles.sin()[:, None]  # DDP would broadcast buffers.

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (-1, HEAD_SIZE)).split(self.heads, dim=2)
        q, k, v = (part.transpose(1, 2) for part in (self.rotate(q), self.rotate(k), v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return torch.add(x, self.out(y.transpose(1, 2).flatten(2)))

    def rotate(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], dim=-1).to(x.dtype)


class Mlp(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(shape.hidden, eps=1e-6)
        self.gate_up = nn.Linear(shape.hidden, 2 * shape.mlp, bias=False)
        self.down = nn.Linear(shape.mlp, shape.hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up(self.norm(x)).chunk(2, dim=-1)
        return torch.add(x, self.down(F.silu(gate) * up))


class Head(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(shape.hidden, eps=1e-6)
        self.out = nn.Linear(shape.hidden, shape.vocabulary, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.out(self.norm(x))
        return logits


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def make_blocks(shape: Shape) -> list[nn.Module]:
    torch.manual_seed(0)
    embedding, head = nn.Embedding(shape.vocabulary, shape.hidden), Head(shape)
    if shape.tied:
        head.out.weight = embedding.weight
    layers = [kind(shape) for _ in range(shape.layers) for kind in (Attention, Mlp)]
    blocks: list[nn.Module] = [embedding, *layers, head]
    for parameter in nn.ModuleList(blocks).parameters():
        if parameter.dim() == 2:
            nn.init.normal_(parameter, std=0.02)
    return blocks


def balanced_stages(shape: Shape, rank_of_stage: list[int]) -> list[slice]:
    """The blocks of each stage, cut so that the busiest rank, and then the largest stage, has least to do."""
    costs = [0, *[shape.attention_flop, shape.mlp_flop] * shape.layers, shape.head_flop]

    def loads(stages: list[slice]) -> tuple[int, int]:
        by_stage = [sum(costs[stage]) for stage in stages]
        by_rank = dict.fromkeys(rank_of_stage, 0)
        for rank, cost in zip(rank_of_stage, by_stage, strict=True):
            by_rank[rank] += cost
        return max(by_rank.values()), max(by_stage)

    all_cuts = itertools.combinations(range(1, len(costs)), len(rank_of_stage) - 1)
    return min(
        ([slice(*ends) for ends in itertools.pairwise([0, *cuts, None])] for cuts in all_cuts), key=loads
    )
