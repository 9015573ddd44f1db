"""Gives a model a language that it lacks. Every old token keeps its embedding, though its id may move."""

import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from nemo_like.errors import InputError
from nemo_like.model import VOCABULARY_TABLES, Model
from nemo_like.progress import notice, warn
from nemo_like.text import pieces
from nemo_like.text.canary_tokenizer import SPECIALS, UNIFIED, CanaryTokenizer
from nemo_like.text.languages import language_code, resolve_language
from nemo_like.text.whisper_prompt import WhisperPrompt
from nemo_like.text.whisper_tokenizer import WhisperTokenizer

# A piece that is met only a few times cannot be learnt, so a small corpus gets a small vocabulary.
_CHARACTERS_PER_PIECE = 100


@dataclass(frozen=True)
class _Request:
    code: str
    # A language whose token the new one starts from.
    like: str | None = None
    # A language whose token the new one takes over.
    replace: str | None = None


def _parse(entry: Any, known: Sequence[str]) -> _Request:
    fields = dict(entry) if isinstance(entry, Mapping) else {"code": entry}
    code = str(fields.pop("code", "")).lower()
    if not re.fullmatch(r"(?!pnc|itn)[a-z]{2,3}", code) or fields.keys() - {"like", "replace"}:
        raise InputError(
            f"model.add_languages cannot hold {entry}. Give a code of two or three letters, "
            "or {code: tw, like: yo}, or {code: tw, replace: yo}."
        )
    return _Request(code, **{key: resolve_language(value, known, key) for key, value in fields.items()})


def only_code(entries: Sequence[Any]) -> str | None:
    """The language of a run that adds exactly one: rows that name none must be in it."""
    if len(entries) != 1:
        return None
    return language_code(entries[0].get("code") if isinstance(entries[0], Mapping) else entries[0])


def _regrow(model: Model, origins: list[list[int]], new_rows: set[int]) -> None:
    """Makes row i of each vocabulary table the mean of the old rows `origins[i]`."""
    decoder = model.network.decoder
    kept = model.kept_rows or range(decoder.config.vocab_size)
    model.kept_rows = [None if row in new_rows else kept[old[0]] for row, old in enumerate(origins)]
    for name in VOCABULARY_TABLES:
        if (old := getattr(decoder, name)) is not None:
            new = old.detach()[[rows[0] for rows in origins]]
            for index, rows in enumerate(origins):
                if len(rows) > 1:
                    new[index] = old.detach()[rows].mean(dim=0)
            setattr(decoder, name, nn.Parameter(new))
    decoder.config = dataclasses.replace(decoder.config, vocab_size=len(origins))


def _rebuild_prompt(model: Model, **changes: Any) -> None:
    model.prompt = type(model.prompt)(model.tokenizer, **(model.prompt.settings() | changes))


def _with_token(tokenizer: WhisperTokenizer, token: str, place: int) -> WhisperTokenizer:
    definition = json.loads(tokenizer.definition)
    added = definition["added_tokens"]
    neighbour = next(entry for entry in added if entry["id"] == place - 1)
    for entry in added:
        entry["id"] += entry["id"] >= place
    added.insert(added.index(neighbour) + 1, neighbour | {"id": place, "content": token})
    for entry in ((definition.get("post_processor") or {}).get("special_tokens") or {}).values():
        entry["ids"] = [token_id + (token_id >= place) for token_id in entry["ids"]]
    return WhisperTokenizer(json.dumps(definition, ensure_ascii=False))


def _add_to_whisper(model: Model, prompt: WhisperPrompt, request: _Request) -> None:
    if prompt.language_probe is None:
        raise InputError("An English-only Whisper has no language tokens. Start from a multilingual one.")
    assert isinstance(model.tokenizer, WhisperTokenizer)
    tokens, added = prompt.language_probe.tokens, dict(prompt.added)
    if request.replace is not None:
        added[request.code] = added.pop(request.replace, request.replace)
    elif f"<|{request.code}|>" in model.tokenizer.special_ids:
        raise InputError(
            f"Another language has taken over the token of {request.code}. Start from a stock model."
        )
    else:
        added[request.code] = request.code
        # Beside the other languages: runtimes read every id after <|notimestamps|> as a time.
        place = max(tokens.values()) + 1
        origins = [[row] for row in range(model.network.decoder.config.vocab_size)]
        origins.insert(place, [tokens[request.like]] if request.like else list(tokens.values()))
        _regrow(model, origins, {place})
        model.tokenizer = _with_token(model.tokenizer, f"<|{request.code}|>", place)
        for ids in (model.suppressed_tokens, model.suppressed_first_tokens):
            ids[:] = [token + (token >= place) for token in ids]
    languages = [*(code for code in prompt.languages if code != request.replace), request.code]
    _rebuild_prompt(model, languages=languages, added=added)


def _spelling(tokenizer: CanaryTokenizer, piece: str, languages: Sequence[str]) -> list[int]:
    """The old tokens that write `piece`, in the language that knows most of it and needs the fewest."""
    text, starts_word = piece.replace(pieces.SPACE, " "), piece.startswith(pieces.SPACE)
    language = min(
        languages,
        key=lambda code: (len(tokenizer.unknown_characters(text, code)), len(tokenizer.encode(text, code))),
    )
    return tokenizer.encode(text, language, leading_space=starts_word) or tokenizer.encode("a", language)[:1]


def _add_to_canary(
    model: Model, old: CanaryTokenizer, request: _Request, sample: list[str], size: int
) -> None:
    if request.replace is not None:
        raise InputError(
            "Only Whisper can take over a language's token. Remove replace from model.add_languages."
        )
    if not sample:
        raise InputError(
            f"data.train has no text in {request.code} to learn a vocabulary from. "
            f'Give its rows "lang": "{request.code}", or set data.language.'
        )
    learnt = pieces.learn(sample, min(size, sum(map(len, sample)) // _CHARACTERS_PER_PIECE))
    token, home = f"<|{request.code}|>", UNIFIED if old.is_unified else SPECIALS
    grown = old.parts | {home: pieces.extended(old.parts[home], [token], pieces.USER_DEFINED)}
    if old.is_unified:
        words = (piece.piece for piece in learnt.pieces if piece.type == pieces.NORMAL)
        grown[UNIFIED] = pieces.extended(grown[UNIFIED], words, pieces.NORMAL)
    else:
        grown[request.code] = learnt
    new = CanaryTokenizer(grown)

    related = [request.like] if request.like else list(model.prompt.languages)
    origins: list[list[int]] = []
    old_rows: set[int] = set()
    for name, part in new.parts.items():
        num_old = len(old.parts[name].pieces) if name in old.parts else 0
        old_rows.update(range(len(origins), len(origins) + num_old))
        origins += [[old.offsets[name] + index] for index in range(num_old)]
        for piece in part.pieces[num_old:]:
            if piece.piece == token:
                origins.append([old.token_id(f"<|{code}|>") for code in related])
            else:
                origins.append(_spelling(old, piece.piece, related[:1] if old.is_unified else related))
    # The rows that round the vocabulary up start as the unknown token, which is never a target.
    origins += [[0]] * (-len(origins) % 8)
    _regrow(model, origins, set(range(len(origins))) - old_rows)
    model.tokenizer = new
    languages = list(dict.fromkeys([*model.prompt.languages, request.code]))
    _rebuild_prompt(model, languages=languages)


def add_languages(
    model: Model, entries: Sequence[Any], sample_of: Callable[[str], list[str]], vocab_size: int
) -> None:
    """`sample_of` gives training text in a language, from which Canary learns up to `vocab_size` pieces."""
    for entry in entries:
        request, tokenizer = _parse(entry, model.prompt.languages), model.tokenizer
        # A unified vocabulary has tokens for many languages that it has no pieces for.
        is_unified = isinstance(tokenizer, CanaryTokenizer) and tokenizer.is_unified
        if request.code in model.prompt.languages and not is_unified:
            notice(f"The model already has {request.code}.")
            continue
        model.new_languages += (request.code,)
        if isinstance(tokenizer, CanaryTokenizer):
            _add_to_canary(model, tokenizer, request, sample_of(request.code), vocab_size)
        else:
            assert isinstance(model.prompt, WhisperPrompt)
            _add_to_whisper(model, model.prompt, request)
            if not sample_of(request.code):
                warn(f'no row of data.train is in {request.code}, so it is not learnt. Set "lang" fields.')
