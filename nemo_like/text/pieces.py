"""SentencePiece models as editable values: parsed, learnt from text, and extended."""

import io
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

# A ModelProto, whose class is generated at import.
Pieces: TypeAlias = Any

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
UNIGRAM, BPE = 1, 2
SPACE = "▁"


def parse(content: bytes = b"") -> Pieces:
    return sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]


def is_special(piece: Any) -> bool:
    looks_special = piece.piece == "<pad>" or re.fullmatch(r"<\|.+\|>", piece.piece) is not None
    return piece.type == CONTROL or looks_special


def text_processor(pieces: Pieces, *, leading_space: bool = True) -> sentencepiece.SentencePieceProcessor:
    """Encodes text only: SentencePiece matches user-defined pieces anywhere, and control pieces nowhere."""
    copy = parse(pieces.SerializeToString())
    for piece in copy.pieces:
        if is_special(piece):
            piece.type = CONTROL
    copy.normalizer_spec.add_dummy_prefix &= leading_space
    return sentencepiece.SentencePieceProcessor(model_proto=copy.SerializeToString())


def learn(texts: Sequence[str], size: int) -> Pieces:
    """Byte-pair pieces that cover every character: about `size` of them, or as many as the text can give."""
    num_characters = len(set("".join(texts)))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe",
        vocab_size=max(size, num_characters + 8),
        hard_vocab_limit=False,
        character_coverage=1.0,
        # The default, NFKC, would turn Chinese punctuation into ASCII and m² into m2.
        normalization_rule_name="identity",
        max_sentence_length=1 << 16,
        bos_id=-1,
        eos_id=-1,
        num_threads=1,
        minloglevel=2,
    )
    return parse(model.getvalue())


def extended(pieces: Pieces, new: Iterable[str], kind: int) -> Pieces:
    """A copy with those of `new` that it lacks at the end, so that no id moves. They rank below the rest."""
    result = parse(pieces.SerializeToString())
    present = {piece.piece for piece in result.pieces}
    score = min(piece.score for piece in result.pieces)
    for text in dict.fromkeys(new):
        if text not in present:
            score -= 1.0 if result.trainer_spec.model_type == BPE else 0.0
            result.pieces.add(piece=text, type=kind, score=score if kind == NORMAL else 0.0)
    result.trainer_spec.vocab_size = len(result.pieces)
    return result
