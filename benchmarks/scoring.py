"""Times the scoring of one long reference at two lengths, and checks its word errors against the exact count.

python benchmarks/scoring.py MANIFEST [--words 10000 100000] [--normalizer auto]

The reference is the manifest's sentences, drawn at random. The predictions are damaged copies of it.
"""

import argparse
import json
import random
import time
from pathlib import Path

from rapidfuzz.distance import Levenshtein

from nemo_like.text.metrics import Utterance, score, score_terms, words_of


def misheard(words: list[str], share: float, generator: random.Random) -> list[str]:
    written = []
    for word in words:
        other = generator.choice(words)
        written += generator.choice([[other], [], [word, other]]) if generator.random() < share else [word]
    return written


def predictions(words: list[str], generator: random.Random) -> dict[str, list[str]]:
    good, third = misheard(words, 0.1, generator), len(words) // 3
    return {
        "10% wrong": good,
        "50% wrong": misheard(words, 0.5, generator),
        "a tenth left out": good[:third] + good[third + len(words) // 10 :],
        "a tenth moved": good[:third] + good[third + len(words) // 10 :] + good[third:][: len(words) // 10],
        "unrelated": generator.sample(words, len(words)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--words", type=int, nargs=2, default=[10_000, 100_000])
    parser.add_argument("--normalizer", default="auto")
    arguments = parser.parse_args()
    sentences = [json.loads(line)["text"] for line in arguments.manifest.read_text().splitlines()]
    score([Utterance("", "1 a", "one b", "en")], arguments.normalizer)  # Loads the normaliser.

    seconds: dict[str, list[float]] = {}
    for length in arguments.words:
        generator = random.Random(0)
        words = " ".join(generator.choices(sentences, k=length)).split()[:length]
        terms = generator.sample(words, 100)
        for name, written in predictions(words, generator).items():
            utterance = Utterance("", " ".join(words), " ".join(written), "en")
            started = time.process_time()
            scores = score([utterance], arguments.normalizer, always_raw=True)
            score_terms([utterance], terms)
            seconds.setdefault(name, []).append(time.process_time() - started)
            found = scores["substitutions"] + scores["deletions"] + scores["insertions"]
            exact = Levenshtein.distance(*words_of(utterance, arguments.normalizer))
            print(f"{length:,} words, {name}: {seconds[name][-1]:.2f} s, {found:,} errors (exact: {exact:,})")
    for name, (short, long) in seconds.items():
        print(f"{name}: {long / short:.1f} times as long")


if __name__ == "__main__":
    main()
