"""A decoder-only transformer with random weights, made from a config."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Config:
    layers: int = 14
    width: int = 2048
    heads: int = 16
    vocabulary: int = 32000
    context: int = 2048
    batch: int = 16
    recomputes: bool = False


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, 4 * width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(x)
        result: Tensor = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return result


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.recomputes = config.recomputes
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)

    def flops_per_token(self) -> int:
        """Of the products in forward and backward, with causal attention and no recomputation."""
        weights = sum(x.weight.numel() for x in self.modules() if isinstance(x, nn.Linear))
        return 6 * (weights + len(self.blocks) * self.positions.weight.numel())

    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the loss of predicting each next token."""
        x = self.embedding(tokens[:, :-1]) + self.positions.weight
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        logits = self.head(self.norm(x)).flatten(0, 1)
        losses = functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
        return losses.float().mean()
