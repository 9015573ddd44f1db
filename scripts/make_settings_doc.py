"""Writes docs/settings.md from the settings' dataclasses and the files in conf/. Run `make settings-doc`."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any

import yaml

from nemo_like.schema import Section, info_of
from nemo_like.training import config
from nemo_like.training.compose import conf_folder, flatten

PAGE = Path(__file__).resolve().parents[1] / "docs/settings.md"

_SECTIONS = (
    "data",
    "model",
    "optim",
    "scheduler",
    "trainer",
    "validation",
    "checkpoint",
    "logger",
    "teacher",
)
_INTRODUCTION = """\
<!-- `make settings-doc` writes this page from the settings' dataclasses and conf/. Change those instead. -->
# Settings

These are all the settings of `nemo-like train`. Give them as Hydra overrides, or in a YAML file with
`--config FILE`.

```sh
nemo-like train --cfg job recipe=lora optim.lr=1e-4    # prints the settings, and trains nothing
```

A key such as `optim.lr` sets one value. A group such as `optim=sgd` or `recipe=lora` chooses a file in
[conf/](../conf), which sets several. Overrides outrank `--config` files, later files outrank earlier ones,
and all of them outrank the groups. An unknown key is an error. Paths need no quoting for Hydra, except
inside a list.

A default that is given in words is `null`, which the run works out from the model, the data or the hardware.
The last column says what a [resumed run](resuming.md) does with the setting:

| On resume | Meaning |
| --- | --- |
| fixed | It decides what is learnt. The run keeps it and refuses another value, though its length may grow. |
| kept | The run keeps it, and a command may change it. A path must lead to the same content. |
| free | It says where or how fast the run goes. The run does not keep it, so each command gives it anew. |
"""


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def written(value: Any) -> str:
    """A value as an override has it."""
    if isinstance(value, list):
        return f"[{','.join(map(written, value))}]"
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) and value else json.dumps(value)


def setting_row(key: str, value: Any, entry: Field[Any]) -> list[str]:
    info = info_of(entry)
    default = info.null or ("none" if value in (None, [], {}) else f"`{written(value)}`")
    if info.is_number:
        allowed = re.sub(r"a (whole )?number (from |of )?", "", info.describe_allowed())
    else:
        allowed = ", ".join(f"`{choice}`" for choice in info.choices)
    if key.endswith(".options") or value == {}:
        key = key.removesuffix(".options") + ".*"
    return [f"`{key}`", default, info.help, allowed, info.on_resume]


def settings_table(settings: Iterable[tuple[str, Any, Field[Any]]]) -> str:
    return table(
        ("Key", "Default", "Meaning", "Values", "On resume"), itertools.starmap(setting_row, settings)
    )


def group_table(group: str) -> str:
    """The options of a config group. A file's opening comment says what it is for."""
    defaults = yaml.safe_load((conf_folder() / "config.yaml").read_text())["defaults"]
    rows = []
    for path in sorted((conf_folder() / group).glob("*.yaml")):
        text = path.read_text()
        comment = itertools.takewhile(lambda line: line.startswith("#"), text.splitlines())
        purpose = " ".join(line.lstrip("# ") for line in comment if "@package" not in line)
        values = yaml.safe_load(text) or {}
        parents = [f"all that `{name}` does" for name in values.pop("defaults", ()) if name != "_self_"]
        own = [f"`{key}={written(value)}`" for key, value in flatten(values)]
        option = f"`{group}={path.stem}`" + " (default)" * ({group: path.stem} in defaults)
        rows.append([option, purpose, ", ".join(parents + own)])
    return table(("Option", "Purpose", "It sets" if group == "recipe" else f"It sets, under `{group}`"), rows)


def trainer_tables(settings: config.Settings) -> Iterator[str]:
    special: tuple[Section, ...] = (config.TrainerSettings(), config.OptionalTrainerSettings())
    others = [row for row in settings.walk() if row[0] == "trainer"]
    yield settings_table(itertools.chain(*(section.walk() for section in special), others))
    yield "A run cannot honour these arguments, and refuses them:\n"
    refused = itertools.groupby(config.REFUSED_TRAINER_KEYS.items(), key=lambda item: item[1])
    rows = (
        [
            ", ".join(f"`trainer.{key}`" for key, _ in items),
            re.sub(r"\S+[.=]\S*[\w*]|\bout\b", r"`\g<0>`", why),
        ]
        for why, items in refused
    )
    yield table(("Key", "Instead"), rows)


def blocks() -> Iterator[str]:
    settings = config.Settings()
    yield _INTRODUCTION
    yield "## The run\n"
    by_key = {row[0]: row for row in settings.walk()}
    yield settings_table(by_key[key] for key in ("out", "seed", "module", "callbacks"))
    yield "## recipe\n"
    yield "[Recipes](recipes.md) combine in any order, as in `'recipe=[lora,plain]'`. The default is none.\n"
    yield group_table("recipe")
    for name in _SECTIONS:
        section = config.TrainerSettings() if name == "trainer" else getattr(settings, name)
        yield f"## {name}\n"
        yield f"{section.__doc__}\n"
        if len(list((conf_folder() / name).glob("*.yaml"))) > 1:
            yield group_table(name)
        yield from trainer_tables(settings) if name == "trainer" else [settings_table(section.walk())]
    yield "## In Python\n"
    sections = (config.ModelSettings, config.OptimSettings, config.ValidationSettings)
    keywords = [f"`{name}`" for section in sections for name in config.module_keywords(section)]
    yield "The [Lightning classes](python.md) take these settings as keywords, without their section.\n"
    yield table(
        ("Class", "Keywords"),
        [
            (
                "`SpeechDataModule`",
                "The `data.*` settings, and `seed`. `general` and `probe_memory` are for a run.",
            ),
            (
                "`SpeechModule`",
                f"{', '.join(keywords)}, `optimizer` (a class or a partial) and `scheduler` (a name, a class "
                'or a partial). `lora` and `spec_augment` are mappings, such as `{"rank": 16}`.',
            ),
        ],
    )


def render() -> str:
    return "\n".join(blocks())


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
