"""Greedy and beam search over a batch of clips, with or without hotwords.

`search` is the entry point. Each strategy is a loop over `_Batch`, which runs the decoder and drops the
clips that have ended. A card is waited for a few times a token, however many rows there are.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_like.decoding.cuda_graph import StaticStepper, Step, can_record
from nemo_like.decoding.filters import Bias, LogitFilter, StopRule
from nemo_like.decoding.hotwords import NUM_LIKELIEST, NUM_TRIALS, Hotwords, Prefix, survivors
from nemo_like.decoding.stepper import Stepper
from nemo_like.nn.cache import CrossCache
from nemo_like.nn.decoder import Decoder

# Is called for each layer of a clip that has ended. Takes the clip's index, the layer's, the cross-attention
# queries that chose its tokens (heads, tokens, head width) and the keys (heads, frames, head width).
AttentionCallback = Callable[[int, int, Tensor, Tensor], None]


@dataclass(frozen=True)
class Hypothesis:
    """The tokens that a search found for one clip, without the prompt and the end token."""

    tokens: list[int]
    # Whether it was stopped before an end token came.
    truncated: bool


@torch.no_grad()
def search(
    decoder: Decoder,
    cross: CrossCache,
    prompts: Sequence[Sequence[int]],
    *,
    eos_id: int,
    pad_id: int | None = None,
    beam: int = 1,
    per_token: bool = True,
    max_new_tokens: Sequence[int] | None = None,
    filters: Sequence[LogitFilter] = (),
    biases: Sequence[Bias] = (),
    hotwords: Sequence[Hotwords] = (),
    should_stop: StopRule | None = None,
    compiled_step: Step | None = None,
    on_attention: AttentionCallback | None = None,
) -> list[Hypothesis]:
    """One hypothesis for each clip. Prompts may differ in length. `cross` is used up.

    `pad_id` ends a text too. The best beam is the likeliest per token, or without `per_token` as a whole.
    `biases` and `hotwords` have one item for each clip, or none. Only a greedy search with no hotwords calls
    `on_attention`, and uses `compiled_step`, which is `decoder_step` compiled.
    """
    pad_id, limits = eos_id if pad_id is None else pad_id, _limits(decoder, prompts, max_new_tokens)
    is_greedy = beam == 1 and not hotwords
    # A batch of one would be compiled anew, since the compiler treats a size of one as fixed.
    compiled_step = compiled_step if is_greedy and len(prompts) > 1 else None
    stepper = (
        StaticStepper(decoder, cross, prompts, beam, max(limits), compiled_step)
        if compiled_step or can_record(decoder)
        else Stepper(decoder, cross, prompts, beam, max(limits))
    )
    batch = _Batch(stepper, cross, limits, filters, biases, should_stop, on_attention if is_greedy else None)
    if hotwords:
        *_, prefixes = _with_hotwords(batch, hotwords, eos_id, pad_id, per_token)
        return [_until_end(list(best.tokens), eos_id) for [best] in prefixes]
    if beam > 1:
        return _beam(batch, eos_id, pad_id, per_token)
    *_, generated = _greedy(batch, eos_id, pad_id)
    return [_until_end(tokens, eos_id) for tokens in generated]


@torch.no_grad()
def greedy_tokens(
    decoder: Decoder,
    cross: CrossCache,
    prompts: Sequence[Sequence[int]],
    *,
    eos_id: int,
    pad_id: int,
    max_new_tokens: Sequence[int],
    filters: Sequence[LogitFilter],
    should_stop: StopRule,
    biases: Sequence[Bias] = (),
    hotwords: Sequence[Hotwords] = (),
) -> Iterator[int]:
    """What `search` generates for a single clip, a token at a time, with the end token if it comes."""
    limits = _limits(decoder, prompts, max_new_tokens)
    batch = _Batch(
        Stepper(decoder, cross, prompts, 1, max(limits)), cross, limits, filters, biases, should_stop
    )
    if not hotwords:
        yield from (tokens[-1] for [tokens] in _greedy(batch, eos_id, pad_id))
        return
    num_given = 0
    for [prefixes] in _with_hotwords(batch, hotwords, eos_id, pad_id, per_token=False):
        # A token is held back while a trial has another in its place.
        for column in zip(*(prefix.tokens[num_given:] for prefix in prefixes), strict=False):
            if len(set(column)) > 1:
                break
            num_given += 1
            yield column[0]


def _limits(
    decoder: Decoder, prompts: Sequence[Sequence[int]], max_new_tokens: Sequence[int] | None
) -> list[int]:
    """The most tokens that each clip may get."""
    room = [decoder.config.max_positions - len(prompt) for prompt in prompts]
    if min(room) < 1:
        raise ValueError(f"A prompt fills all {decoder.config.max_positions} positions of the decoder.")
    return room if max_new_tokens is None else [min(pair) for pair in zip(room, max_new_tokens, strict=True)]


class _Batch:
    """The clips still being decoded, and the rules that steer and stop them."""

    def __init__(
        self,
        stepper: Stepper | StaticStepper,
        cross: CrossCache,
        limits: Sequence[int],
        filters: Sequence[LogitFilter],
        biases: Sequence[Bias],
        should_stop: StopRule | None,
        on_attention: AttentionCallback | None = None,
    ) -> None:
        self.stepper, self.device, self.limits = stepper, cross.keys[0].device, limits
        self.filters, self.biases = filters, biases
        self.should_stop, self.on_attention = should_stop, on_attention
        # For `on_attention`: each step's clips, and their queries (clips, layers, heads, head width).
        self._queries: list[tuple[list[int], Tensor]] = []
        self.clips = list(range(len(limits)))
        self.num_generated = 0

    @property
    def width(self) -> int:
        return self.stepper.width

    def next_logits(self, histories: Sequence[Sequence[int]], rows: list[int] | None = None) -> Tensor:
        """(rows, vocabulary), given the tokens that each has generated. No `rows` is all of them."""
        logits, queries = self.stepper.logits(rows, self.on_attention is not None)
        if queries is not None:
            self._queries.append((self.clips, queries))
        for apply in self.filters:
            apply(logits, self.num_generated)
        if self.biases:
            # A bias reads its row and branches on it, so all rows come to the host in one copy.
            on_host = logits.cpu()
            for index, history in enumerate(histories):
                row = index if rows is None else rows[index]
                self.biases[self.clips[row // self.width]](on_host[index], history)
            logits.copy_(on_host)
        self.num_generated += 1
        return logits

    def must_stop(self, clip: int, tokens: Sequence[int]) -> bool:
        is_stopped = self.should_stop is not None and self.should_stop(clip, tokens)
        return is_stopped or self.num_generated >= self.limits[clip]

    def _report_attention(self, place: int, on_attention: AttentionCallback) -> None:
        clip = self.clips[place]
        queries = torch.stack([own[clips.index(clip)] for clips, own in self._queries], dim=2)
        for layer, keys in enumerate(self.stepper.audio_keys(place)):
            on_attention(clip, layer, queries[layer], keys)

    def drop(self, done: list[bool]) -> list[int]:
        """Drops the clips that are `done`, and returns the old places of the others, in their new order."""
        for place, is_done in enumerate(done):
            if is_done and self.on_attention is not None:
                self._report_attention(place, self.on_attention)
        num_left = done.count(False)
        # The last clips fill the gaps, so the others' caches need not be copied.
        fillers = (place for place in range(num_left, len(done)) if not done[place])
        order = [next(fillers) if done[place] else place for place in range(num_left)]
        self.stepper.keep(order)
        self.clips = [self.clips[place] for place in order]
        return order


def _until_end(tokens: list[int], eos_id: int) -> Hypothesis:
    return Hypothesis(tokens[: tokens.index(eos_id)], False) if eos_id in tokens else Hypothesis(tokens, True)


def _greedy(batch: _Batch, eos_id: int, pad_id: int) -> Iterator[list[list[int]]]:
    """Every clip's tokens, after each step."""
    generated: list[list[int]] = [[] for _ in batch.clips]
    while batch.clips:
        tokens = (
            batch.next_logits([generated[clip] for clip in batch.clips]).max(dim=-1, keepdim=True).indices
        )
        for clip, token in zip(batch.clips, tokens[:, 0].tolist(), strict=True):
            generated[clip].append(eos_id if token == pad_id else token)
        batch.stepper.feed(tokens)
        batch.drop([batch.must_stop(c, generated[c]) or generated[c][-1] == eos_id for c in batch.clips])
        yield generated


def _rank(hypothesis: Hypothesis, score: float) -> tuple[bool, bool, float]:
    """By log-probability per token. A beam that ended beats a cut-off one, which is often a loop."""
    return score > -torch.inf, not hypothesis.truncated, score / (len(hypothesis.tokens) + 1)


def _best_per_token(beams: list[list[int]], scores: list[float], eos_id: int) -> Hypothesis:
    candidates = zip((_until_end(beam, eos_id) for beam in beams), scores, strict=True)
    return max(candidates, key=lambda candidate: _rank(*candidate))[0]


def _beam(batch: _Batch, eos_id: int, pad_id: int, per_token: bool) -> list[Hypothesis]:
    """Beams rank by summed log-probability. One that has ended keeps its place until others beat it."""
    num_clips, width = len(batch.clips), batch.width
    results: dict[int, Hypothesis] = {}
    scores = torch.full((num_clips, width), -torch.inf, device=batch.device)
    scores[:, 0] = 0.0
    ended = torch.zeros_like(scores, dtype=torch.bool)
    history = torch.empty(num_clips, width, 0, dtype=torch.long, device=batch.device)
    while batch.clips:
        histories = history.flatten(0, 1).tolist() if batch.biases else []
        log_probs = batch.next_logits(histories).log_softmax(dim=-1).unflatten(0, (-1, width))
        log_probs.masked_fill_(ended[..., None], -torch.inf)
        log_probs[..., eos_id].masked_fill_(ended, 0.0)
        scores, choices = log_probs.add_(scores[..., None]).flatten(1).topk(width)
        parents, tokens = choices // log_probs.shape[-1], choices % log_probs.shape[-1]
        tokens.masked_fill_(tokens == pad_id, eos_id)
        history = torch.cat([history.take_along_dim(parents[..., None], dim=1), tokens[..., None]], dim=2)
        ended = (tokens == eos_id) | scores.isneginf()
        # A loop can go on behind beams that have ended, so the stop rule is shown the best one that has not.
        watched = history.take_along_dim(ended.int().argmin(dim=1)[:, None, None], dim=1)[:, 0].tolist()
        # Summed scores only fall, so by those nothing overtakes a leader that has ended.
        is_settled = (ended.all(dim=1) if per_token else ended[:, 0]).tolist()
        batch.stepper.feed(tokens, parents)
        done = [
            batch.must_stop(clip, _until_end(watched[place], eos_id).tokens) or is_settled[place]
            for place, clip in enumerate(batch.clips)
        ]
        if any(done):
            all_beams, all_scores = history.tolist(), scores.tolist()
            count = width if per_token else 1
            for place in itertools.compress(range(len(done)), done):
                beams, own_scores = all_beams[place][:count], all_scores[place][:count]
                results[batch.clips[place]] = _best_per_token(beams, own_scores, eos_id)
        order = batch.drop(done)
        if any(done):
            scores, ended, history = scores[order], ended[order], history[order]
    return [results[clip] for clip in range(num_clips)]


def _has_ended(prefix: Prefix, eos_id: int) -> bool:
    return prefix.tokens[-1:] == (eos_id,)


def _winner(
    batch: _Batch, clip: int, prefixes: Sequence[Prefix], eos_id: int, per_token: bool
) -> Prefix | None:
    """The best of a clip's prefixes, once it is done, by the rules of `_beam`."""
    beams = [prefix for prefix in prefixes if not prefix.is_trial][: None if per_token else 1]
    unfinished = [prefix for prefix in prefixes if not _has_ended(prefix, eos_id)]
    is_settled = not any(prefix.is_trial or prefix in beams for prefix in unfinished)
    watched = next((prefix for prefix in unfinished if not prefix.is_trial), beams[0])
    if batch.must_stop(clip, _until_end(list(watched.tokens), eos_id).tokens) or is_settled:
        return max(beams, key=lambda prefix: _rank(_until_end(list(prefix.tokens), eos_id), prefix.score))
    return None


def _with_hotwords(
    batch: _Batch, hotwords: Sequence[Hotwords], eos_id: int, pad_id: int, per_token: bool
) -> Iterator[list[list[Prefix]]]:
    """Every clip's prefixes after each step: its beams, then its trials. A finished clip has only the best.

    Until a term is finished, the beams are those of `_beam`, or of `_greedy` if there is one.
    """
    beam, prefixes = batch.width, [[Prefix()] for _ in batch.clips]
    while batch.clips:
        unfinished = {
            place * batch.width + row: prefix
            for place, clip in enumerate(batch.clips)
            for row, prefix in enumerate(prefixes[clip])
            if not _has_ended(prefix, eos_id)
        }
        log_probs = batch.next_logits(
            [prefix.tokens for prefix in unfinished.values()], list(unfinished)
        ).log_softmax(-1)
        if pad_id != eos_id:
            log_probs[:, eos_id] = log_probs[:, [eos_id, pad_id]].amax(dim=1)
            log_probs[:, pad_id] = -torch.inf
        likeliest = log_probs.topk(max(beam, NUM_LIKELIEST)).indices.tolist()
        candidates = [
            [prefix for prefix in prefixes[clip] if _has_ended(prefix, eos_id)] for clip in batch.clips
        ]
        for (index, prefix), own, best in zip(unfinished.items(), log_probs.cpu(), likeliest, strict=True):
            place, row = divmod(index, batch.width)
            candidates[place] += hotwords[batch.clips[place]].extend(prefix, row, own, best, beam)
        if batch.width == beam:
            # Only now, so that the prompt is read as it is without hotwords, and no more often.
            batch.stepper.widen(beam + NUM_TRIALS)
        # A row that holds no prefix is its own parent, so its cache is not copied.
        tokens, parents = (
            [list(row) for _ in batch.clips] for row in ([eos_id] * batch.width, range(batch.width))
        )
        done = []
        for place, clip in enumerate(batch.clips):
            kept = survivors(candidates[place], beam)
            for row, prefix in enumerate(kept):
                tokens[place][row], parents[place][row] = prefix.tokens[-1], prefix.parent
            winner = _winner(batch, clip, kept, eos_id, per_token)
            prefixes[clip] = kept if winner is None else [winner]
            done.append(winner is not None)
        batch.stepper.feed(*torch.tensor([tokens, parents], device=batch.device))
        batch.drop(done)
        yield prefixes
