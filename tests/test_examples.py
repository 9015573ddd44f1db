import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import nemo_like
from tests.helpers import DEMO, ROOT, held_out_manifest, make_rows, read_jsonl, same_weights

EXAMPLES = ROOT / "examples"


def run(*command, cwd, **environment):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path} | environment
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_corpus_is_small_and_its_test_sentences_are_new():
    assert sum(path.stat().st_size for path in DEMO.rglob("*") if path.is_file()) <= 2_000_000
    texts = {}
    for split in ("train", "test"):
        texts[split] = {row["text"] for row in read_jsonl(DEMO / f"{split}.jsonl")}
        assert texts[split] == set((DEMO / f"{split}.txt").read_text().splitlines())
    assert not texts["train"] & texts["test"]


def test_the_hydra_script(tiny, manifest, tmp_path):
    (tmp_path / "terms.txt").write_text("go on")
    settings = [
        f"train.model.pretrained={tiny}",
        f"train.data.train={manifest}",
        f"train.data.test={held_out_manifest(tmp_path, 20)}",
        "train.trainer.max_epochs=1",
        "+train.recipe=plain",
    ]
    output = run(
        sys.executable, EXAMPLES / "hydra_script/finetune.py", *settings, "terms=terms.txt", cwd=tmp_path
    )
    assert "of 5 terms" in output and (tmp_path / "runs/hydra/report.json").exists()


def test_the_plain_lightning_script(tiny, manifest, tmp_path):
    options = ["--model", tiny, "--train", manifest, "--test", manifest, "--epochs", 1]
    assert "Test WER" in run(sys.executable, EXAMPLES / "plain_lightning.py", *options, cwd=tmp_path)
    assert nemo_like.load(tmp_path / "runs/lightning/model").prompt.languages[0] == "en"


def test_the_notebook_twice_in_one_kernel(tiny, manifest, tmp_path):
    notebook = nbformat.read(EXAMPLES / "notebook.ipynb", as_version=4)
    [parameters] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    parameters.source += f"\nMODEL, OUT, EPOCHS = {str(tiny)!r}, 'run', 1"
    parameters.source += f"\nTRAIN, TEST = {str(manifest)!r}, {str(held_out_manifest(tmp_path))!r}"
    code = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    another_run = [source.replace("'run'", "'other'") for source in code]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in code + code + another_run]
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.outputs)
    assert printed.count("Test WER:") == 3 and printed.count("already finished") == 1


def test_the_colab_notebook_from_a_folder_of_recordings_to_an_export(tiny, tmp_path):
    for row in make_rows(tmp_path / "my recordings", 8):
        (tmp_path / "my recordings" / row["audio_filepath"]).with_suffix(".txt").write_text(row["text"])
    notebook = nbformat.read(EXAMPLES / "colab.ipynb", as_version=4)
    [parameters] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    parameters.source += f"\nMODEL, RECORDINGS, OUT = {str(tiny)!r}, 'my recordings', 'tuned'"
    # A random model never ends a text, so it could label no replay.
    parameters.source += "\nSETTINGS = ['recipe=[lora,plain]', 'trainer.max_steps=2', 'data.language=en']"
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert "8 of 8 clips can be used" in printed and "faster_whisper" in printed
    assert (tmp_path / "tuned/run/report.json").exists() and any(tmp_path.glob("tuned/export/*/model.bin"))


@pytest.fixture
def unpacked_wheel(tmp_path):
    source = tmp_path / "source"
    for name in ("nemo_like", "conf"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source, cwd=tmp_path)
    with zipfile.ZipFile(next((tmp_path / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    return tmp_path / "site"


def test_a_wheel_holds_its_configs_and_trains(unpacked_wheel, tiny, manifest, tmp_path):
    """With this environment's dependencies. `make check-install` uses fresh ones."""
    program = (
        "import sys, nemo_like; from nemo_like.training.compose import conf_folder; "
        "nemo_like.train(sys.argv[1:]); print(conf_folder())"
    )
    settings = [f"model.pretrained={tiny}", f"data.train={manifest}", "trainer.max_steps=1", "out=run"]
    settings += ["recipe=plain"]
    output = run(sys.executable, "-c", program, *settings, cwd=tmp_path, PYTHONPATH=str(unpacked_wheel))
    assert output.splitlines()[-1] == str(unpacked_wheel / "nemo_like/conf")
    for folder in ("nemo_like/replay", "nemo_like/viewer/static"):
        files = [path.relative_to(ROOT) for path in (ROOT / folder).rglob("*")]
        assert files and all((unpacked_wheel / path).exists() for path in files)


def test_the_sweep(tiny, manifest, tmp_path):
    settings = [f"model.pretrained={tiny}", f"data.train={manifest}", "recipe=plain", "trainer.max_steps=3"]
    table = run(EXAMPLES / "sweep.sh", *settings, "optim.lr_scale=1", "validation.metric=loss", cwd=tmp_path)
    ranked = re.findall(r"([\d.]+) +runs/sweep/(\d) scheduler=(\w+)", table)
    assert sorted(row[1:] for row in ranked) == [("0", "linear"), ("1", "cosine")]
    assert float(ranked[0][0]) <= float(ranked[1][0])
    for job in "01":
        model = nemo_like.load(tmp_path / "runs/sweep" / job / "checkpoints/last.ckpt")
        assert not same_weights(model, nemo_like.load(tiny))
