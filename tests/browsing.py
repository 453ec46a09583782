"""Drives the writing page in the machine's own Chromium or Firefox, which reach nothing but loopback."""

import shutil

import pytest

playwright_api = pytest.importorskip("playwright.sync_api")
expect = playwright_api.expect
expect.set_options(timeout=30_000)

SCREENS = {
    "desktop": {"viewport": {"width": 1100, "height": 600}},
    "phone": {"viewport": {"width": 360, "height": 640}, "has_touch": True},
}
_CHROMIUM_OPTIONS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-smooth-scrolling",
    "--disable-gpu",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.update.auto": False,
    "app.normandy.enabled": False,
    "extensions.update.enabled": False,
    "toolkit.telemetry.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "general.smoothScroll": False,
}

_BOX = """async (start) => {
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve))); // the layout has then settled
  const range = new Range();
  range.setStart(mirror.firstChild, start);
  range.setEnd(mirror.firstChild, start + 1);
  return range.getBoundingClientRect().toJSON();
}"""
_HIGHLIGHTED = """(layer) => [...CSS.highlights.get(layer) ?? []].map(
  (range) => mirror.textContent.slice(range.startOffset, range.endOffset))"""


def start_browser(playwright, name, downloads):
    path = shutil.which(name) or shutil.which(f"{name}-esr")
    if path is None:
        pytest.skip(f"needs {name}")
    if name == "chromium":
        return playwright.chromium.launch(executable_path=path, args=_CHROMIUM_OPTIONS, downloads_path=downloads)
    # This channel speaks WebDriver BiDi, and so needs no patched build.
    return playwright.firefox.launch(
        channel="moz-firefox", executable_path=path, firefox_user_prefs=_FIREFOX_PREFERENCES, downloads_path=downloads
    )


def open_contexts(browser):
    """A context for each of the screens."""
    try:
        return {name: browser.new_context(**options) for name, options in SCREENS.items()}
    except playwright_api.Error as error:
        if "unknown command" in error.message:
            pytest.skip("this Playwright needs a command that this Firefox lacks; Playwright 1.64 drives Firefox 153")
        raise


class Tab:
    """The page, as a writer uses it."""

    def __init__(self, page, is_phone):
        self.page = page
        self.is_phone = is_phone
        self.can_tap = is_phone and page.context.browser.browser_type.name == "chromium"  # BiDi's tap sends no event
        self.story = page.locator("#text")
        self.status = page.locator("#status")
        self.menu = page.locator("#alternatives")
        self.keys = page.keyboard

    def wait_until_ready(self):
        expect(self.page.locator("#model")).not_to_have_text("launch")

    def reload(self):
        self.page.reload()
        self.wait_until_ready()

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def write(self, button="Continue"):
        self.press(button)
        self.wait_until_idle()

    def wait_until_idle(self):
        expect(self.page.locator("#stop")).to_have_attribute("aria-disabled", "true")

    def has_story(self, text):
        expect(self.story).to_have_value(text)

    def show_panel(self, name):
        toggle = self.page.get_by_role("button", name=name, exact=True)
        if self.is_phone and toggle.get_attribute("aria-expanded") == "false":
            toggle.click()

    def setting(self, label):
        self.show_panel("Settings")
        self.page.evaluate("document.querySelector('details').open = true")
        return self.page.get_by_label(label)

    def set(self, label, value):
        field = self.setting(label)
        field.clear()
        field.press_sequentially(value)  # over BiDi, `fill` leaves a number field empty

    def restore(self, attempt):
        self.show_panel("Attempts")
        self.page.locator("#attempts button", has_text=attempt).click()

    def highlighted(self, layer):
        return self.page.evaluate(_HIGHLIGHTED, layer)

    def point_at(self, offset):
        """Taps or hovers over a character, and returns its box."""
        box = self.page.evaluate(_BOX, offset)
        x = box["x"] + box["width"] / 2
        y = box["y"] + box["height"] / 2
        if not self.is_phone:
            self.page.mouse.move(x, y)
        elif self.can_tap:
            self.page.touchscreen.tap(x, y)
        else:
            self.page.mouse.click(x, y)
        expect(self.menu).to_be_visible()
        return box

    def is_on_screen(self, locator):
        box = locator.bounding_box()
        screen = self.page.viewport_size
        fits_across = 0 <= box["x"] <= screen["width"] - box["width"]
        return fits_across and 0 <= box["y"] <= screen["height"] - box["height"]
