"""Rules that steer a search. Filters and biases change the next token's logits in place."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Takes the logits (rows, vocabulary) and the number of tokens generated so far.
LogitFilter = Callable[[Tensor, int], None]
# Takes one row's logits (vocabulary,) and the tokens that it has generated.
Bias = Callable[[Tensor, Sequence[int]], None]
# Takes a clip's index and its likeliest unfinished text, after each step. A text that it stops is truncated.
StopRule = Callable[[int, Sequence[int]], bool]

# Text starts within the first second, which has this many time tokens.
_MAX_FIRST_TIME = 50


def suppress(token_ids: Sequence[int], device: torch.device, *, only_first: bool = False) -> LogitFilter:
    """Forbids these tokens at every step, or only at the first."""
    index = torch.tensor(token_ids, dtype=torch.long, device=device)

    def apply(logits: Tensor, step: int) -> None:
        if step == 0 or not only_first:
            logits.index_fill_(1, index, -torch.inf)

    return apply


def timestamp_rules(first_time: int, eos_id: int) -> Bias:
    """Whisper's rules: each stretch of text lies between two times, which never go backwards.

    `first_time` is the id of the token for 0 s.
    """

    def apply(logits: Tensor, tokens: Sequence[int]) -> None:
        logits[eos_id + 1 : first_time] = -torch.inf
        if not tokens:
            logits[:first_time] = logits[first_time + _MAX_FIRST_TIME + 1 :] = -torch.inf
            return
        has_opened = tokens[-1] >= first_time and (len(tokens) == 1 or tokens[-2] >= first_time)
        has_closed = tokens[-1] >= first_time and not has_opened
        if has_opened:
            logits[first_time:] = -torch.inf
        elif has_closed:
            logits[:eos_id] = -torch.inf
        logits[first_time : max(tokens) + (not has_closed)] = -torch.inf
        # The chance of a time is spread over many tokens, so together they compete with the best other one.
        if logits[first_time:].logsumexp(dim=0) > logits[:first_time].max():
            logits[:first_time] = -torch.inf

    return apply
