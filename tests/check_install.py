"""Installs the committed tree as a wheel and from git, and trains and transcribes in each fresh environment.

Run it with `make check-install`. It downloads every dependency twice, so it is not part of `make test`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd):
    return subprocess.run(
        list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def check(requirement, demo):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(sys.executable, "-m", "venv", "env", cwd=folder)
        run("env/bin/pip", "install", "--quiet", requirement, cwd=folder)
        settings = ["model.pretrained=openai/whisper-tiny", f"data.train={demo / 'test.jsonl'}", "out=run"]
        run("env/bin/nemo-like", "train", *settings, "trainer.max_steps=2", cwd=folder)
        assert json.loads((folder / "run/report.json").read_text())["steps"] == 2
        text = run("env/bin/nemo-like", "transcribe", "run", demo / "audio/test-02-cori.opus", cwd=folder)
        assert "before lunch" in text, text
    print(f"ok: {requirement}: {text.strip()}")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run("git", "clone", "--quiet", ROOT, "clone", cwd=folder)
        run(sys.executable, "-m", "build", "--outdir", "dist", "clone", cwd=folder)
        for requirement in (next(folder.glob("dist/*.whl")), f"git+{ROOT.as_uri()}"):
            check(requirement, folder / "clone/examples/demo")


if __name__ == "__main__":
    main()
