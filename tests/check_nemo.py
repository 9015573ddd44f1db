"""Checks that real NeMo restores our exports and gives our text. Run it with `make check-nemo`.

NeMo pins another Lightning, so this file runs twice: here to train and export, then in NeMo's environment.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def prepare(references, folder):
    import nemo_like
    from nemo_like.export.nemo import Nemo

    small = ["model=canary_tiny", "model.encoder.num_layers=1", "model.decoder.num_layers=1"]
    runs = {"scratch": ("flash", [*small, "trainer.max_steps=150"])}
    for name in ("flash", "v1", "v2"):
        runs[name] = (name, [f"model.pretrained={references / name / 'model.nemo'}", "trainer.max_steps=5"])
    runs["added"] = ("flash", [*runs["flash"][1], "model.add_languages=[tw]"])
    cases = []
    for name, (data, settings) in runs.items():
        manifest = references / data / "manifest.jsonl"
        train = [manifest, {"path": manifest, "language": "tw"}] if name == "added" else manifest
        nemo_like.train(settings, data={"train": train, "val": manifest}, out=folder / name)
        model = nemo_like.load(folder / name / "checkpoints/last.ckpt")
        archive = nemo_like.export(model, folder / f"{name}.nemo", to="nemo", check=False, quiet=True)
        # The lines that `export` prints, and runs where NeMo is installed beside it.
        runtime, rows = Nemo(model), nemo_like.transcribe(model, manifest, precision="fp32")
        for row in rows:
            slots = {key: row[key] for key in ("source_lang", "target_lang", "pnc")}
            row["call"] = runtime.greedy_call(model.prompt.resolve(slots))
        setup = runtime.setup(str(archive), "cpu")
        cases.append({"archive": str(archive), "setup": setup, "folder": str(manifest.parent), "rows": rows})
    (folder / "cases.json").write_text(json.dumps(cases))


def compare(folder):
    import soundfile

    failures = 0
    for case in json.loads((folder / "cases.json").read_text()):
        names = {}
        exec(case["setup"], names)
        for row in case["rows"]:
            names["audio"], _ = soundfile.read(f"{case['folder']}/{row['audio_filepath']}", dtype="float32")
            exec(row["call"], names)
            same = names["text"].strip() == row["pred_text"] != ""
            failures += not same
            verdict = "same" if same else f"DIFFERS from {row['pred_text']!r}"
            print(f"{Path(case['archive']).name}: {names['text']!r}: {verdict}")
    return int(failures > 0)


def main():
    if sys.argv[1] == "--compare":
        return compare(Path(sys.argv[2]))
    if "NEMO_LIKE_TEST_DATA" not in os.environ:
        return "Set NEMO_LIKE_TEST_DATA to a folder with NeMo's reference checkpoints (docs/development.md)."
    with tempfile.TemporaryDirectory() as name:
        prepare(Path(os.environ["NEMO_LIKE_TEST_DATA"]).resolve() / "canary", Path(name))
        return subprocess.run([sys.argv[1], __file__, "--compare", name]).returncode


if __name__ == "__main__":
    sys.exit(main())
