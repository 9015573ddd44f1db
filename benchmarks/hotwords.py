"""Says what a list of hotwords does to the WER, to the terms that are spoken, and to the time.

    python -m benchmarks.hotwords MANIFEST TERMS... [--beam N] [--stream] [--rows holding|all]

The terms of the first file are the ones that are counted. `--rows holding` keeps the rows that have one.
"""

import argparse
import time
from pathlib import Path

import nemo_like
from benchmarks.machine import processor_name
from nemo_like.audio import SAMPLE_RATE
from nemo_like.data.cuts import text_of
from nemo_like.data.loading import load_audio
from nemo_like.data.sources import read_rows
from nemo_like.text.metrics import Utterance, read_terms, score, score_terms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("manifest")
    parser.add_argument("terms", nargs="+", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="en")
    parser.add_argument("--beam", type=int, default=1)
    parser.add_argument("--stream", action="store_true")
    parser.add_argument("--rows", choices=("holding", "all"), default="all")
    arguments = parser.parse_args()
    model, terms = nemo_like.load(arguments.model, device="cpu"), read_terms(arguments.terms[0])

    def utterance(row, prediction: str) -> Utterance:
        return Utterance(row.where, text_of(row.cut), prediction, arguments.language)

    rows = read_rows(arguments.manifest, with_text=True)
    if arguments.rows == "holding":
        rows = [row for row in rows if score_terms([utterance(row, "")], terms)["num_occurrences"]]
    clips = [load_audio(row.cut) for row in rows]
    print(f"{processor_name()}, {len(rows)} rows")
    for hotwords in ([], arguments.terms):
        options, start = {"language": arguments.language, "hotwords": hotwords}, time.process_time()
        if arguments.stream:
            texts = ["".join(model.stream(clip, SAMPLE_RATE, **options)) for clip in clips]
        else:
            texts = [one.text for one in model.transcribe(clips, SAMPLE_RATE, beam=arguments.beam, **options)]
        seconds, utterances = time.process_time() - start, list(map(utterance, rows, texts))
        found = score_terms(utterances, terms)
        print(
            f"{'with' if hotwords else 'without'} hotwords: WER {score(utterances, 'auto')['wer']:.2f}, "
            f"{found['num_occurrences'] - found['num_missed']} of {found['num_occurrences']} terms, "
            f"{found['num_false_alarms']} false alarms, {seconds:.1f} s of processor time"
        )


if __name__ == "__main__":
    main()
