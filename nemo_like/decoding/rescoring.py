"""Runs the decoder over a finished text, to learn how sure it was and where in the audio it looked."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_like.nn.cache import CrossCache
from nemo_like.nn.decoder import Decoder

# For a model that names no alignment heads: how many of the sharpest are kept, and the most that one token
# counts towards a head's lead.
_NUM_CANDIDATE_HEADS = 12
_MAX_LEAD_FRAMES = 25


@dataclass(frozen=True)
class Rescored:
    """What the decoder makes of a finished text: each token's probability, and its place in the audio."""

    # (tokens,)
    log_probs: Tensor
    # (tokens + 1,): of ending after none of the tokens, after one, and so on.
    end_log_probs: Tensor
    # (tokens + 1, frames): the row of each token, and of what follows the last.
    attention: Tensor


def _sharpness(maps: Tensor) -> Tensor:
    """(heads, tokens, frames) -> (heads,). High where each token looks at a few frames of its own."""
    by_frame = maps.norm(dim=1).sum(dim=-1)
    return by_frame + maps.norm(dim=2).sum(dim=-1)


def _leading(maps: Tensor) -> Tensor:
    """The sharp heads that look furthest ahead. The others follow the token before the one being written."""
    sharpness = _sharpness(maps)
    maps = maps[~(sharpness < sharpness.max() / 2)]
    places = maps.argmax(dim=-1)
    leads = (places - places.median(dim=0).values).clamp(-_MAX_LEAD_FRAMES, _MAX_LEAD_FRAMES).sum(dim=-1)
    return maps[leads >= leads.median()]


class AttentionRecorder:
    """Collects one clip's cross-attention a layer at a time, to align its tokens with the audio.

    The clip fills the first `num_frames`. `heads` are (layer, head) pairs, and if there are none, sharp heads
    are chosen. With `with_padding`, a head's weight on later frames is lost, and not spread over the clip.
    """

    def __init__(self, num_frames: int, heads: Sequence[Sequence[int]], *, with_padding: bool) -> None:
        self._num_frames, self._heads, self._with_padding = num_frames, heads, with_padding
        self._maps: list[Tensor] = []

    def add(self, layer: int, queries: Tensor, keys: Tensor) -> None:
        """queries: (heads, tokens, head width). keys: (heads, frames, head width)."""
        chosen = [head for index, head in self._heads if index == layer] if self._heads else slice(None)
        if chosen:
            keys = keys[chosen, : None if self._with_padding else self._num_frames].float()
            scores = queries[chosen].float() @ keys.mT / keys.shape[-1] ** 0.5
            self._maps.append(scores.float().softmax(dim=-1)[..., : self._num_frames])
        if not self._heads:
            maps = torch.cat(self._maps)
            self._maps = [maps[_sharpness(maps).argsort(descending=True)[:_NUM_CANDIDATE_HEADS]]]

    def __bool__(self) -> bool:
        """Whether any layer has been added."""
        return bool(self._maps)

    def attention(self) -> Tensor:
        """(tokens, frames): the mean of the heads."""
        maps = torch.cat(self._maps)
        return (maps if self._heads else _leading(maps)).mean(dim=0).cpu()


@torch.no_grad()
def teacher_force(
    decoder: Decoder,
    cross: CrossCache,
    prompt: Sequence[int],
    tokens: Sequence[int],
    recorder: AttentionRecorder,
) -> Tensor:
    """The decoder's output (tokens + 1, width) for one clip's text, whose attention goes to `recorder`."""

    def record(layer: int, queries: Tensor) -> None:
        recorder.add(layer, queries[0, :, len(prompt) - 1 :], cross.clip_keys(layer, 0))

    ids = torch.tensor([[*prompt, *tokens]], device=cross.keys[0].device)
    return decoder(ids, cross, on_queries=record)[0, len(prompt) - 1 :]


@torch.no_grad()
def rescore(
    decoder: Decoder, tokens: Sequence[int], eos_id: int, hidden: Tensor, attention: Tensor
) -> Rescored:
    """`hidden` is from `teacher_force` on these tokens, and `attention` from its recorder."""
    log_probs = decoder.logits(hidden).log_softmax(dim=-1)
    written = log_probs[:-1].gather(1, torch.tensor(tokens, dtype=torch.long, device=hidden.device)[:, None])
    return Rescored(written[:, 0].cpu(), log_probs[:, eos_id].cpu().clone(), attention)
