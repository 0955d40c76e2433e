"""The chat page in Chromium, against the real server. With LANEFUSE_SCREENSHOTS=FOLDER the tests leave pictures."""

import contextlib
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from scripted import END, FALLBACK, ScriptedModel
from serving import serve

MARKUP = [
    "<script>window.ran = true</script>\n",
    '<img src="x" onerror="window.ran = true">\n',
    "[link](javascript:window.ran=true) ![picture](picture.png) &amp; 2**3**4",
]
THOUGHT = "The user wants a sum over one wave. Shuffles need no shared memory, so <b>use those</b>."
CODE = """template <typename T> __device__ T wave_sum(T value) {
    for (int offset = warpSize / 2; offset > 0; offset /= 2) value += __shfl_xor(value, offset, warpSize);
    /* For example:
    ```
    wave_sum(1) == warpSize
    ```
    */

    return value;  // </code></pre><img src="x" onerror="window.ran = true">
}"""
ATTACK, PROGRAM, ENDLESS = "Show me some <i>markup</i>.", "How do I sum across a wave in HIP?", "Go on for ever."
QUESTION, AS_SQL, AS_VERSE = "Which customers ordered twice?", "As SQL.", "As verse."
PROSE = "I cannot see your orders. If you export them to a spreadsheet, you can count the rows of each customer."
SQL = "SELECT customer_id\nFROM orders\nGROUP BY customer_id\nHAVING count(*) = 2;"
VERSE = "They came, they bought, they came once more."
SCRIPTS = [
    [ATTACK, *MARKUP, END],
    [
        *[PROGRAM, "<think>", THOUGHT, "</think>"],
        "## A butterfly of shuffles\nEach step halves the distance, and **every lane** ends with the sum.\n\n``",
        f"`cpp\n{CODE}\n```\n",
        "| Family | Lanes | Steps |\n",
        "|---|--:|---|\n| RDNA | 32 | 5 |\n| CDNA | 64 | 6 |\nTake care:\n",
        "1. `warpSize` differs between the families, so never write it as a number.\n2. All lanes must be active.",
        END,
    ],
    [ENDLESS, "And on. ", "And on. "],
    [QUESTION, PROSE, END],
    [AS_SQL, f"```sql\n{SQL}\n```", END],
    [AS_VERSE, VERSE, END],
]
HOST_NAME = "workstation.test"
WIDE = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True, "device_scale_factor": 2}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium-headless-shell", "chromium", "google-chrome"])), None)
    if not program:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Chromium is not installed")
    # It can reach this machine and nothing else.
    names = f"--host-resolver-rules=MAP {HOST_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    flags = ["--disable-background-networking", "--no-proxy-server", names]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=flags, ignore_default_args=["--hide-scrollbars"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ScriptedModel(tmp_path_factory.mktemp("page") / "scripted-model", SCRIPTS)


def serving(model, *flags, key=""):
    return serve("-m", model.folder, "--device", "cpu", "-t", 1, *flags, key=key)


@pytest.fixture(scope="module")
def server(model):
    # The endless reply would take minutes to fill this context.
    with serving(model, "-c", 1 << 17) as server:
        yield server


class Chat:
    """The page, as a person finds its parts: by their roles and labels."""

    def __init__(self, page):
        self.page, self.requests = page, []
        self.box, self.alert = page.get_by_role("textbox", name="Message"), page.get_by_role("alert")
        self.replies = page.get_by_role("article")
        page.on("request", lambda request: self.requests.append(request))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.box.fill(text)
        self.box.press("Control+Enter")

    def ask(self, text):
        """Returns the last reply when all have ended."""
        self.send(text)
        expect(self.button("Send")).to_be_visible()
        return self.replies.last

    def bodies(self):
        return [request.post_data_json for request in self.requests if request.method == "POST"]

    def photograph(self, name):
        if folder := os.environ.get("LANEFUSE_SCREENSHOTS"):
            for scheme in "light", "dark":
                self.page.emulate_media(color_scheme=scheme)
                self.page.screenshot(path=Path(folder) / f"{name}-{self.page.viewport_size['width']}-{scheme}.png")


@pytest.fixture
def visit(browser):
    """Opens a server's page. The test fails if the page throws, or breaks its own policy."""
    faults = []

    def visit(server, host="127.0.0.1", screen=WIDE):
        chat = Chat(stack.enter_context(browser.new_context(**screen)).new_page())
        chat.page.on("pageerror", lambda error: faults.append(error))
        chat.page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        chat.page.goto(f"http://{host}:{server.port}/")
        return chat

    with contextlib.ExitStack() as stack:
        yield visit
    assert faults == []


def test_markup_stays_text_and_nothing_else_is_fetched(visit, model):
    name = '<img src="x" onerror="window.ran = true">'
    with serving(model, "--alias", name) as server:
        chat = visit(server)
        reply = chat.ask(ATTACK)
        expect(reply).to_contain_text(re.compile(r"4 tokens · \d+\.\d tokens/s"))
        chat.photograph("markup")
        chat.ask(PROGRAM)
        # The second time, the conversation comes from the tab's storage.
        for _ in range(2):
            expect(chat.page.get_by_role("heading", level=1)).to_have_text(name)
            assert chat.replies.first.locator(".answer").inner_text() == "".join(MARKUP)
            expect(chat.page.get_by_text(ATTACK)).to_be_visible()
            expect(chat.page.locator("img, a, b, i, body :not(body) script")).to_have_count(0)
            assert chat.page.evaluate("window.ran") is None
            chat.page.reload()
    routes = {request.url.removeprefix(f"http://127.0.0.1:{server.port}") for request in chat.requests}
    assert routes == {"/", "/props", "/lora-adapters", "/v1/chat/completions"}
    # The policy would stop a later mistake too.
    assert "TrustedHTML" in chat.page.evaluate("try { document.body.innerHTML = 'a' } catch (error) { error.message }")


@pytest.mark.parametrize("screen", [WIDE, PHONE], ids=["wide", "phone"])
def test_thoughts_are_folded_and_code_keeps_its_lines(visit, server, screen):
    chat = visit(server, screen=screen)
    expect(chat.page).to_have_title("scripted-model · lanefuse")
    chat.photograph("empty")
    reply = chat.ask(PROGRAM)
    expect(reply.get_by_role("heading", name="A butterfly of shuffles")).to_be_visible()
    expect(reply.get_by_role("strong")).to_have_text("every lane")
    assert reply.get_by_role("code").all_inner_texts() == [CODE, "warpSize"]
    expect(reply.get_by_role("cell")).to_have_text(["RDNA", "32", "5", "CDNA", "64", "6"])
    expect(reply.get_by_role("listitem").last).to_have_text("All lanes must be active.")
    expect(reply.get_by_text(THOUGHT)).to_be_hidden()
    reply.get_by_text("Thoughts").press("Enter")
    expect(reply.get_by_text(THOUGHT)).to_be_visible()
    chat.photograph("code")

    chat.ask("A word without an end: " + "x" * 300)
    too_wide = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth + 1).map(node => node.localName)"
    assert chat.page.locator(":not(.unseen)").evaluate_all(too_wide) == ["pre"]
    expect(chat.button("Send")).to_be_in_viewport(ratio=1)
    expect(chat.replies.last).to_be_in_viewport(ratio=1)


def test_code_is_copied_with_and_without_the_clipboards_api(visit, model):
    with serving(model, "--cors-origins", "*") as server:
        for host, has_api in ("127.0.0.1", True), (HOST_NAME, False):
            chat = visit(server, host)
            assert chat.page.evaluate("'clipboard' in navigator") == has_api
            chat.ask(PROGRAM if has_api else AS_SQL)
            chat.button("Copy").press("Enter")
            expect(chat.button("Copied")).to_be_focused()
            chat.box.press("Control+V")
            expect(chat.box).to_have_value(CODE if has_api else SQL)


def test_a_reply_streams_until_it_is_stopped(visit, server):
    chat = visit(server)
    for stop in lambda: chat.page.keyboard.press("Escape"), chat.button("Stop").click, chat.page.reload:
        chat.send(ENDLESS)
        expect(chat.replies.last).to_contain_text(re.compile(r"And on\. .*About \d+\.\d tokens/s", re.DOTALL))
        expect(chat.page.get_by_text("tokens/s")).to_be_in_viewport()
        chat.send("Not yet")
        server.wait_for(processing=1, deferred=0)
        stop()
        expect(chat.replies.last).to_contain_text(re.compile(r"And on\. .*Stopped", re.DOTALL))
        server.wait_for(processing=0, deferred=0)
        expect(chat.box).to_have_value("Not yet")
        chat.button("New chat").click()
        expect(chat.replies).to_have_count(0)


def test_the_keyboard_reaches_everything_and_enter_spares_an_input_method(visit, server):
    chat = visit(server)
    keyboard = chat.page.keyboard
    expect(chat.box).to_be_focused()
    keyboard.press("Enter")
    for key in "Shift+Tab", "Shift+Tab", "Enter", "Tab":
        keyboard.press(key)
    expect(chat.page.get_by_label("System prompt")).to_be_focused()
    keyboard.type("Be brief.")
    for key in "Escape", "Tab", "Tab", "a", "Shift+Enter":
        keyboard.press(key)

    devtools = chat.page.context.new_cdp_session(chat.page)
    devtools.send("Input.imeSetComposition", {"text": "にほん", "selectionStart": 3, "selectionEnd": 3})
    devtools.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
    keyboard.insert_text("日本")
    # Safari ends the composition first.
    chat.box.dispatch_event("keydown", {"key": "Enter", "keyCode": 229})
    expect(chat.box).to_have_value("a\n日本")
    keyboard.press("Enter")
    expect(chat.page.get_by_role("status")).to_contain_text(FALLBACK)
    chat.ask(QUESTION)
    said = [("system", "Be brief."), ("user", "a\n日本"), ("assistant", FALLBACK), ("user", QUESTION)]
    messages = [{"role": role, "content": content} for role, content in said]
    assert [body["messages"] for body in chat.bodies()] == [messages[:2], messages]


def test_the_page_asks_for_the_key_which_also_admits_a_host_name(visit, model):
    with serving(model, key="clé-鍵") as server:
        chat = visit(server, HOST_NAME, PHONE)
        key = chat.page.get_by_label("API key")
        expect(chat.page.get_by_role("dialog")).to_contain_text("The server needs an API key.")
        expect(key).to_be_focused()
        chat.photograph("key")
        key.fill("wrong")
        key.press("Enter")
        expect(chat.alert).to_have_text("The server does not accept this API key.")
        chat.send(QUESTION)
        expect(key).to_be_focused()
        key.fill(f" {server.key} ")
        key.press("Enter")
        chat.page.reload()
        expect(chat.box).to_have_value(QUESTION)
        chat.button("Send").tap()
        expect(chat.replies).to_contain_text([PROSE])


def test_errors_say_what_to_do_and_give_the_message_back(visit, model):
    def is_refused(chat, message, words):
        chat.ask(message)
        expect(chat.alert).to_contain_text(words)
        expect(chat.box).to_have_value(message)

    with serving(model, "-c", 256) as server:
        by_name = visit(server, HOST_NAME, PHONE)
        is_refused(by_name, QUESTION, f"--cors-origins http://{HOST_NAME}:{server.port}")
        by_name.photograph("refused")
        chat = visit(server)
        is_refused(chat, "long " * 100, "Shorten the message, or start a new chat.")
        expect(chat.ask(ENDLESS)).to_contain_text("Cut off at the server's limit on length")
        expect(chat.alert).to_have_text("")
    is_refused(chat, QUESTION, "Check that it is running")
    expect(chat.replies).to_have_count(1)


def test_a_reply_that_breaks_off_is_kept(visit, model):
    with serving(model, "-c", 1 << 17) as server:
        chat = visit(server)
        chat.send(ENDLESS)
        expect(chat.replies).to_contain_text(["And on."])
    expect(chat.replies).to_contain_text([re.compile(r"And on\. .*The connection to the server failed", re.DOTALL)])
    expect(chat.button("Send")).to_be_visible()


def test_the_page_works_under_a_proxys_prefix(visit, server):
    chat, address = visit(server), f"http://127.0.0.1:{server.port}"

    def proxy(route):
        path = route.request.url.removeprefix(address)
        if not path.startswith("/llm/"):
            return route.abort()
        return route.fulfill(response=route.fetch(url=address + path.removeprefix("/llm")))

    expect(chat.page).to_have_title("scripted-model · lanefuse")
    chat.page.route("**", proxy)
    chat.page.goto(f"{address}/llm/")
    expect(chat.ask(QUESTION)).to_contain_text(PROSE)


@pytest.mark.parametrize("screen", [WIDE, PHONE], ids=["wide", "phone"])
def test_the_base_model_answers_beside_an_adapter(visit, model, tmp_path, screen):
    sql = model.write_adapter(tmp_path / "sql", QUESTION, AS_SQL)
    verse = model.write_adapter(tmp_path / "verse", QUESTION, AS_VERSE)
    with serving(model, "--lora", sql, "--lora", verse) as server:
        chat = visit(server, screen=screen)
        choice = chat.page.get_by_role("combobox", name="Adapter")
        expect(choice.get_by_role("option")).to_have_text(["Base model", "sql", "verse"])
        chat.page.get_by_label("Compare with base").press("Space")
        chat.ask(QUESTION)
        expect(chat.page.get_by_label("Reply of Base model")).to_contain_text(PROSE)
        expect(chat.page.get_by_label("Reply of sql").get_by_role("code")).to_have_text(SQL)
        left, right = (reply.bounding_box() for reply in chat.replies.all())
        assert (left["y"] == right["y"], left["x"] == right["x"]) == (screen == WIDE, screen == PHONE)
        chat.photograph("comparison")

        chat.ask("Thanks.")
        earlier = {body["lora"][0]["scale"]: body["messages"][1]["content"] for body in chat.bodies()[2:]}
        assert earlier == {0: PROSE, 1: f"```sql\n{SQL}\n```"}
        chat.page.get_by_label("Compare with base").uncheck()
        choice.select_option("verse")
        chat.page.reload()
        expect(chat.ask(QUESTION)).to_contain_text(VERSE)
        expect(chat.replies).to_have_count(5)


def test_a_side_that_was_stopped_before_it_wrote_does_not_get_the_others_reply(visit, model, tmp_path):
    sql = model.write_adapter(tmp_path / "sql", QUESTION, AS_SQL)
    with serving(model, "--lora", sql, "--parallel", 1, "-c", 1 << 17) as server:
        chat = visit(server)
        chat.page.get_by_label("Compare with base").check()
        chat.send(ENDLESS)
        expect(chat.replies.filter(has_text="And on.")).to_have_count(1)
        chat.button("Stop").click()
        expect(chat.button("Send")).to_be_visible()
        chat.ask("Thanks.")
        earlier = sorted(body["messages"][1]["content"][:7] for body in chat.bodies()[2:])
        assert earlier == ["", "And on."]
