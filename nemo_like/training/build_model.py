"""From a run's settings to the model that it starts with, and the module that trains it.

The model is loaded, and given any languages that it lacks, or is built with random weights. Both may need a
vocabulary, which is learnt from a sample of the training text.
"""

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
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cache import cached_folder
from nemo_like.data.corpus import CorpusStats
from nemo_like.data.cuts import composed, in_time_order, slots_of, text_of
from nemo_like.data.index import RowIndex
from nemo_like.errors import InputError, first_line
from nemo_like.files import is_unicode, write_json
from nemo_like.formats.families import ENCODERS, PROMPTS, family_of
from nemo_like.formats.load import load_model
from nemo_like.formats.weights import reading
from nemo_like.logging import counted, is_first_process, notice, warn
from nemo_like.model import VOCABULARY_TABLES, Model, SearchRules
from nemo_like.nn.decoder import CANARY_STYLE, Decoder, DecoderConfig
from nemo_like.nn.network import EncoderDecoder
from nemo_like.parallel import map_in_processes
from nemo_like.text.languages import language_code, resolve_language
from nemo_like.text.prompt import TIME_TOKEN, asks_translation
from nemo_like.text.sentencepiece import SentencePieceTokenizer, learn_pieces, parse_pieces, text_processor
from nemo_like.text.tokenizer import NewLanguage
from nemo_like.training.compose import TARGET, partial_of
from nemo_like.training.config import ModelSettings, Settings, to_module_keywords
from nemo_like.training.module import SpeechModule
from nemo_like.training.optim import default_lr

_NUM_TIME_TOKENS = 900
_MAX_SAMPLE_LINES = 100_000
_MAX_REPEATS = 20
_NUM_CHARACTERS_SHOWN = 12


def starting_model(settings: Settings, rows: RowIndex | None) -> Model:
    """The model before training, which is the same each time. A student has no `rows` of text."""
    options, language = settings.model, default_language(settings)
    if options.pretrained is None:
        assert rows is not None
        return new_model(options, rows, language, settings.seed)
    model = load_model(options.pretrained)
    if rows is not None:
        add_languages(
            model,
            options.add_languages,
            lambda code: _sample_text(rows, language, code).lines,
            options.vocab_size,
        )
    return model


def default_language(settings: Settings) -> str | None:
    """The language of rows that name none. If a run adds exactly one language, they must be in that one."""
    if settings.data.language or len(added := settings.model.add_languages) != 1:
        return settings.data.language or None
    return language_code(added[0].get("code") if isinstance(added[0], Mapping) else added[0])


def build_module(model: Model, settings: Settings) -> SpeechModule:
    """A `SpeechModule`, or the subclass that `module._target_` names."""
    optim, scheduler = settings.optim, settings.scheduler
    keywords = to_module_keywords(settings.model, optim, settings.validation)
    if optim.lr is None:
        keywords["lr"] = default_lr(model, has_lora=bool(keywords["lora"]), scale=optim.lr_scale)
    keywords["optimizer"] = partial_of("optim", {TARGET: optim._target_, **optim.options}, Optimizer)
    keywords["scheduler"] = (
        partial_of("scheduler", {TARGET: scheduler._target_, **scheduler.options}, LRScheduler)
        if scheduler._target_
        else scheduler.name
    )
    if not settings.module:
        return SpeechModule(model, **keywords)
    make = partial_of("module", settings.module, SpeechModule)
    try:
        return make(model, **keywords)
    except TypeError as error:
        raise InputError(f"The module cannot be made ({first_line(error)}). Check module.*.") from error


# A new model.


def new_model(settings: ModelSettings, rows: RowIndex, language: str | None, seed: int) -> Model:
    """A model with random weights, and a tokenizer and prompt format for the languages of `rows`."""
    text = _sample_text(rows, language)
    if not text.languages:
        cause = next(
            (f" {row.where}: {row.problem}" for row in rows.rows(*next(rows.spans())) if row.problem), ""
        )
        raise InputError(
            f'No usable row of data.train has a language. Set data.language, or add "lang".{cause}'
        )
    prompt_type = PROMPTS.find(settings.prompt)
    specials = [
        "<pad>",
        "<|endoftext|>",
        *prompt_type.special_tokens,
        *(f"<|{code}|>" for code in text.languages),
    ]
    if text.has_times:
        specials += [f"<|{frame}|>" for frame in range(_NUM_TIME_TOKENS)]
    tokenizer = _new_tokenizer(settings, text.lines, specials)
    torch.manual_seed(seed)
    network = build_network(settings, len(tokenizer.pieces))
    languages = [code for code in text.languages if code in tokenizer.languages()]
    prompt = prompt_type(
        tokenizer, languages=languages, max_seconds=network.encoder.max_samples // SAMPLE_RATE
    )
    return Model(
        network, tokenizer, prompt, window="fit", search=SearchRules(per_token=False, token_allowance=50)
    )


def _new_tokenizer(settings: ModelSettings, sample: list[str], specials: list[str]) -> SentencePieceTokenizer:
    if settings.tokenizer is None:
        if not sample:
            raise InputError("data.train has no text to build a tokenizer from. Give its rows a text field.")
        learnt = learn_pieces(sample, settings.vocab_size)
    elif (path := Path(settings.tokenizer).expanduser()).suffix == ".model":
        with reading(path):
            learnt = parse_pieces(path.read_bytes())
            text_processor(learnt)
    elif isinstance(borrowed := load_model(settings.tokenizer).tokenizer, SentencePieceTokenizer):
        return borrowed
    else:
        raise InputError("model.tokenizer must be a SentencePiece .model file, or a Canary model.")
    return SentencePieceTokenizer.unified(learnt, specials)


def build_network(settings: ModelSettings, num_pieces: int) -> EncoderDecoder:
    """The vocabulary is rounded up to a multiple of 8, which suits matrix hardware."""
    options = dict(settings.encoder or {})
    encoder_type = ENCODERS.find(options.pop("name", None))
    family = family_of(encoder_type)
    if not family.trains_from_scratch and encoder_type in family.encoders.values():
        raise InputError(
            f"{type(family).__name__}'s encoder is only fine-tuned. "
            "Set model.pretrained, or use fastconformer."
        )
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
    family.initialize(encoder)
    return EncoderDecoder(encoder, decoder).eval()


# New languages. Every old token keeps its embedding, though its id may move.


def add_languages(
    model: Model, entries: Sequence[Any], sample_of: Callable[[str], list[str]], vocab_size: int
) -> None:
    """Changes `model` in place. `sample_of` gives text in a language, for up to `vocab_size` new pieces."""
    for entry in entries:
        language = _parse_language(entry, model.prompt.languages)
        if language.code in model.prompt.languages and model.tokenizer.covers_its_languages:
            notice(f"The model already has {language.code}.")
            continue
        sample = sample_of(language.code)
        extended = model.tokenizer.add_language(
            language,
            model.prompt.settings(),
            vocab_size=model.network.decoder.config.vocab_size,
            sample=sample,
            max_new_pieces=vocab_size,
        )
        if extended.origins is not None:
            _resize_vocabulary(model, extended.origins, extended.new_tokens)
        model.tokenizer = extended.tokenizer
        model.prompt = type(model.prompt)(extended.tokenizer, **extended.prompt_settings)
        model.new_languages += (language.code,)
        if not sample:
            warn(f'no row of data.train is in {language.code}, so it is not learnt. Set "lang" fields.')


def _parse_language(entry: Any, known: Sequence[str]) -> NewLanguage:
    fields = dict(entry) if isinstance(entry, Mapping) else {"code": entry}
    code = str(fields.pop("code", "")).lower()
    if not re.fullmatch(r"(?!pnc|itn)[a-z]{2,3}", code) or fields.keys() - {"like", "replace"}:
        raise InputError(
            f"model.add_languages cannot hold {entry}. Give a code of two or three letters, "
            "or {code: tw, like: yo}, or {code: tw, replace: yo}."
        )
    return NewLanguage(code, **{key: resolve_language(value, known, key) for key, value in fields.items()})


def _resize_vocabulary(model: Model, origins: list[list[int]], new_rows: frozenset[int]) -> None:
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
    moved = {old[0]: row for row, old in enumerate(origins) if row not in new_rows}
    for ids in (model.suppressed_tokens, model.suppressed_first_tokens):
        ids[:] = [moved[token] for token in ids if token in moved]


# The training text.


@dataclass(frozen=True)
class _TextSample:
    # Those that are spoken or written.
    languages: list[str]
    lines: list[str]
    has_times: bool


def _sample_text(rows: RowIndex, default_language: str | None, only: str | None = None) -> _TextSample:
    """A bounded sample to learn a vocabulary from: of the language `only`, or of all."""

    def build(folder: Path) -> None:
        write_json(folder / "text.json", vars(_take_sample(rows, default_language, only)))

    if rows.key is None:
        return _take_sample(rows, default_language, only)
    pipelines = [part.source.spec.pipeline for part in rows.sources]
    folder = cached_folder(["text", rows.key, pipelines, default_language, only], build)
    return _TextSample(**json.loads((folder / "text.json").read_bytes()))


def _take_sample(rows: RowIndex, default_language: str | None, only: str | None) -> _TextSample:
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
    return _TextSample(sorted(languages), lines, has_times)


def balanced_sample(
    numbers: Mapping[str, Sequence[int]], characters: Mapping[str, set[str]], read: Callable[[int, str], str]
) -> list[str]:
    """About as many lines of each language, so that a large one does not take all the vocabulary.

    `numbers` has the rows of each language, `characters` all that they use, and `read` gives a row's text.
    """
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


def _texts(cut: Cut, default_language: str | None) -> dict[str, str]:
    """The cut's text by the language that it is written in. A language that is only spoken has none."""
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


def _languages(cut: Cut, default_language: str | None) -> tuple[str | None, str | None]:
    """The language that is spoken, and the one that is written."""
    slots = slots_of(cut)
    source = language_code(slots["source_lang"] or default_language)
    target = language_code(slots["target_lang"]) or source
    with suppress(InputError):  # The screening reports an unknown task.
        target = "en" if slots["target_lang"] is None and asks_translation(slots["task"]) else target
    return source, target


def warn_of_text_faults(stats: CorpusStats, *, is_new_model: bool, is_restyled: bool) -> None:
    """Warns of characters that the tokenizer lacks, and of rows whose `pnc` contradicts their text."""
    if not is_first_process():
        return
    if unknown := stats.unknown_characters:
        shown = ", ".join(f"{c!r} {n} times" for c, n in unknown.most_common(_NUM_CHARACTERS_SHOWN))
        warn(
            f"the tokenizer lacks {counted(len(unknown), 'character')}, which would train as <unk>: {shown}. "
            f"The first is in {stats.first_rows['unknown']}. Replace them, or set model.add_languages."
        )
    # A new model's default switch means whatever its text teaches, so it contradicts nothing.
    origins = ["given"] if is_new_model else ["given", "default"]
    for switch, is_on in (("on", True), ("off", False)):
        # Restyling gives the rows that set no switch what the default asks for.
        own = ["given"] if is_restyled and is_on else origins
        if kinds := [kind for origin in own if (kind := f"{origin} {switch}") in stats.contradictions]:
            warn(
                f"pnc is {switch} for {counted(sum(stats.contradictions[k] for k in kinds), 'row')} whose "
                f"text has {'no ' if is_on else ''}capitals or punctuation. The first is "
                f'{stats.first_rows[kinds[0]]}. Mend the text, or give such rows "pnc": '
                f'"{"no" if is_on else "yes"}".'
            )
