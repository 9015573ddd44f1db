"""Works the page as a user does. Every wait is for something that the page shows."""

import io
import re
from contextlib import contextmanager

import soundfile
from playwright.sync_api import expect

TIMEOUT_MS = 90_000


class Driver:
    def __init__(self, page, url):
        self.page, self.url, self.foreign_requests = page, url, []
        page.on("request", self._note)
        self.position, self.panel = page.locator("#position"), page.locator("#panel")
        self.notices = page.locator("#dock .notices")
        self.editor = page.locator("#editor textarea")
        page.goto(url)
        self._wait_for_start()

    def _wait_for_start(self):
        expect(self.position).to_contain_text(re.compile(r"\d–\d|No rows|failed"))
        expect(self.page.get_by_label("Keys typed ahead")).to_be_hidden()

    def reload(self):
        self.page.reload()
        self._wait_for_start()

    def _note(self, request):
        if request.url.startswith("http") and not request.url.startswith(self.url.partition("?")[0]):
            self.foreign_requests.append(request.url)

    def wait_until_idle(self):
        self.page.wait_for_function("!viewer.isBusy")
        self.page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def start_again(self):
        """Back to the first page of Browse, which is much quicker than loading the page again."""
        self.page.unroute_all(behavior="wait")
        self.open_tab("Browse")
        self.press("Reset")
        self.wait_until_idle()
        expect(self.position).to_contain_text("Rows 1–")

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def double_click_slowly(self):
        """Where the mouse is. The answer to the first click is drawn before the second."""
        for count in (1, 2):
            self.wait_until_idle()
            self.page.mouse.down(click_count=count)
            self.page.mouse.up(click_count=count)
        self.wait_until_idle()

    def open_tab(self, name):
        self.page.get_by_role("tab", name=name).click()

    def enter(self, label, text):
        box = self.page.get_by_label(label, exact=True)
        box.fill(text)
        box.press("Enter")

    def choose(self, label, option):
        self.page.get_by_label(label, exact=True).click()
        self.page.get_by_role("option", name=option, exact=True).click()

    def rows(self, table="rows"):
        return self.page.locator(f"#{table} tr[data-row]")

    def expect_rows(self, numbers, table="rows"):
        expect(self.rows(table).locator("td:first-child")).to_have_text([f"{n:,}" for n in numbers])

    def select(self, place, number, table="rows"):
        """Clicks the row at `place` in the table, and waits for the panel to show the row `number`."""
        self.rows(table).nth(place).locator("td").first.click()
        self.expect_open(number)
        expect(self.panel.locator(".fields")).to_be_visible()

    def expect_open(self, number):
        expect(self.panel.locator("h2 > span")).to_have_text(f"Row {number:,}")

    def keys(self, *keys):
        """Presses each key, and types each text that is given in a list."""
        for key in keys:
            self.page.keyboard.type(*key) if isinstance(key, list) else self.page.keyboard.press(key)

    @contextmanager
    def stalled(self):
        """The slowest of links: no request gets through until the block ends."""
        held = []
        self.wait_until_idle()
        self.page.route("**/events", lambda route: held.append(route))
        yield
        self.page.route("**/events", lambda route: route.continue_())
        for route in held:
            route.abort()
        self.wait_until_idle()
        self.page.unroute_all(behavior="wait")

    def add_latency(self, milliseconds):
        """To each request from now on."""
        devtools = self.page.context.new_cdp_session(self.page)
        devtools.send("Network.enable")
        conditions = {"offline": False, "downloadThroughput": -1, "uploadThroughput": -1}
        devtools.send("Network.emulateNetworkConditions", conditions | {"latency": milliseconds})

    def sound(self, kind="segment"):
        """The samples and rate that the player was given, once the browser has read them."""
        player = self.panel.locator(f"audio.{kind}")
        expect(player).to_have_js_property("readyState", 4)
        content = self.page.request.get(player.evaluate("audio => audio.currentSrc")).body()
        return soundfile.read(io.BytesIO(content), dtype="float32")
