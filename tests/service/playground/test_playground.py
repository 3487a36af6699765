"""The playground and /docs in Chromium, on plain http, with a key, and with no other host."""

import json
import math
import os
import shutil
import subprocess
import sys
from importlib.resources import files
from urllib.parse import parse_qsl, urlencode, urlsplit

import numpy as np
import pytest
from safetensors.numpy import load_file

from attnd.api.routes import static
from attnd_kernels import reference
from tests.service.commands import attnd, write
from tests.service.harness import SAFETENSORS, Server, assert_error, environment, random_qkv

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright: pip install playwright")
expect = playwright.expect
expect.set_options(timeout=60_000)

KEY = "s3cret-k3y"
# Chromium sends this name to loopback, but does not trust it as localhost: so it has no clipboard API.
HOST = "attnd.test"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
FLAGS += ["--disable-sync", "--no-proxy-server", f"--host-resolver-rules=MAP {HOST} 127.0.0.1"]
MAPS = ("mask", "tiles", "bias", "probs")


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        pytest.skip("needs Chromium on PATH: apt-get install chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=FLAGS)


@pytest.fixture(scope="module")
def guarded(server):
    """Pages of the shared server may call it, under the name HOST."""
    flags = "--api-key", KEY, "--cors-origins", f"http://{HOST}:{server.port}"
    with Server(*flags, "--device", "cpu", "--workers", "1") as running:
        yield running


class Visit:
    def __init__(self, browser, server, path, host, settings):
        self.origin, self.requests, self.faults = f"http://{host}:{server.port}", [], []
        self.page = page = browser.new_page(**settings)
        page.set_default_timeout(60_000)
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", lambda line: "Content Security" in line.text and self.faults.append(line.text))
        page.goto(self.origin + path)

    def settle(self):
        self.page.wait_for_function("() => document.querySelector('main').ariaBusy === 'false'")
        return self

    def fill(self, selector, text):
        self.page.fill(selector, str(text))
        self.settle()

    def text(self, selector):
        return self.page.text_content(selector)

    def query(self):
        return dict(parse_qsl(urlsplit(self.page.url).query))

    def place(self, row, key):
        """As shares of a picture's height and width."""
        sq, sk = (int(self.page.input_value(f"[name={name}]")) for name in ("sq", "sk"))
        return (row + 0.5) / sq, (key + 0.5) / sk

    def read(self, row, key):
        """Each picture's readout, with the pointer on this pair."""
        plot, (down, across) = self.page.locator("#probs-map .plot"), self.place(row, key)
        box = plot.bounding_box()
        plot.hover(position={"x": across * box["width"], "y": down * box["height"]}, force=True)
        readouts = self.page.locator(".readout").all_text_contents()
        assert all(text.startswith(f"row {row}, key {key}: ") for text in readouts)
        return {name: text.partition(": ")[2] for name, text in zip(MAPS, readouts, strict=True)}

    def colours(self, name, sq, sk):
        """As painted in the middle of each pair."""
        script = """(canvas, [sq, sk]) => {
            const {width, height} = canvas;
            const {data} = canvas.getContext("2d").getImageData(0, 0, width, height);
            const at = (n, count, size) => Math.floor((n + 0.5) / count * size);
            return Array.from({length: sq * sk}, (_, n) => {
                const first = 4 * (at(Math.floor(n / sk), sq, height) * width + at(n % sk, sk, width));
                return [...data.slice(first, first + 3)];
            });
        }"""
        return np.reshape(self.page.eval_on_selector(f"#{name}-map canvas", script, [sq, sk]), (sq, sk, 3))

    def copied(self, language):
        """What the Copy button leaves to paste."""
        page = self.page
        page.click(f"[data-language={language}]")
        page.click("#copy")
        expect(page.locator("#copied")).to_have_text("Copied")
        page.evaluate("() => document.body.appendChild(document.createElement('textarea')).focus()")
        page.keyboard.press("ControlOrMeta+V")
        text = page.input_value("textarea")
        page.eval_on_selector("textarea", "area => area.remove()")
        return text


@pytest.fixture
def visit(browser, server):
    visits = []

    def opened(path="/", at=server, host=HOST, settings=None, **query):
        visits.append(
            Visit(browser, at, path + (f"?{urlencode(query)}" if query else ""), host, settings or {})
        )
        return visits[-1]

    yield opened
    for each in visits:
        each.page.context.close()
        assert not each.faults
        assert all(url.startswith((f"{each.origin}/", "data:")) for url in each.requests), each.requests


def test_the_pictures_are_the_attention(visit):
    sq, sk, mask = 24, 40, "t:11,2,3"
    seen = visit(mask=mask, sq=sq, sk=sk, tile="4x4", data="zeros", heads=6, head=4, sink=0).settle()
    visible, distance = (tensor.numpy() for tensor in reference.structure(mask, sq, sk))
    bias = -np.abs(distance) / 2  # the fifth of six heads
    weights = np.exp(bias) * visible
    probs = weights / (1 + weights.sum(1, keepdims=True))
    assert f"t(11:2:3) shows {visible.sum()} of 960 pairs" in seen.text("#mask-map .summary")
    assert seen.page.locator("#tiles-map .legend span").all_text_contents() == [
        "9 interior (whole)",
        "17 edge (masked)",
        "34 skipped",
    ]
    for row, key, tile in (20, 13, "(5, 3), interior"), (20, 1, "(5, 0), edge"), (3, 5, "(0, 1), edge"):
        read = seen.read(row, key)
        assert (read["mask"], read["tiles"], float(read["bias"])) == (
            "visible",
            f"tile {tile}",
            bias[row, key],
        )
        assert float(read["probs"]) == pytest.approx(probs[row, key], rel=1e-3)
    assert seen.read(20, 5) == dict.fromkeys(MAPS, "hidden") | {"tiles": "tile (5, 1), skipped"}

    for name, values in ("mask", None), ("bias", bias), ("probs", probs):
        colours = seen.colours(name, sq, sk)
        assert np.array_equal((colours != colours[0, -1]).any(2), visible), name
        if values is not None:  # more is lighter
            lightness = (colours @ [0.3, 0.6, 0.1])[visible][values[visible].argsort()]
            assert np.diff(lightness).min() > -2 and lightness[-1] > lightness[0] + 100


@pytest.mark.slow
def test_presets_and_sliders_write_the_spec_and_the_address(visit):
    seen = visit(sq=48, sk=64).settle()
    page, summaries = seen.page, set()
    for spec in "mask", "bias":
        for preset in page.locator(f"[data-for={spec}] button").all():
            preset.dispatch_event("click")
            summaries.add(seen.settle().text(f"#{spec}-map .summary"))
            assert page.locator(".stale").count() == 0
    assert len(summaries) == page.locator(".presets button").count()

    seen.fill("#mask", " XT: 9")
    assert page.input_value("[data-part=left]") == "4" and page.is_hidden("[data-part=size]")
    seen.fill("[data-part=sinks]", 2)
    page.select_option("[data-part=align]", "bottom_right")
    seen.fill("#bias", '{"type": "relative"}')
    seen.fill("[data-part=max_distance]", 20)
    seen.fill("[name=softcap]", 1.5)
    relative = '{"type":"relative","max_distance":20,"bidirectional":true}'
    assert seen.query() == {"mask": "b:4,4,2", "bias": relative, "sq": "48", "sk": "64", "softcap": "1.5"}
    before = seen.read(30, 44)
    assert float(before["bias"]) == round(math.cos(2 + 1) / 2 - 2 / 5, 2)  # bucket 2 of head 1
    page.reload()
    assert seen.settle().read(30, 44) == before


def test_errors_show_beside_their_field_as_text(visit):
    odd = "<img src=x onerror=alert(1)>"
    seen = visit(mask=odd, sq=9999999, sk="many", **{odd: 1}).settle()
    assert f"invalid mask value: {odd}" in seen.text("#mask-error")
    assert (
        f"sq cannot be 9999999 here, so it is 128; sk cannot be many here, so it is 192; {odd}"
        in seen.text("#notice")
    )
    assert seen.page.locator("main img").count() == 0 and seen.page.is_disabled("#copy")
    seen.fill("[name=sq]", 8)
    seen.fill("#mask", "causal")
    assert "top_left" in seen.text("#mask-error") and not seen.text("#error")
    seen.fill("#mask", "")
    seen.fill("#bias", '{"type":"relative","max_distance":3}')  # which only /v1/attention refuses
    assert "max_distance is 3" in seen.text("#bias-error") and not seen.text("#mask-error")
    seen.fill("#bias", "e:2")
    assert not any(seen.page.locator(".error").all_text_contents()) and seen.page.is_enabled("#copy")


@pytest.mark.slow
def test_a_late_answer_is_dropped_and_a_lost_one_is_asked_again(visit):
    seen, held = visit(sq=8, sk=8).settle(), []
    page = seen.page
    # So that the late answer does arrive, as it would if it had come just before it was called off.
    page.evaluate("() => { AbortController.prototype.abort = () => {}; }")
    page.route("**/v1/tiles?mask=t&*tile_rows=1&*", lambda route: held.append(route))
    with page.expect_request("**/v1/tiles?mask=t&*tile_rows=1&*"):
        page.fill("#mask", "t")
    seen.fill("#mask", "b:0,0")
    with page.expect_request_finished(lambda request: request.url == held[0].request.url):
        held[0].continue_()
    page.wait_for_timeout(100)
    assert "b(0:0) shows 8 " in seen.text("#mask-map .summary")

    page.route("**/v1/attention", lambda route: route.abort())
    page.fill("#mask", "n")
    expect(page.locator("#error")).to_contain_text("does not answer")
    page.unroute("**/v1/attention")
    expect(page.locator("#mask-map .summary")).to_contain_text("n shows 64 ")
    assert not seen.text("#error")


def test_old_pictures_fade_and_every_passing_fault_is_retried(visit):
    seen, held = visit(sq=8, sk=8).settle(), []
    page = seen.page
    page.clock.install()
    page.route("**/v1/attention", lambda route: held.append(route))
    page.fill("#mask", "t")
    assert page.is_disabled("#copy")
    expect(page.locator("#pictures")).to_have_css("opacity", "0.35")
    assert page.is_visible("#waiting") and seen.query()["mask"] == "t"
    page.clock.fast_forward(15_000)
    expect(page.locator("#error")).to_have_text("the server does not answer (trying again)")

    for response, said in [
        ({"status": 504, "body": "<html>"}, "the server answered 504"),
        ({"body": b"\x40" + bytes(7) + b'{"probs'}, "the server's answer broke off"),
    ]:
        page.unroute("**/v1/attention")
        page.route("**/v1/attention", lambda route, _, response=response: route.fulfill(**response))
        expect(page.locator("#error")).to_have_text(f"{said} (trying again)")
    page.unroute("**/v1/attention")
    expect(page.locator("#mask-map .summary")).to_contain_text("t(-1:0) shows 36 ")
    assert 'mask="t"' in seen.settle().copied("python")
    expect(page.locator("#pictures")).to_have_css("opacity", "1")


def test_a_part_changes_the_mask_that_was_typed(visit):
    seen, held = visit().settle(), []
    page = seen.page
    seen.fill("#mask", "causal")
    assert page.input_value("[data-part=align]") == ""
    page.select_option("[data-part=align]", "top_left")
    assert seen.settle().query() == {"mask": "t"}

    page.route("**/v1/explain?mask=b%3A9*", lambda route: held.append(route))
    with page.expect_request("**/v1/explain?mask=b%3A9*"):
        page.fill("#mask", "b:9,2")
    page.fill("[data-part=sinks]", "3")  # before the server has read that
    page.unroute("**/v1/explain?mask=b%3A9*")
    assert seen.settle().query() == {"mask": "b:9,2,3"}

    for typed in '"b"', "“b”", "'b'":
        seen.fill("#mask", typed)
        assert seen.text("#mask-map .summary").startswith("b(-1:0) shows") and not seen.text("#mask-error")


def test_real_lengths(visit):
    seen = visit(mask="b:0,0", tile="64x32").settle()
    page, slider = seen.page, seen.page.locator("[aria-label=Left]")
    seen.fill("[name=sq]", "131,072")
    seen.fill("[name=sk]", "131072")
    while int(page.input_value("[data-part=left]")) < 127:
        slider.press("ArrowRight")
    assert seen.settle().query()["mask"] == "b:127,0"
    assert seen.text("#mask-words") == "A row sees up to 128 keys: its own key and the 127 before it."
    assert f"shows {128 * 2**17 - 127 * 64:,} of {2**34:,} pairs (0.098%)" in seen.text("#mask-map .summary")
    assert seen.text("#tiles-map .legend span") == f"{2 * 2047:,} interior (whole)"
    for name in "mask", "tiles":
        colours = seen.colours(name, 32, 32)
        assert np.array_equal((colours != colours[0, -1]).any(2), np.eye(32, dtype=bool))
    assert page.is_hidden("#probs-map canvas") and "up to 512" in seen.text("#probs-map .summary")

    seen.fill("[name=sk]", "2e9")
    assert 'Keys is "2e9", but must be a whole number from 1 to 1,048,576' in seen.text("#error")


@pytest.mark.slow
def test_the_copies_for_a_real_length_explain_the_mask(visit):
    seen = visit(host="127.0.0.1", mask="t:0,0", sq=2**17, sk=2**17).settle()
    shell = {"text": True, "env": environment(NO_PROXY="127.0.0.1")}
    assert json.loads(subprocess.check_output(["sh"], input=seen.copied("curl"), **shell))["area"] == 2**17
    printed = subprocess.check_output([sys.executable, "-c", seen.copied("python")], **shell)
    assert printed.startswith("131072 visible pairs\n#...")


@pytest.mark.slow
def test_the_mask_in_words(visit):
    seen = visit(sq=8, sk=12).settle()
    for mask, words in {
        "n": "Every row sees every key.",
        "t": "A row sees its own key and all before it. Row 0 stands at key 0.",
        "xb:4": "A row sees up to 4 keys: its own key, the 2 before it and the 1 after it. Row 7 stands",
        "b:1,0,2": "the 1 before it. The first 2 keys never leave its view.",
        "g:3,1": "Row i sees up to 3 keys: from i \N{MINUS SIGN} 2 to i.",
        '{"type":"chunked","size":4,"align":"top_left"}': "within its chunk of 4 keys.",
        '{"type":"prefix","length":1,"align":"top_left"}': "the first 1 key, and all up to its own.",
    }.items():
        seen.fill("#mask", mask)
        assert words in seen.text("#mask-words")


@pytest.mark.slow
def test_heads_share_alibis_colours_and_only_one_is_fetched(visit):
    seen, sizes = visit(mask="n", sq=512, sk=512, heads=12, head=8).settle(), []
    seen.page.on("response", lambda response: sizes.append(int(response.headers["content-length"])))
    steep = seen.colours("bias", 8, 8)
    seen.fill("[name=head]", 7)
    gentle = seen.colours("bias", 8, 8)
    assert gentle[0, -1].sum() > steep[0, -1].sum() + 150
    assert "slope 0.00391, in head 7" in seen.text("#bias-map .summary")
    assert (
        3 * 2**20 < sum(sizes) < 3.1 * 2**20
    )  # one head's probabilities in float32, and its bias in float64
    sizes.clear()
    seen.fill("#mask", "b:63,0")
    assert sum(sizes) < 1.4 * 2**20


def test_an_odd_address_gives_a_note_and_no_error(visit):
    seen = visit("/?data=&tile=&utm_source=x&maks=t&sq=8&sk=8").settle()
    notes = "data cannot be empty here, so it is noise; tile cannot be empty here, so it is 16x16"
    assert seen.text("#notice") == f"In the address, {notes}; maks is no setting."
    assert not any(seen.page.locator(".error").all_text_contents()) and seen.page.is_enabled("#copy")


def test_an_error_is_on_a_phones_screen(visit):
    seen = visit(mask="causal", sq=8, sk=8, settings={"viewport": {"width": 340, "height": 600}}).settle()
    banner = seen.page.locator("#banner")
    for length, said in (9, "no alignment"), ("x", 'Keys is "x"'):
        seen.fill("[name=sk]", length)
        expect(banner).to_contain_text(said)
        expect(banner).to_be_in_viewport(ratio=1)
    seen.fill("[name=sk]", 9)
    seen.page.locator("#mask").scroll_into_view_if_needed()
    expect(banner).to_have_text("")


@pytest.mark.slow
def test_the_keyboard_on_a_dark_phone(visit):
    phone = {"viewport": {"width": 340, "height": 700}, "color_scheme": "dark"}
    seen = visit(mask="b:3,0", sq=20, sk=20, settings=phone).settle()
    page, reached = seen.page, []
    while "snippet" not in reached:
        page.keyboard.press("Tab")
        reached.append(page.evaluate("() => document.activeElement.id || document.activeElement.className"))
        assert len(reached) < 70
    assert reached.count("plot") == 4 and {"mask", "bias", "copy"} <= set(reached)
    page.press("[aria-label=Left]", "ArrowRight")
    for key in "ArrowDown", "Shift+ArrowDown", "Shift+ArrowRight", "ArrowLeft":
        seen.settle().page.press("#mask-map .plot", key)
    assert (
        page.input_value("#mask") == "b:4,0" and seen.text("#mask-map .readout") == "row 16, key 15: visible"
    )
    assert page.evaluate("() => document.documentElement.scrollWidth") <= 340
    assert seen.colours("mask", 20, 20)[0, -1].max() < 80


def test_a_key_is_asked_for_and_kept_out_of_the_address_and_the_copies(visit, guarded):
    seen = visit(at=guarded, sq=8, sk=8).settle()
    assert not seen.page.evaluate("() => navigator.clipboard")
    expect(seen.page.locator("#key")).to_be_focused()
    for wrong, said in (
        ("", "needs its API key"),
        ("nope", "not the server's key"),
        ("é€", "not the server's key"),
    ):
        seen.fill("#key", wrong)
        assert said in seen.text("#key-error")
    seen.fill("#key", KEY)
    seen.page.press("#key", "Enter")
    seen.page.reload()
    assert seen.settle().read(7, 7)["mask"] == "visible" and not seen.text("#key-error")
    assert "$ATTND_API_KEY" in seen.copied("curl")
    assert not any(KEY in text for text in (*seen.requests, seen.page.url, seen.page.content()))


@pytest.mark.parametrize(
    "query",
    [
        {
            "mask": '{"type": "prefix", "length": 9, "align": "top_left"}',
            "bias": "e:1",
            "sink": 1.5,
            "scale": 2,
        },
        pytest.param({"bias": "alibi:1", "heads": 12, "mask": "t"}, marks=pytest.mark.slow),
        pytest.param(
            {"bias": '{"type":"relative"}', "data": "positions", "softcap": 2}, marks=pytest.mark.slow
        ),
        pytest.param(
            {"mask": "", "bias": "e", "data": "zeros", "sq": 512, "sk": 512}, marks=pytest.mark.slow
        ),
    ],
)
def test_both_copies_run_and_give_the_pages_answer(visit, guarded, tmp_path, query):
    seen = visit(at=guarded, host="127.0.0.1", **{"sq": 40, "sk": 60} | query).settle()
    seen.fill("#key", KEY)
    shell = {"cwd": tmp_path, "check": True, "env": environment(ATTND_API_KEY=KEY, NO_PROXY="127.0.0.1")}
    shell |= {"stdout": subprocess.PIPE, "text": True}
    assert subprocess.run(["sh"], input=seen.copied("curl"), **shell).stdout.startswith('{"out":[[[')
    done = subprocess.run([sys.executable, "-c", seen.copied("python") + "np.save('probs', probs)"], **shell)
    probs = np.load(tmp_path / "probs.npy")
    assert f"probs {probs.shape}\nthe last row of head 1: [" in done.stdout
    assert np.array_equal(probs, np.float32(json.loads((tmp_path / "answer.json").read_text())["probs"]))
    seen.page.focus("#probs-map .plot")
    for key in "ArrowDown", "Shift+ArrowDown", "ArrowRight":
        seen.page.keyboard.press(key)
    assert float(seen.text("#probs-map .readout").split()[-1]) == pytest.approx(probs[1, 16, 1], rel=1e-3)


def test_docs_run_the_example_with_a_key(visit, guarded):
    page = visit("/docs", at=guarded).page
    page.click("button.authorize")
    page.fill(".auth-container input", KEY)
    page.click(".auth-container button[type=submit]")
    page.click(".btn-done")
    page.locator(".opblock-summary-control").first.click()
    page.click(".try-out__btn")
    page.click(".execute")
    expect(page.locator(".live-responses-table")).to_contain_text("2.339523")

    page.select_option(".response-control-media-type--accept-controller select", SAFETENSORS)
    page.click(".execute")
    with page.expect_download() as download:
        page.click("text=Download file")
    assert load_file(download.value.path())["out"][1, 0] == pytest.approx(2.339523)


def test_docs_save_an_export_that_imports(visit, server):
    cache = server.http.post("/v1/caches", json={"kv_heads": 2, "head_dim": 64, "dtype": "float32"}).json()[
        "id"
    ]
    server.attend(random_qkv(5), caches=json.dumps([cache]))
    page = visit("/docs").page
    page.click("[data-path='/v1/caches/{id}/export']")
    assert "default" not in page.locator(".opblock-tag > a").all_text_contents()
    expect(page.locator("tr[data-code='404']")).to_contain_text('"code": "cache_not_found"')
    page.click(".try-out__btn")
    page.fill("tr[data-param-name=id] input", cache)
    page.click(".execute")
    with page.expect_download() as download:
        page.click("text=Download file")
    assert download.value.suggested_filename == "cache.safetensors"
    assert download.value.path().read_bytes() == server.http.get(f"/v1/caches/{cache}/export").content
    server.http.delete(f"/v1/caches/{cache}")


def test_only_a_page_on_a_listed_origin_may_call(browser, server, guarded):
    script = """async ([url, key]) => {
        const headers = {authorization: `Bearer ${key}`, "x-request-id": "a"};
        const body = JSON.stringify({q: [[1]], k: [[1]], v: [[7]]});
        const response = await fetch(url, {method: "POST", headers, body}).catch(() => null);
        return response && [response.status, response.headers.get("x-request-id"), await response.json()];
    }"""
    with browser.new_page() as page:

        def call(origin, at, key=KEY):
            page.goto(f"{origin}/health/live")  # the playground's own policy forbids other hosts
            return page.evaluate(script, [f"http://{HOST}:{at.port}/v1/attention", key])

        listed = f"http://{HOST}:{server.port}"
        assert call(listed, guarded) == [200, "a", {"out": [[7]]}]
        assert call(listed, guarded, "wrong")[2]["code"] == "unauthorized"
        assert call(f"http://127.0.0.1:{server.port}", guarded) is None
        assert call(f"http://{HOST}:{guarded.port}", server) is None  # it is off by default


def test_the_files_need_no_key_and_the_tiles_do(guarded):
    ours = set(os.listdir(files("attnd") / "playground"))
    assert ours - {path.removeprefix("/static/") for path in static.FILES} == {"index.html", "docs.html"}
    for path in static.FILES:
        response = guarded.http.get(path)
        assert (
            response.status_code == 200
            and "default-src 'self'" in response.headers["content-security-policy"]
        )
        assert guarded.http.get(path, headers={"if-none-match": response.headers["etag"]}).status_code == 304
    assert guarded.http.head("/").status_code == 200
    for path in "/v1/tiles?sq=1&sk=1", "/static/other.js":
        assert_error(guarded.http.get(path), 401, "unauthorized")
    assert guarded.metric("attnd_requests_total", route="/v1/tiles", status="401") > 0


def test_run_takes_the_key_as_a_flag_or_from_the_environment(guarded, tmp_path):
    file = write(tmp_path / "file", random_qkv(2))
    line = "run", file, "-o", file, "--url", guarded.http.base_url
    assert attnd(*line).status == 2 and "ATTND_API_KEY" in attnd(*line).err
    assert (
        attnd(*line, ATTND_API_KEY=KEY).status
        == attnd(*line, "--api-key", KEY, ATTND_API_KEY="x").status
        == 0
    )
