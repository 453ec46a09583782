"""The writing page, in real browsers."""

import json
import math
import re
import time

import pytest

from tests.browsing import SCREENS, Tab, expect, open_contexts, playwright_api, start_browser
from tests.relay import HANG_UP, KEY, choice, relaying
from tests.serving import serving

on_both_screens = pytest.mark.parametrize("screen", SCREENS)
CONTEXT = 96  # the tiny model's
LONG_STORY = "A line of the story, long enough to wrap on a phone’s narrow screen.\n" * 60 + "Then"
QUOTE = "bytes:\\xe2\\x80"
FILL_STORAGE = """(spare) => {
  let filler = "";
  for (let size = 2 ** 23; size >= 1; size /= 2) {
    try {
      localStorage.setItem("filler", filler + "x".repeat(size));
      filler += "x".repeat(size);
    } catch {}
  }
  localStorage.setItem("filler", filler.slice(spare));
}"""
DISTANCE_TO_END = "scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight"
WARNS_ON_LEAVING = "!dispatchEvent(new Event('beforeunload', {cancelable: true}))"


@pytest.fixture(scope="module")
def server(tiny):
    with serving(tiny, "--api-key", KEY) as server:
        yield server


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def contexts(request, downloads):
    with playwright_api.sync_playwright() as playwright:
        browser = start_browser(playwright, request.param, downloads)
        yield open_contexts(browser)
        browser.close()


@pytest.fixture
def screen():
    return "desktop"


@pytest.fixture
def relay(server):
    with relaying(server) as relay:
        yield relay


@pytest.fixture
def open_tab(contexts, screen, relay):
    """Opens the page. No script may fail, and nothing may be fetched from elsewhere."""
    pages = []
    errors = []
    requested = []

    def open_tab(first_script=None, *, waits=True):
        page = contexts[screen].new_page()
        pages.append(page)
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("request", lambda request: requested.append(request.url))
        if first_script:
            page.add_init_script(first_script)
        page.goto(relay.url)
        tab = Tab(page, screen == "phone")
        if waits:
            tab.wait_until_ready()
        return tab

    yield open_tab
    for page in pages:
        page.close()
    assert not errors
    assert all(url.removeprefix("blob:").startswith(relay.url) for url in requested)


@pytest.fixture
def tab(open_tab):
    return open_tab()


def stories_in(tab):
    values = tab.page.evaluate(
        "Object.keys(localStorage).filter(key => /story/.test(key)).map(key => localStorage[key])"
    )
    return sorted(json.loads(value)["text"] for value in values)


def texts_in(folder):
    finished = [path for path in folder.iterdir() if path.suffix not in (".crdownload", ".part")]
    return [path.read_text("utf-8") for path in finished]


def test_its_files_need_no_key_and_allow_nothing_from_outside(server):
    connection = server.send("/")
    response = connection.getresponse()
    assert response.status == 200
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    assert "unsafe" not in response.headers["Content-Security-Policy"]
    connection.close()
    assert server.call("/page/main.js")[0] == 200
    for path in ["/page/absent.js", "/page/..%2Fapp.py"]:
        assert server.call(path, Authorization=f"Bearer {KEY}")[0] == 404


def test_it_writes_what_the_model_does_and_shows_its_probability(tab, model):
    prompt = "<img src=x onerror=alert(1)>"
    (expected,) = model.generate(prompt, max_new_tokens=40, temperature=1, top_p=0.95, seed=3, logprobs=True)
    writable = re.sub("[\ufffd\0-\x08\x0b-\x1f\x7f-\x9f]", "", expected.text)
    assert writable not in ("", expected.text)  # a random model writes broken characters
    tab.story.fill(prompt)
    for label, value in [("Length", "40"), ("Temperature", "1"), ("Seed", "3")]:
        tab.set(label, value)
    tab.write()
    tab.has_story(prompt + writable)
    assert tab.highlighted("model") == [writable]
    assert tab.page.locator("img").count() == 0

    openings = ["a", "b", "c", "d"]
    results = model.generate(openings, max_new_tokens=1, temperature=0, logprobs=True)
    opening, greedy = next(pair for pair in zip(openings, results, strict=True) if pair[1].text.isalpha())
    tab.story.fill(opening)
    tab.set("Temperature", "0")
    tab.write()
    tab.point_at(len(opening))
    expect(tab.menu.locator("[aria-checked=true]")).to_contain_text(f"{greedy.text} {math.exp(greedy.logprobs[0]):.1%}")
    tab.write("Retry")
    expect(tab.status).to_contain_text("the same as before")


@on_both_screens
def test_undo_retry_attempts_and_settings_outlast_a_reload(tab, relay):
    tab.story.fill("Once")
    tab.set("Temperature", "0.5")
    relay.will_write(" upon", " a time")
    tab.write()
    relay.will_write(" more")
    tab.write("Retry")
    tab.reload()
    tab.has_story("Once more")
    assert tab.highlighted("model") == [" more"]
    expect(tab.setting("Temperature")).to_have_value("0.5")
    assert relay.completions[0]["prompt"] == relay.completions[1]["prompt"]
    for button, text in [("Undo", "Once upon a time"), ("Undo", "Once"), ("Redo", "Once upon a time")]:
        tab.press(button)
        tab.has_story(text)

    tab.story.focus()
    tab.keys.press("Control+Home")
    tab.keys.type("So: ")
    tab.restore("Attempt 2")
    tab.has_story("So: Once more")  # the edit above the attempt stays
    assert tab.is_on_screen(tab.page.locator("#redo"))
    assert tab.page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_ctrl_z_takes_back_one_thing_at_a_time(tab, relay):
    tab.story.fill("An old draft")
    tab.keys.press("Control+a")
    tab.keys.press("Delete")
    tab.keys.insert_text("New")
    relay.will_write(" words", " came")
    tab.keys.press("Control+Enter")
    tab.has_story("New words came")
    tab.wait_until_idle()
    tab.keys.press("Backspace")
    assert tab.highlighted("model") == [" words"]
    for text in ["New words came", "New", "", "An old draft"]:
        tab.keys.press("Control+z")
        tab.has_story(text)
    for key, text in [("Control+Shift+z", ""), ("Control+y", "New")]:
        tab.keys.press(key)
        tab.has_story(text)
    tab.page.evaluate("document.execCommand('undo')")  # the browser's own, as from its menu
    assert tab.story.input_value() in ("", "New")


def test_the_story_has_first_claim_on_the_context(tab, relay, model):
    tokenizer = model.vocabulary.tokenizer
    tab.set("Length", "5000")
    tab.story.fill("the thin ")
    relay.will_write(" end")
    tab.write()
    tab.has_story("the thin end")
    opening = tokenizer.encode("the thin").ids
    assert relay.completions[0]["prompt"] == opening
    assert relay.completions[0]["max_tokens"] == CONTEXT - len(opening)
    expect(tab.status).to_contain_text("The space at the end was dropped")
    expect(tab.status).to_contain_text(f"room for {CONTEXT - len(opening)} tokens")

    for story in [LONG_STORY, "灯😀" * 40]:
        tab.story.fill(story)
        expect(tab.page.locator("#size")).to_have_text(re.compile(f"^{len(story.split())} word"))
        expect(tab.page.locator("#unseen")).to_contain_text("cannot see the first")
        (unseen,) = tab.highlighted("unseen")
        tab.write()
        expect(tab.status).not_to_have_class("error")
        sent = relay.completions[-1]
        assert unseen + tokenizer.decode(sent["prompt"]) == story
        assert len(sent["prompt"]) + sent["max_tokens"] == CONTEXT
        assert CONTEXT * 3 / 4 < len(sent["prompt"]) <= CONTEXT * 7 / 8


@on_both_screens
def test_alternatives_lie_beside_their_word_and_lead_on(tab, relay):
    tab.story.fill(LONG_STORY)
    relay.will_write(" she", " left", " home")
    tab.write()
    tab.story.focus()
    tab.keys.insert_text(", me")  # which adds no line
    expect(tab.page.locator("#unseen")).to_be_visible()
    assert tab.page.evaluate("text.scrollHeight === text.clientHeight")  # the mirror wraps as the text does
    tab.story.blur()
    word = tab.point_at(len(LONG_STORY + " she l"))
    if tab.can_tap:
        expect(tab.story).not_to_be_focused()  # or a keyboard would cover the menu
    assert tab.page.evaluate(DISTANCE_TO_END) < 2  # though the notes under the story have grown
    menu = tab.menu.bounding_box()
    assert tab.is_on_screen(tab.menu)
    assert min(abs(menu["y"] - word["bottom"]), abs(menu["y"] + menu["height"] - word["top"])) < 10
    assert menu["x"] <= word["x"] <= menu["x"] + menu["width"]

    relay.will_write(" way")
    tab.menu.get_by_text("other").click()
    tab.has_story(LONG_STORY + " she other way")
    tab.wait_until_idle()
    relay.will_write(" road")
    tab.write("Retry")
    tab.has_story(LONG_STORY + " she other road")
    tab.restore("with your edits")
    tab.has_story(LONG_STORY + " she left home, me")


def test_a_character_of_several_tokens_is_shown_whole_or_not_at_all(tab, relay):
    apostrophe = choice("’", (QUOTE, 0.2, {" is": 0.5, "bytes:\\xc3": 0.1}), ("bytes:\\x99", 0.9, {"bytes:\\x9d": 0.1}))
    relay.stream(apostrophe, choice("s"), choice(" \ufffd", ("bytes:\\x20\\xe2\\x80", 0.5, {})), "[DONE]")
    tab.story.fill("It")
    tab.write()
    tab.has_story("It’s ")
    tab.keys.press("Control+Home")
    for key in ["ArrowRight", "ArrowRight", "Alt+Enter"]:
        tab.keys.press(key)
    expect(tab.menu.locator("> *")).to_have_text(["is 50.0%", "’ 18.0%", "” 2.0%", "anything else 30.0%"])
    relay.will_write(" late")
    tab.keys.press("ArrowUp")
    tab.keys.press("Enter")
    tab.has_story("It is late")
    expect(tab.story).to_be_focused()


@on_both_screens
def test_streaming_leaves_the_view_and_the_status_alone(tab, relay):
    tab.story.fill(LONG_STORY)
    stream = relay.stream(choice("\n\n\none"))
    tab.press("Continue")
    tab.has_story(LONG_STORY + "\n\n\none")
    assert tab.page.evaluate(DISTANCE_TO_END) < 2
    tab.page.evaluate("scroller.scrollTop = 100")
    stream.put(choice("\n\n\ntwo"))
    tab.has_story(LONG_STORY + "\n\n\none\n\n\ntwo")
    assert tab.page.evaluate("scroller.scrollTop") == 100
    expect(tab.status).to_have_text("Writing…")
    expect(tab.page.locator("#spoken")).to_be_empty()

    tab.story.focus()
    tab.keys.type("!")  # typing stops the model
    stream.put(choice(" late"))
    expect(tab.status).to_have_text("Stopped.")
    expect(tab.page.locator("#spoken")).to_have_text("one two")
    tab.has_story(LONG_STORY + "\n\n\none\n\n\ntwo!")


def test_keys_and_mistakes_in_the_settings(tab, relay):
    relay.stream(choice("Some"), choice(" words"))
    tab.press("Continue")
    tab.has_story("Some words")
    tab.keys.press("Escape")
    expect(tab.status).to_have_text("Stopped.")
    tab.keys.press("Tab")
    expect(tab.page.locator("#continue")).to_be_focused()

    tab.set("Top-p", "7")
    tab.keys.press("Enter")
    expect(tab.status).to_have_text("Stopped.")
    tab.write()
    expect(tab.status).to_have_text("Top-p must be a number from 0 to 1.")
    expect(tab.setting("Top-p")).to_be_focused()
    assert len(relay.completions) == 1

    tab.set("Top-p", "")
    tab.set("Top-k", "1" + "0" * 15)  # which only the server refuses
    tab.write("Retry")
    expect(tab.status).to_contain_text("Nothing was written. Top-k")
    assert "top_p" not in relay.completions[-1]
    tab.has_story("Some words")


def test_a_server_that_loads_dies_and_comes_back(open_tab, relay):
    relay.refusal = (503, "the model is loading.")
    tab = open_tab(waits=False)
    banner = tab.page.locator("#connection")
    expect(banner).to_contain_text("loading")
    tab.story.fill("It")
    relay.refusal = None
    stream = relay.stream(choice(" began"))
    tab.press("Continue")
    tab.has_story("It began")
    relay.is_down = True
    stream.put(HANG_UP)
    expect(banner).to_contain_text("cannot be reached")
    expect(tab.status).to_have_text("Cut short. What had arrived is kept.")
    tab.write("Retry")
    tab.has_story("It began")
    relay.is_down = False
    expect(banner).to_be_hidden()
    expect(tab.status).to_have_text("The server is ready.")

    relay.stream(choice(" well"), {"error": {"message": "the logits are not finite."}}, HANG_UP)
    tab.write()
    expect(tab.status).to_have_text("Cut short. What had arrived is kept. The logits are not finite.")
    relay.stream(choice(" and"))
    tab.press("Continue")
    tab.has_story("It began well and")
    tab.reload()  # in mid-stream
    tab.has_story("It began well and")


@pytest.mark.parametrize("screen", ["phone"])
def test_the_key_is_asked_for_in_view_and_a_wrong_one_is_named(open_tab, relay):
    relay.adds_key = False
    tab = open_tab(waits=False)
    form = tab.page.locator("#key-form")
    expect(form).to_contain_text("This server needs a key")
    assert tab.is_on_screen(form)
    expect(tab.page.locator("#key")).to_be_focused()
    tab.keys.insert_text("not’it")
    tab.keys.press("Enter")
    expect(form).to_contain_text("That key is not right")
    tab.keys.insert_text(KEY)
    tab.keys.press("Enter")
    expect(form).to_be_hidden()
    tab.reload()
    expect(form).to_be_hidden()
    assert KEY not in tab.page.evaluate("JSON.stringify(localStorage)")


def test_two_tabs_follow_each_other_and_keep_both_sides_of_a_conflict(tab, open_tab, relay):
    tab.story.fill("One")
    assert not tab.page.evaluate(WARNS_ON_LEAVING)
    other = open_tab()
    other.has_story("One")
    other.story.fill("One, two")
    tab.has_story("One, two")

    stream = relay.stream()
    tab.press("Continue")
    other.story.fill("One, two, mine")
    expect(tab.status).to_contain_text("Both versions are kept")
    stream.put(choice(", three"))
    tab.has_story("One, two, three")
    tab.reload()
    other.reload()
    tab.has_story("One, two, three")
    other.has_story("One, two, mine")

    tab.story.fill("Saved here")
    assert not tab.page.evaluate(WARNS_ON_LEAVING)
    name = "launch.story." + tab.page.evaluate("location.hash.slice(1)")
    at_the_same_moment = json.dumps({"text": "Saved there", "revision": "new", "parent": "stale"})
    other.page.evaluate("([name, value]) => localStorage.setItem(name, value)", [name, at_the_same_moment])
    expect(tab.status).to_contain_text("Both versions are kept")
    assert stories_in(tab) == ["One, two, mine", "Saved here", "Saved there"]


def test_stories_are_listed_opened_and_deleted(tab):
    tab.story.fill("<b>First</b>")
    tab.press("Stories")
    tab.press("New story")
    tab.has_story("")
    tab.story.fill("Second")
    tab.press("Stories")
    expect(tab.page.locator("#story-list .excerpt")).to_have_text(["Second", "<b>First</b>"])
    tab.page.once("dialog", lambda dialog: dialog.accept())
    tab.press("Delete Second")
    tab.has_story("<b>First</b>")
    assert stories_in(tab) == ["<b>First</b>"]

    tab.page.evaluate("""() => {
      const key = `launch.story.${location.hash.slice(1)}`;
      localStorage[key] = JSON.stringify({...JSON.parse(localStorage[key]), history: {versions: 7}});
      localStorage["launch.story.broken"] = localStorage["launch.settings"] = "{";
    }""")
    tab.reload()
    tab.has_story("<b>First</b>")


def test_full_storage_saves_the_text_first_and_then_warns(tab, relay):
    banner = tab.page.locator("#storage")
    tab.page.evaluate(FILL_STORAGE, 400)
    tab.story.fill("Short")
    relay.will_write(*[" word"] * 10)
    tab.write()
    expect(banner).to_contain_text("The text is saved, but not")
    assert not tab.page.evaluate(WARNS_ON_LEAVING)
    assert stories_in(tab) == ["Short" + " word" * 10]
    tab.story.fill(LONG_STORY)
    expect(banner).to_contain_text("not being saved")
    assert tab.page.evaluate(WARNS_ON_LEAVING)
    tab.page.evaluate("localStorage.removeItem('filler')")
    tab.keys.type("!")
    expect(banner).to_be_hidden()
    assert stories_in(tab) == [LONG_STORY + "!"]


def test_with_storage_denied_it_still_writes_and_offers_a_download(open_tab, relay, downloads):
    tab = open_tab("""for (const name of ["localStorage", "sessionStorage"]) {
      Object.defineProperty(window, name, {get() { throw new DOMException("denied", "SecurityError"); }});
    }""")
    opening = f"Don’t, {relay.url},"  # unlike that of any other download
    tab.story.fill(opening)
    relay.will_write(" lose it")
    tab.write()
    expect(tab.page.locator("#storage")).to_contain_text("not being saved")
    assert tab.page.evaluate(WARNS_ON_LEAVING)
    tab.press("Download")
    deadline = time.monotonic() + 30
    while f"{opening} lose it" not in texts_in(downloads):  # over BiDi, a download sends no event
        assert time.monotonic() < deadline
        tab.page.wait_for_timeout(50)


def luminance(colour):
    """WCAG's relative luminance of #rrggbb."""
    channels = [value / 255 for value in bytes.fromhex(colour[1:])]
    red, green, blue = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_all_text_has_contrast_in_light_and_dark(server):
    shades = ["tint", "unseen", "surprise-1", "surprise-2", "surprise-3"]
    backgrounds = {
        "ink": ["paper", "panel", "notice", *shades],
        "faint": ["paper", "panel", "tint"],
        "accent": ["paper", "panel", "tint"],
        "danger": ["paper", "notice"],
        "on-accent": ["accent"],
    }
    light, dark, rules = server.call("/page/page.css")[1].split("}", 2)
    assert set(re.findall(r"[ ;{]color: (?:var\(--)?([\w#-]+)", rules)) == {*backgrounds, "inherit", "transparent"}
    for scheme in (light, dark):
        colours = dict(re.findall(r"--([\w-]+): (#\w{6});", scheme))
        for text, names in backgrounds.items():
            for name in names:
                darker, lighter = sorted([luminance(colours[text]), luminance(colours[name])])
                assert (lighter + 0.05) / (darker + 0.05) >= 4.5, (text, name)


def test_random_edits_keep_text_and_authorship_through_saving(tab):
    """The reference is a list with a mark for each character."""
    failure = tab.page.evaluate("""async () => {
      const { difference, edited, isModels, spansOf, textOf } = await import("/page/story.js");
      const { pack, unpack } = await import("/page/packing.js");
      let seed = 1;
      const below = (bound) => (seed = (seed * 48271) % 2147483647) % bound;
      const versions = [[]];
      let authors = [];
      for (let round = 0; round < 600; round += 1) {
        const story = versions.at(-1);
        const text = textOf(story);
        const inserted = ["", "a", "aa ", "\\n", "😀", "ab".repeat(250)][below(6)];
        if (inserted && below(2)) {
          const piece = { text: inserted, probability: 0.5, alternatives: [] };
          versions.push([...story, piece]);
          authors = authors.concat(Array(inserted.length).fill(piece));
          continue;
        }
        const start = below(text.length + 1);
        const end = Math.min(text.length, start + [0, 1, 3, 300][below(4)]);
        const wanted = text.slice(0, start) + inserted + text.slice(end);
        const edit = difference(text, wanted, below(2) ? start + inserted.length : null);
        const next = edited(story, edit);
        if (textOf(next) !== wanted) return `text, in round ${round}`;
        authors.splice(edit.start, edit.end - edit.start, ...Array(edit.inserted.length).fill(null));
        for (const { piece, start, end } of spansOf(story)) {
          const isTouched = start < edit.end && edit.start < end;
          if (isTouched) authors = authors.map((author) => (author === piece ? null : author));
        }
        const marks = next.flatMap((piece) => Array(piece.text.length).fill(isModels(piece) ? piece : null));
        if (marks.some((mark, index) => mark !== authors[index])) return `authors, in round ${round}`;
        versions.push(next);
      }
      const draft = { versions, position: 300, attempts: [{ number: 1, story: versions[9] }] };
      const record = JSON.parse(JSON.stringify({ text: textOf(versions[300]), history: pack(draft) }));
      return JSON.stringify(unpack(record)) === JSON.stringify(draft) ? null : "saving";
    }""")
    assert failure is None
