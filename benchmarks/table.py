"""The stored results of `make bench`, and the table that is made of them."""

import json
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

from nemo_like.files import read_json, read_text, require_version, write_lines

FORMAT_VERSION = 1
# A peer within so many points of our WER counts as being as accurate.
_AS_ACCURATE = 1.0
START, END = "<!-- make bench writes from here -->", "<!-- to here -->"
_HEADER = (
    "Work",
    "Beside",
    "Ratio",
    "Target",
    "Our seconds",
    "Its seconds",
    "WER: ours / its / fp32",
    "Peak MB",
)

# By comparison: its rows, each contender's figures, and the machine.
Results = dict[str, dict[str, Any]]


def read_results(path: Path) -> Results:
    if not path.exists():
        return {}
    stored = read_json(path)
    require_version(stored, FORMAT_VERSION, path)
    return stored["comparisons"]


def write_results(path: Path, results: Results) -> None:
    write_lines(path, [json.dumps({"format_version": FORMAT_VERSION, "comparisons": results}, indent=1)])


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:.1f}" if value >= 9.995 else f"{value:.2f}"


def _with_range(middle: float, values: list[float], unit: str = "") -> str:
    spread = f" ({_figure(min(values))}–{_figure(max(values))})" if len(values) > 1 else ""
    return f"{_figure(middle)}{unit}{spread}"


def _extrapolated(peer: dict[str, Any], amount: int | None) -> dict[str, Any]:
    if amount is None or peer["amount"] in (None, amount):
        return peer
    seconds = [value * amount / peer["amount"] for value in peer["seconds"]]
    return peer | {"seconds": seconds, "note": f"extrapolated from {peer['amount']} of {amount} clips"}


def _is_worse(peer: dict[str, Any], ours: dict[str, Any]) -> bool:
    return None not in (peer["wer"], ours["wer"]) and peer["wer"] > ours["wer"] + _AS_ACCURATE


def _cells(row: dict[str, Any], contenders: dict[str, Any]) -> list[str]:
    ours = contenders[row["ours"]]
    peers = {name: _extrapolated(contenders[name], ours["amount"]) for name in row["peers"]}
    peer, theirs = min(peers.items(), key=lambda item: (_is_worse(item[1], ours), median(item[1]["seconds"])))
    pair = ours, theirs
    rates = [ours["wer"], theirs["wer"], *([contenders[row["fp32"]]["wer"]] if row["fp32"] else [])]
    ratio = median(theirs["seconds"]) / median(ours["seconds"])
    ratios = [their / our for our, their in zip(cycle(ours["seconds"]), theirs["seconds"])]
    return [
        row["work"] + (f" ({ours['note']})" if ours["note"] else ""),
        peer + (f" ({theirs['note']})" if theirs["note"] else ""),
        _with_range(ratio, ratios, "x"),
        f"{row['target']:g}x" + ("" if ratio >= row["target"] else ", **missed**"),
        *(_with_range(median(side["seconds"]), side["seconds"]) for side in pair),
        "" if None in rates else " / ".join(f"{rate:.2f}" for rate in rates),
        " / ".join(f"{side['megabytes']:,.0f}" for side in pair),
    ]


def _line(cells: Any) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def render(results: Results) -> list[str]:
    """If the rows were not all measured alike, each gets the number of its machine's line."""
    versions: dict[str, dict[str, str]] = {}
    marks, lines = [], []
    for result in results.values():
        machine, own = f"{result['processor']}, threads: {result['threads']}", result["versions"].items()
        while any(versions.get(machine, {}).get(name, version) != version for name, version in own):
            machine += " "
        versions.setdefault(machine, {}).update(own)
        marks.append(list(versions).index(machine) + 1)
    for mark, result in zip(marks, results.values(), strict=True):
        for row in result["rows"]:
            work, *others = _cells(row, result["contenders"])
            lines.append(_line([work + (f" [{mark}]" if len(versions) > 1 else ""), *others]))
    lines = [_line(_HEADER), _line(["---"] * len(_HEADER)), *lines]
    for mark, (machine, found) in enumerate(versions.items(), start=1):
        listed = "".join(f"; {name} {version}" for name, version in sorted(found.items()))
        lines += ["", (f"[{mark}] " if len(versions) > 1 else "") + f"{machine.rstrip()}{listed}."]
    return lines


def write_table(page: Path, results: Results) -> None:
    before, _, rest = (read_text(page) if page.exists() else "").partition(START)
    after = rest.partition(END)[2].rstrip("\n")
    write_lines(page, [before + START, *render(results), "", END + after])
