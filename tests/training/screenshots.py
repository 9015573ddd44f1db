"""Draws a run's report.html again, and takes pictures of it in light and dark, wide and narrow.

    python -m tests.training.screenshots RUN FOLDER

RUN is not changed. docs/images/report.png is the overview.png of the run that `make demo` leaves.
"""

import argparse
import shutil
from pathlib import Path

from PIL import Image

from nemo_like.files import read_json
from nemo_like.training.report_page import write_page
from nemo_like.training.run_folder import RunFolder
from tests.viewer.browser import chromium

WIDE, NARROW, HEIGHT = 800, 380, 1_000


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    run, folder = RunFolder(arguments.run.resolve()), arguments.folder
    copy = RunFolder(folder / "pages" / run.path.name)
    copy.path.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(run.metrics, copy.metrics)
    write_page(read_json(run.report), copy)
    with chromium() as browser:
        for width in (NARROW, WIDE):
            for scheme in ("light", "dark"):
                page = browser.new_page(viewport={"width": width, "height": HEIGHT}, color_scheme=scheme)
                page.goto(copy.page.absolute().as_uri())
                page.screenshot(path=folder / f"{scheme}-{width}.png", full_page=True)
        # The top of the page in light, beside what follows it in dark.
        tops = [0, round(page.locator(".confusions").bounding_box()["y"]) - 20]
    overview = Image.new("RGB", (2 * WIDE, height := tops[1] + 10))
    for place, scheme in enumerate(("light", "dark")):
        with Image.open(folder / f"{scheme}-{WIDE}.png") as whole:
            overview.paste(whole.crop((0, tops[place], WIDE, tops[place] + height)), (place * WIDE, 0))
    overview.quantize(dither=Image.Dither.NONE).save(folder / "overview.png", optimize=True)


if __name__ == "__main__":
    main()
