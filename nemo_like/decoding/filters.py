"""Rules that change the next token's logits in place, before the search sees them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Takes the logits (rows, vocabulary) and the number of tokens generated so far.
LogitFilter = Callable[[Tensor, int], None]
# Takes one row's logits (vocabulary,) and the tokens that it has generated.
Bias = Callable[[Tensor, Sequence[int]], None]


def suppress(token_ids: Sequence[int], device: torch.device, *, only_first: bool = False) -> LogitFilter:
    index = torch.tensor(token_ids, dtype=torch.long, device=device)

    def apply(logits: Tensor, step: int) -> None:
        if step == 0 or not only_first:
            logits.index_fill_(1, index, -torch.inf)

    return apply
