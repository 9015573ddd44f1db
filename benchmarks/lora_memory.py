"""Peak memory of a short run with adapters, beside the same run training every weight.

python benchmarks/lora_memory.py DATA [MODEL]
"""

import csv
import subprocess
import sys
import tempfile
from pathlib import Path

from machine import processor_name

RUNS = {
    "Every weight": ["recipe=plain"],
    "recipe=lora": ["recipe=[lora,plain]"],
    "recipe=lora, checkpointing": ["recipe=[lora,plain]", "model.activation_checkpointing=true"],
}


def peak_gb(folder: Path, data: str, model: str, settings: list[str]) -> float:
    """Up to the end of the third step, the starting model's validation included."""
    common = [f"model.pretrained={model}", f"data.train={data}", f"data.val={folder / 'val.jsonl'}"]
    short = ["trainer.max_steps=3", "model.decode_window=full", f"out={folder / 'run'}"]
    command = [sys.executable, "-m", "nemo_like", "train", *common, *short, *settings]
    subprocess.run(command, check=True, capture_output=True)
    with (folder / "run/metrics.csv").open() as file:
        return max(float(row["peak_memory_gb"] or 0) for row in csv.DictReader(file))


def main(data: str, model: str = "openai/whisper-small") -> None:
    from nemo_like.data.index import portable_line
    from nemo_like.data.sources import iter_rows

    first = portable_line(next(iter_rows(data, with_text=True)))
    print(f"{model} on {processor_name()}")
    peaks = []
    for name, settings in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            (Path(folder) / "val.jsonl").write_text(f"{first}\n", encoding="utf-8")
            peaks.append(peak_gb(Path(folder), data, model, settings))
        print(f"{name:26}{peaks[-1]:6.2f} GB  {peaks[-1] / peaks[0]:.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
