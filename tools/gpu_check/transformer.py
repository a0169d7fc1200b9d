"""A decoder-only transformer with random weights, made from a config."""

from __future__ import annotations

from dataclasses import dataclass

import torch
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
    chunks_loss: bool = False  # so that the logits of only one sequence exist at a time


class Adapted(nn.Module):
    """A linear layer with LoRA's two matrices beside it."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.base(x) + self.up(self.down(x))
        return result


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
        self.recomputes, self.chunks_loss = config.recomputes, config.chunks_loss
        self.embedding = nn.Embedding(config.vocabulary, config.width)
        self.positions = nn.Embedding(config.context, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)

    def add_adapters(self, rank: int) -> None:
        """Freezes all that is there."""
        self.requires_grad_(False)
        for block in self.blocks:
            for name, layer in list(block.named_children()):
                if isinstance(layer, nn.Linear):
                    setattr(block, name, Adapted(layer, rank))

    def flops_per_token(self) -> int:
        """Of the products in forward and backward, with causal attention and no recomputation."""
        weights = sum(x.weight.numel() for x in self.modules() if isinstance(x, nn.Linear))
        return 6 * (weights + len(self.blocks) * self.positions.weight.numel())

    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the loss of predicting each next token."""
        x = self.embedding(tokens[:, :-1]) + self.positions.weight
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        if not self.chunks_loss:
            return self._loss(x, tokens)
        chunks = zip(x.split(1), tokens.split(1), strict=True)
        losses = [checkpoint(self._loss, *chunk, use_reentrant=False) for chunk in chunks]
        return torch.stack(losses).mean()

    def _loss(self, x: Tensor, tokens: Tensor) -> Tensor:
        logits = self.head(self.norm(x)).flatten(0, 1)
        losses = functional.cross_entropy(logits, tokens[:, 1:].flatten(), reduction="none")
        return losses.float().mean()
