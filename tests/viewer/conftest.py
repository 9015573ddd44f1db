import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.helpers import write_rows
from tests.viewer.browser import LAPTOP, MISSING, chromium
from tests.viewer.corpora import dataset_of, write_corpus
from tests.viewer.driver import TIMEOUT_MS, Driver


@pytest.fixture(scope="module", autouse=True)
def own_edits_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("NEMO_LIKE_VIEWER_PASSWORD", raising=False)
        yield


# Not for the session: while Playwright's event loop runs, no other test can start its own.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        if browser is None:
            (pytest.fail if os.environ.get("NEMO_LIKE_REQUIRE_BROWSER") else pytest.skip)(MISSING)
        expect.set_options(timeout=TIMEOUT_MS)
        with browser.new_context(viewport=LAPTOP) as context:
            context.set_default_timeout(TIMEOUT_MS)
            yield context


@pytest.fixture
def visit(browser):
    """Opens a browser tab on a viewer. The test fails if a page asks another host for anything."""
    drivers = []
    # Or it would open where an earlier test left off.
    shutil.rmtree(Path(os.environ["XDG_DATA_HOME"], "nemo_like", "bookmarks"), ignore_errors=True)

    def open_tab(viewer):
        drivers.append(Driver(browser.new_page(), viewer.url))
        return drivers[-1]

    yield open_tab
    for driver in drivers:
        driver.page.close()
    assert [url for driver in drivers for url in driver.foreign_requests] == []


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus")
    rows = write_corpus(folder)[1]
    for index in range(3):
        write_rows(folder / f"part_{index}.jsonl", rows[15 * index :][:15])
    return dataset_of(folder / "part_{0..2}.jsonl")


@pytest.fixture(scope="module")
def shared_tab(browser, viewer):
    driver = Driver(browser.new_page(), viewer.url)
    yield driver
    driver.page.close()


@pytest.fixture
def tab(shared_tab):
    """One browser tab on the module's `viewer`, for the tests that leave its source and page size alone."""
    shared_tab.start_again()
    yield shared_tab
    assert shared_tab.foreign_requests == []
