"""Who may see whom, and attention over a cache of shared prefixes."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from slotwise.models.families import Attention

IMPLEMENTATION = "slotwise"

# Not cuDNN: it plans a kernel for each new shape, and search and length-grouped batches keep changing shape.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def visibility(attention: Attention, real: Tensor, audience: Tensor | None = None) -> Tensor:
    """Who may see whom, [b, n or 1, n], among the tokens that `real` [b, n] marks as not padding.

    `audience` [b, n, 2] limits who sees each token to a range of columns. That keeps apart the records that
    share a row, and lays out any tree of steps in depth-first order.
    """
    visible = real[:, None, :]
    if audience is not None:
        columns = torch.arange(real.shape[1], device=real.device)[:, None]
        visible = visible & (audience[:, None, :, 0] <= columns) & (columns < audience[:, None, :, 1])
    if attention == "slots":
        visible = visible.expand(-1, real.shape[1], -1).tril()
    return visible


@dataclass
class Cache:
    """The keys and values that a batch attends to besides its own, and what its pass leaves behind."""

    past: Tensor | None = None  # [b, m, layers, 2, kv_heads, head_dim]
    visible: Tensor | None = None  # [b, n, m], who may see which of them
    keep: bool = False
    hidden: Tensor | None = None  # afterwards: [k, hidden size], what the head saw of the scored places
    _kept: list[Tensor] = field(default_factory=list)

    def join(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """A layer's keys and values, [b, kv_heads, n, head_dim], with the past ones before them."""
        # A model that is spread over several devices has its cache on the first.
        if self.keep:
            own = torch.stack([key, value], 1)
            self._kept.append(own.to(self._kept[0].device) if self._kept else own)
        if self.past is None:
            return key, value
        past_key, past_value = self.past[:, :, layer].to(key.device).permute(2, 0, 3, 1, 4)
        return torch.cat([past_key, key], 2), torch.cat([past_value, value], 2)

    def kept(self) -> Tensor:
        """The batch's own keys and values, [b, n, layers, 2, kv_heads, head_dim], if `keep` was set."""
        return torch.stack(self._kept, 1).permute(0, 4, 1, 2, 3, 5)


def additive_mask(visible: Tensor, cache: Cache | None, dtype: torch.dtype) -> Tensor:
    """[b, 1, n or 1, m + n]. Given anything less, the stock classes silently impose their own causal mask."""
    if cache is not None and cache.visible is not None:
        visible = torch.cat([cache.visible, visible.expand(-1, cache.visible.shape[1], -1)], 2)
    mask = torch.zeros(visible.shape, dtype=dtype, device=visible.device)
    # Finite, so that a padding token that sees nothing does not spread NaN.
    return mask.masked_fill_(~visible, torch.finfo(dtype).min / 2)[:, None]


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    shared_cache: Cache | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if shared_cache is not None:
        key, value = shared_cache.join(module.layer_idx, key, value)  # type: ignore[arg-type]
    with sdpa_kernel(_BACKENDS):
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)  # keeps the network usable on its own
