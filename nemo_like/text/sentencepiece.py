"""The SentencePiece tokenizer, which Canary and every model that is trained from scratch use.

It is *unified*, with one SentencePiece model for all languages, or *aggregate*, with one for each. The models
are handled as protobuf messages, so that pieces can be added to them.
"""

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from nemo_like.errors import InputError
from nemo_like.text.tokenizer import ExtendedVocabulary, NewLanguage, Tokenizer

# A SentencePiece model. Its class, ModelProto, is generated at import.
Pieces: TypeAlias = Any

# SentencePiece's numbers for the types of piece and of model.
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6
UNIGRAM, BPE = 1, 2
SPACE = "▁"
# The names of a tokenizer's parts that are not a language's.
UNIFIED, _SPECIALS = "unified", "spl_tokens"
_FILE = re.compile(r"tokenizer\.(\d+)\.([\w-]+)\.model")
_LANGUAGE_TOKEN = re.compile(r"<\|(?!pnc|itn)([a-z]{2,3}(?:-[A-Z]{2})?)\|>")
# A piece that is met only a few times cannot be learnt, so a small corpus gets a small vocabulary.
_CHARACTERS_PER_PIECE = 100


def parse_pieces(content: bytes = b"") -> Pieces:
    """Reads the content of a `.model` file. With none, the model is empty."""
    return sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]


def is_special(piece: Any) -> bool:
    looks_special = piece.piece == "<pad>" or re.fullmatch(r"<\|.+\|>", piece.piece) is not None
    return piece.type == CONTROL or looks_special


def text_processor(pieces: Pieces, *, leading_space: bool = True) -> sentencepiece.SentencePieceProcessor:
    """An encoder that never makes a special token of text that looks like one.

    SentencePiece matches user-defined pieces anywhere in a text, and control pieces nowhere.
    """
    copy = parse_pieces(pieces.SerializeToString())
    for piece in copy.pieces:
        if is_special(piece):
            piece.type = CONTROL
    copy.normalizer_spec.add_dummy_prefix &= leading_space
    return sentencepiece.SentencePieceProcessor(model_proto=copy.SerializeToString())


def learn_pieces(texts: Sequence[str], size: int) -> Pieces:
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
    return parse_pieces(model.getvalue())


def _extended(pieces: Pieces, new: Iterable[str], kind: int) -> Pieces:
    """A copy with those of `new` that it lacks at the end, so that no id moves. They rank below the rest."""
    result = parse_pieces(pieces.SerializeToString())
    present = {piece.piece for piece in result.pieces}
    score = min(piece.score for piece in result.pieces)
    for text in dict.fromkeys(new):
        if text not in present:
            score -= 1.0 if result.trainer_spec.model_type == BPE else 0.0
            result.pieces.add(piece=text, type=kind, score=score if kind == NORMAL else 0.0)
    result.trainer_spec.vocab_size = len(result.pieces)
    return result


def is_tokenizer_file(name: str) -> bool:
    return _FILE.fullmatch(name) is not None


class SentencePieceTokenizer(Tokenizer):
    """One or several SentencePiece models, whose pieces are numbered one model after another."""

    def __init__(self, parts: Mapping[str, Pieces]) -> None:
        """`parts` is `{UNIFIED: model}`, or the special tokens' and each language's model in id order."""
        self.parts = dict(parts)
        self.is_unified = UNIFIED in parts
        # A unified vocabulary has tokens for many languages that it has no pieces for.
        self.covers_its_languages = not self.is_unified
        self.offsets: dict[str, int] = {}
        self.pieces: list[Any] = []
        for name, part in parts.items():
            if not re.fullmatch(r"[\w-]+", name):
                raise InputError(f"a tokenizer is named {name!r}. Use a language code.")
            self.offsets[name] = len(self.pieces)
            self.pieces += part.pieces
        home = UNIFIED if self.is_unified else _SPECIALS
        if home not in parts:
            raise InputError(f"the tokenizer has no {_SPECIALS} part. Use a Canary model's.")
        self._ids = {piece.piece: self.offsets[home] + i for i, piece in enumerate(parts[home].pieces)}
        self._processors: dict[tuple[str, bool], Any] = {}
        self.eos_id, self.pad_id = self.token_id("<|endoftext|>"), self.token_id("<pad>")

    @classmethod
    def unified(cls, pieces: Pieces, special_tokens: Iterable[str]) -> Self:
        """A tokenizer for a new model: `pieces`, with those of `special_tokens` that they lack."""
        return cls({UNIFIED: _extended(pieces, special_tokens, USER_DEFINED)})

    @classmethod
    def from_files(cls, files: Mapping[str, bytes]) -> Self:
        found = sorted((int(match[1]), match[2], name) for name in files if (match := _FILE.fullmatch(name)))
        return cls({part: parse_pieces(files[name]) for _, part, name in found})

    def files(self) -> dict[str, bytes]:
        parts = enumerate(self.parts.items())
        return {f"tokenizer.{index}.{name}.model": part.SerializeToString() for index, (name, part) in parts}

    def has_token(self, token: str) -> bool:
        return token in self._ids

    def token_id(self, token: str) -> int:
        if token not in self._ids:
            raise InputError(f"this model's tokenizer has no {token} token, so it cannot be asked for that.")
        return self._ids[token]

    def _part_for(self, language: str | None) -> str | None:
        """`en` and `en-US` stand in for each other."""
        if self.is_unified or language in self.parts:
            return UNIFIED if self.is_unified else language
        stem = str(language).split("-")[0]
        return next((name for name in self.parts if name.split("-")[0] == stem), None)

    def languages(self) -> list[str]:
        """The languages that it has a token for, and pieces to write them in."""
        matches = (_LANGUAGE_TOKEN.fullmatch(token) for token in self._ids)
        return [match[1] for match in matches if match and self._part_for(match[1])]

    def _processor(self, language: str | None, leading_space: bool = True) -> tuple[Any, int]:
        if (name := self._part_for(language)) is None:
            raise InputError(f"this model cannot write {language}. Use one of: {' '.join(self.languages())}.")
        if (name, leading_space) not in self._processors:
            self._processors[name, leading_space] = text_processor(
                self.parts[name], leading_space=leading_space
            )
        return self._processors[name, leading_space], self.offsets[name]

    def encode(self, text: str, language: str | None = None, *, leading_space: bool = True) -> list[int]:
        processor, offset = self._processor(language, leading_space)
        return [offset + token for token in processor.encode(" ".join(text.split()))]

    def unknown_characters(self, text: str, language: str | None = None) -> list[str]:
        processor, _ = self._processor(language)
        text = " ".join(text.split())
        pairs = zip(processor.encode(text), processor.encode(text, out_type=str), strict=True)
        return [character for token, piece in pairs if token == processor.unk_id() for character in piece]

    def bytes_of(self, token: int, *, keep_special: bool = False) -> bytes:
        # The network's vocabulary is rounded up, and its last rows have no piece.
        if token >= len(self.pieces):
            return b""
        piece = self.pieces[token]
        if piece.type == BYTE:
            return bytes([int(piece.piece[1:-1], 16)])
        return piece.piece.replace(SPACE, " ").encode() if keep_special or not is_special(piece) else b""

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        content = b"".join(self.bytes_of(int(token), keep_special=keep_special) for token in ids)
        return content.decode(errors="replace").strip()

    def merges(self) -> Iterator[tuple[int, int, int]]:
        for name, part in self.parts.items():
            numbered = enumerate(part.pieces, start=self.offsets[name])
            ids = {p.piece: token for token, p in numbered if p.type == NORMAL and not is_special(p)}
            for text, token in ids.items():
                halves = ((text[:cut], text[cut:]) for cut in range(len(text) - 1, 0, -1))
                yield from ((token, ids[a], ids[b]) for a, b in halves if a in ids and b in ids)

    def add_language(
        self,
        language: NewLanguage,
        prompt_settings: dict[str, Any],
        *,
        vocab_size: int,
        sample: Sequence[str],
        max_new_pieces: int,
    ) -> ExtendedVocabulary:
        """Adds a token, and pieces learnt from `sample`. Each starts from the old ones that spell it."""
        code, known = language.code, prompt_settings["languages"]
        if language.replace is not None:
            raise InputError(
                "Only Whisper can take over a language's token. Remove replace from model.add_languages."
            )
        if not sample:
            raise InputError(
                f"data.train has no text in {code} to learn a vocabulary from. "
                f'Give its rows "lang": "{code}", or set data.language.'
            )
        learnt = learn_pieces(sample, min(max_new_pieces, sum(map(len, sample)) // _CHARACTERS_PER_PIECE))
        token, home = f"<|{code}|>", UNIFIED if self.is_unified else _SPECIALS
        parts = self.parts | {home: _extended(self.parts[home], [token], USER_DEFINED)}
        if self.is_unified:
            words = (piece.piece for piece in learnt.pieces if piece.type == NORMAL)
            parts[UNIFIED] = _extended(parts[UNIFIED], words, NORMAL)
        else:
            parts[code] = learnt

        related = [language.like] if language.like else known
        origins: list[list[int]] = []
        old_tokens: set[int] = set()
        for name, part in parts.items():
            num_old = len(self.parts[name].pieces) if name in self.parts else 0
            old_tokens.update(range(len(origins), len(origins) + num_old))
            origins += [[self.offsets[name] + index] for index in range(num_old)]
            for piece in part.pieces[num_old:]:
                if piece.piece == token:
                    origins.append([self.token_id(f"<|{other}|>") for other in related])
                else:
                    origins.append(self._spelling(piece.piece, related[:1] if self.is_unified else related))
        # The rows that round the vocabulary up start as the unknown token, which is never a target.
        origins += [[0]] * (-len(origins) % 8)
        settings = prompt_settings | {"languages": list(dict.fromkeys([*known, code]))}
        new_tokens = frozenset(range(len(origins))) - old_tokens
        return ExtendedVocabulary(type(self)(parts), settings, origins, new_tokens)

    def _spelling(self, piece: str, languages: Sequence[str]) -> list[int]:
        """The tokens that write `piece`, in the language that knows most of it and needs the fewest."""
        text = piece.replace(SPACE, " ")
        language = min(
            languages,
            key=lambda code: (len(self.unknown_characters(text, code)), len(self.encode(text, code))),
        )
        tokens = self.encode(text, language, leading_space=piece.startswith(SPACE))
        return tokens or self.encode("a", language)[:1]
