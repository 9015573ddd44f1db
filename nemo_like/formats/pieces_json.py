"""Converts between SentencePiece models and transformers' tokenizer.json."""

import base64
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from nemo_like.errors import InputError
from nemo_like.text import pieces as sp
from nemo_like.text.canary import UNIFIED, CanaryTokenizer


def _steps(stage: Any) -> Iterator[Mapping[str, Any]]:
    """A normaliser or pre-tokenizer, with its sequences flattened."""
    if stage is not None:
        inner = stage.get("normalizers") or stage.get("pretokenizers")
        yield from (step for child in inner for step in _steps(child)) if inner else [stage]


def read(definition: Mapping[str, Any]) -> CanaryTokenizer:
    model = definition["model"]
    steps = [*_steps(definition.get("normalizer")), *_steps(definition.get("pre_tokenizer"))]
    for kind in {model["type"], *(step["type"] for step in steps)} & {"WordPiece", "ByteLevel"}:
        raise InputError(f"its tokenizer is {kind}, and Canary's is SentencePiece. Use the model's own.")
    if model["type"] == "Unigram":
        texts, scores = dict(enumerate(text for text, _ in model["vocab"])), dict(model["vocab"])
    else:
        texts = {index: text for text, index in model["vocab"].items()}
        # SentencePiece merges the pair whose result scores highest, so an earlier merge gets a higher score.
        merged = [
            pair.replace(" ", "", 1) if isinstance(pair, str) else "".join(pair)
            for pair in model.get("merges", [])
        ]
        scores = {text: -rank for rank, text in reversed(list(enumerate(merged)))}
    added = {token["id"]: token["content"] for token in definition.get("added_tokens", [])}
    texts |= added
    unknown = texts.get(model.get("unk_id", -1)) or model.get("unk_token") or "<unk>"

    pieces = sp.parse()
    pieces.trainer_spec.model_type = sp.UNIGRAM if model["type"] == "Unigram" else sp.BPE
    for index in range(max(texts) + 1):
        text = texts.get(index, f"<|unused{index}|>")
        is_byte = model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", text)
        kind = (
            sp.UNKNOWN
            if text == unknown
            else sp.BYTE
            if is_byte
            else sp.USER_DEFINED
            if index in added
            else sp.NORMAL
        )
        pieces.pieces.add(piece=text, type=kind, score=scores.get(text, -len(texts)))
    pieces.trainer_spec.byte_fallback = any(piece.type == sp.BYTE for piece in pieces.pieces)
    for step in steps:
        if step["type"] == "Precompiled":
            pieces.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"] or "")
    sp.text_processor(pieces)  # Fails here, where the file can be named, if the pieces make no model.
    return CanaryTokenizer({UNIFIED: pieces})


def write(tokenizer: CanaryTokenizer) -> tokenizers.Tokenizer:
    """An aggregate tokenizer becomes one list. It decodes the same, but cannot encode by language."""
    pieces, first = tokenizer.pieces, next(iter(tokenizer.parts.values()))
    unknown = next(index for index, piece in enumerate(pieces) if piece.type == sp.UNKNOWN)
    byte_fallback = first.trainer_spec.byte_fallback
    model: models.Model
    if tokenizer.is_unified and first.trainer_spec.model_type == sp.BPE:
        vocab = {piece.piece: index for index, piece in enumerate(pieces)}
        ranked = sorted(
            (piece for piece in pieces if piece.type == sp.NORMAL), key=lambda piece: -piece.score
        )
        splits = ((p.piece[:cut], p.piece[cut:]) for p in ranked for cut in range(1, len(p.piece)))
        merges = [pair for pair in splits if pair[0] in vocab and pair[1] in vocab]
        model = models.BPE(
            vocab, merges, unk_token=pieces[unknown].piece, fuse_unk=True, byte_fallback=byte_fallback
        )
    else:
        model = models.Unigram([(piece.piece, piece.score) for piece in pieces], unknown, byte_fallback)
    result = tokenizers.Tokenizer(model)
    if charsmap := first.normalizer_spec.precompiled_charsmap:
        result.normalizer = normalizers.Precompiled(charsmap)
    result.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    result.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback(), decoders.Fuse()])
    specials = (piece.piece for piece in pieces if sp.is_special(piece))
    result.add_special_tokens(
        [tokenizers.AddedToken(text, special=True, normalized=False) for text in specials]
    )
    return result
