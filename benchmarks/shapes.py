"""The Llama models on which training is timed."""

from dataclasses import dataclass, replace
from typing import Any

HEAD_SIZE = 64
SEQUENCE = 256


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    mlp: int
    kv_heads: int
    vocabulary: int
    batch: int  # Sequences a step.
    tied: bool = False
    sequence: int = SEQUENCE

    @property
    def tokens(self) -> int:
        """A step."""
        return self.batch * self.sequence

    @property
    def heads(self) -> int:
        return self.hidden // HEAD_SIZE

    @property
    def attention_flop(self) -> int:
        """For one token through one layer, forward and backward; likewise below."""
        weights = 2 * self.hidden * (self.hidden + self.kv_heads * HEAD_SIZE)
        return 6 * weights + 6 * self.sequence * self.hidden

    @property
    def mlp_flop(self) -> int:
        return 6 * 3 * self.hidden * self.mlp

    @property
    def head_flop(self) -> int:
        return 6 * self.hidden * self.vocabulary

    @property
    def flop(self) -> int:
        return self.layers * (self.attention_flop + self.mlp_flop) + self.head_flop

    def config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.sequence,
            "tie_word_embeddings": self.tied,
        }


SHAPES = {
    # Too small to time: it only tries the benchmark itself.
    "tiny": Shape(layers=2, hidden=256, mlp=128, kv_heads=2, vocabulary=256, batch=4, tied=True),
    "narrow": Shape(layers=6, hidden=256, mlp=704, kv_heads=2, vocabulary=16384, batch=8, tied=True),
    "small": Shape(layers=8, hidden=512, mlp=1408, kv_heads=4, vocabulary=8192, batch=8),
    "135m": Shape(layers=30, hidden=576, mlp=1536, kv_heads=3, vocabulary=49152, batch=4, tied=True),
    "1b": Shape(layers=22, hidden=2048, mlp=5632, kv_heads=4, vocabulary=32000, batch=2),
}
SHAPES |= {f"{name}-2048": replace(SHAPES[name], batch=2, sequence=2048) for name in ("small", "135m")}
