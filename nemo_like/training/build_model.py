"""The training text, as tokenizers and their checks need it."""

import dataclasses
import json
import random
import re
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lhotse.cut import Cut
from torch import nn

from nemo_like import registry as parts
from nemo_like.audio import SAMPLE_RATE
from nemo_like.audio.samples import mel_filters
from nemo_like.data.cache import cached_folder
from nemo_like.data.corpus import CorpusStats
from nemo_like.data.cuts import composed, in_time_order, slots_of, text_of
from nemo_like.data.index import RowIndex
from nemo_like.errors import InputError, first_line
from nemo_like.files import is_unicode, write_json
from nemo_like.formats.load import load_model
from nemo_like.formats.weights import reading
from nemo_like.logging import counted, is_first_process, notice, warn
from nemo_like.model import VOCABULARY_TABLES, Model, SearchRules
from nemo_like.nn.decoder import CANARY_STYLE, Decoder, DecoderConfig
from nemo_like.nn.fastconformer import FastConformer
from nemo_like.nn.network import EncoderDecoder
from nemo_like.nn.whisper_encoder import WhisperEncoder
from nemo_like.parallel import map_in_processes
from nemo_like.text import pieces
from nemo_like.text.canary import SPECIALS, TIME_TOKEN, UNIFIED, CanaryTokenizer
from nemo_like.text.languages import language_code, resolve_language
from nemo_like.text.prompt import asks_translation
from nemo_like.text.whisper import WhisperPrompt, WhisperTokenizer
from nemo_like.training.config import ModelSettings

_MAX_SAMPLE_LINES = 100_000
_MAX_REPEATS = 20
_NUM_CHARACTERS_SHOWN = 12


@dataclass(frozen=True)
class TextSample:
    # Those that are spoken or written.
    languages: list[str]
    lines: list[str]
    has_times: bool


def _languages(cut: Cut, default_language: str | None) -> tuple[str | None, str | None]:
    slots = slots_of(cut)
    source = language_code(slots["source_lang"] or default_language)
    target = language_code(slots["target_lang"]) or source
    with suppress(InputError):  # The screening reports an unknown task.
        target = "en" if slots["target_lang"] is None and asks_translation(slots["task"]) else target
    return source, target


def _texts(cut: Cut, default_language: str | None) -> dict[str, str]:
    """Under the language that each is written in. One that is only spoken has no text."""
    source, target = _languages(cut, default_language)
    if not source or not target:
        return {}
    supervisions, texts = in_time_order(cut), {source: "", target: text_of(cut) or ""}
    if source == target and len({supervision.language for supervision in supervisions}) > 1:
        texts = {source: ""}
        for supervision in supervisions:
            code = language_code(supervision.language) or target
            texts[code] = f"{texts.get(code, '')} {composed(supervision.text or '')}"
    return {
        code: " ".join(TIME_TOKEN.sub(" ", text).split()) * is_unicode(text) for code, text in texts.items()
    }


def balanced_sample(
    numbers: Mapping[str, Sequence[int]], characters: Mapping[str, set[str]], read: Callable[[int, str], str]
) -> list[str]:
    """About as many lines of each language, so that a large one does not take all the vocabulary."""
    written = sorted(language for language in numbers if numbers[language])
    quota = min(max(map(len, numbers.values()), default=0), _MAX_SAMPLE_LINES // max(1, len(written)))
    sample = []
    for language in written:
        own = numbers[language]
        drawn = [
            read(own[place], language)
            for place in random.Random(0).sample(range(len(own)), min(quota, len(own)))
        ]
        sample += (drawn * _MAX_REPEATS)[:quota]
        # A character that the sample misses would become <unk>.
        sample += sorted(characters[language] - {" "})
    return sample


def _take_sample(rows: RowIndex, default_language: str | None, only: str | None) -> TextSample:
    def scan(span: tuple[int, int]) -> list[tuple[int, dict[str, str], bool]]:
        cuts = enumerate((row.cut for row in rows.rows(*span)), start=span[0])
        return [
            (number, _texts(cut, default_language), bool(TIME_TOKEN.search(text_of(cut) or "")))
            for number, cut in cuts
            if cut is not None
        ]

    numbers: dict[str, array[int]] = defaultdict(lambda: array("i"))
    characters: dict[str, set[str]] = defaultdict(set)
    languages: set[str] = set()
    has_times = any(part.source.spec.pipeline == "timestamped" for part in rows.sources)
    for scanned in map_in_processes(scan, rows.spans()):
        for number, texts, is_timed in scanned:
            has_times |= is_timed
            languages.update(texts)
            for code, text in texts.items():
                if text and only in (None, code):
                    numbers[code].append(number)
                    characters[code].update(text)
    lines = balanced_sample(numbers, characters, lambda n, code: _texts(rows[n].cut, default_language)[code])
    return TextSample(sorted(languages), lines, has_times)


def sample_text(rows: RowIndex, default_language: str | None, only: str | None = None) -> TextSample:
    """A bounded sample to learn a vocabulary from: of the language `only`, or of all."""

    def build(folder: Path) -> None:
        write_json(folder / "text.json", vars(_take_sample(rows, default_language, only)))

    if rows.key is None:
        return _take_sample(rows, default_language, only)
    pipelines = [part.source.spec.pipeline for part in rows.sources]
    folder = cached_folder(["text", rows.key, pipelines, default_language, only], build)
    return TextSample(**json.loads((folder / "text.json").read_bytes()))


def warn_of_text_faults(facts: CorpusStats, *, is_new_model: bool, is_restyled: bool) -> None:
    if not is_first_process():
        return
    if unknown := facts.unknown_characters:
        shown = ", ".join(f"{c!r} {n} times" for c, n in unknown.most_common(_NUM_CHARACTERS_SHOWN))
        warn(
            f"the tokenizer lacks {counted(len(unknown), 'character')}, which would train as <unk>: {shown}. "
            f"The first is in {facts.first_rows['unknown']}. Replace them, or set model.add_languages."
        )
    # A new model's default switch means whatever its text teaches, so it contradicts nothing.
    origins = ["given"] if is_new_model else ["given", "default"]
    for switch, is_on in (("on", True), ("off", False)):
        # Restyling gives the rows that set no switch what the default asks for.
        own = ["given"] if is_restyled and is_on else origins
        if kinds := [kind for origin in own if (kind := f"{origin} {switch}") in facts.contradictions]:
            warn(
                f"pnc is {switch} for {counted(sum(facts.contradictions[k] for k in kinds), 'row')} whose "
                f"text has {'no ' if is_on else ''}capitals or punctuation. The first is "
                f'{facts.first_rows[kinds[0]]}. Mend the text, or give such rows "pnc": '
                f'"{"no" if is_on else "yes"}".'
            )


_NUM_TIME_TOKENS = 900


def _tokenizer(settings: ModelSettings, sample: list[str], specials: list[str]) -> CanaryTokenizer:
    if settings.tokenizer is None:
        if not sample:
            raise InputError("data.train has no text to build a tokenizer from. Give its rows a text field.")
        learnt = pieces.learn(sample, settings.vocab_size)
    elif (path := Path(settings.tokenizer).expanduser()).suffix == ".model":
        with reading(path):
            learnt = pieces.parse(path.read_bytes())
            pieces.text_processor(learnt)
    elif isinstance(borrowed := load_model(settings.tokenizer).tokenizer, CanaryTokenizer):
        return borrowed
    else:
        raise InputError("model.tokenizer must be a SentencePiece .model file, or a Canary model.")
    return CanaryTokenizer({UNIFIED: pieces.extended(learnt, specials, pieces.USER_DEFINED)})


def build_network(settings: ModelSettings, num_pieces: int) -> EncoderDecoder:
    options = dict(settings.encoder or {})
    encoder_type = parts.find(parts.ENCODERS, "encoder", options.pop("name", None))
    if encoder_type is WhisperEncoder:
        raise InputError("Whisper's encoder is only fine-tuned. Set model.pretrained, or use fastconformer.")
    try:
        config = DecoderConfig(
            vocab_size=num_pieces + -num_pieces % 8, **CANARY_STYLE | (settings.decoder or {})
        )
        decoder, encoder = Decoder(config), encoder_type(**options, output_width=config.width)
    except (TypeError, ValueError, RuntimeError, ArithmeticError, KeyError) as error:
        raise InputError(
            f"model.encoder or model.decoder is not valid ({first_line(error)}). Mend it."
        ) from error
    decoder.initialize()
    if isinstance(encoder, FastConformer):
        encoder.subsampling.initialize()
        encoder.features.mel_filters = mel_filters(encoder.config.num_mels, encoder.config.fft_size)
        encoder.features.window = torch.hann_window(encoder.config.window_size, periodic=False)
    return EncoderDecoder(encoder, decoder).eval()


def new_model(settings: ModelSettings, rows: RowIndex, language: str | None, seed: int) -> Model:
    text = sample_text(rows, language)
    if not text.languages:
        cause = next(
            (f" {row.where}: {row.problem}" for row in rows.rows(*next(rows.spans())) if row.problem), ""
        )
        raise InputError(
            f'No usable row of data.train has a language. Set data.language, or add "lang".{cause}'
        )
    prompt_type = parts.find(parts.PROMPTS, "prompt format", settings.prompt)
    specials = [
        "<pad>",
        "<|endoftext|>",
        *prompt_type.special_tokens,
        *(f"<|{code}|>" for code in text.languages),
    ]
    if text.has_times:
        specials += [f"<|{frame}|>" for frame in range(_NUM_TIME_TOKENS)]
    tokenizer = _tokenizer(settings, text.lines, specials)
    torch.manual_seed(seed)
    network = build_network(settings, len(tokenizer.pieces))
    languages = [code for code in text.languages if code in tokenizer.languages()]
    prompt = prompt_type(
        tokenizer, languages=languages, max_seconds=network.encoder.max_samples // SAMPLE_RATE
    )
    return Model(
        network, tokenizer, prompt, window="fit", search=SearchRules(per_token=False, token_allowance=50)
    )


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
