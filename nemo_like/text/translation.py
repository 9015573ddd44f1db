"""BLEU and chrF, by sacreBLEU, on the text as it is written."""

from collections.abc import Sequence
from typing import Any

# sacreBLEU's default splits at spaces. Its Japanese tokenizer needs MeCab, so characters stand in.
_TOKENIZERS = {"zh": "zh", "yue": "zh"} | dict.fromkeys(("ja", "th", "lo", "km", "my", "bo"), "char")


def score_translations(triples: Sequence[tuple[str, str, str | None]]) -> dict[str, Any]:
    """From each utterance's reference, prediction and language."""
    from sacrebleu.metrics import BLEU, CHRF

    names = [_TOKENIZERS.get(str(language).split("-")[0], "13a") for _, _, language in triples]
    tokenizers = {name: BLEU(tokenize=name).tokenizer for name in set(names)}
    references, predictions = ([triple[side] or "" for triple in triples] for side in (0, 1))

    def split(texts: list[str]) -> list[str]:
        return [tokenizers[name](text) for name, text in zip(names, texts, strict=True)]

    bleu = BLEU(tokenize="none", force=True).corpus_score(split(predictions), [split(references)])
    return {
        "bleu": round(bleu.score, 4),
        "chrf": round(CHRF().corpus_score(predictions, [references]).score, 4),
        "bleu_tokenizer": "+".join(sorted(tokenizers)),
        "num_translations": len(triples),
    }
