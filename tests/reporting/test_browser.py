"""The report in a real Chromium."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from tests.reporting.saved_runs import report, save_run

CAPTION = '<script>document.title = "ran"</script><img src="caption.png"> 一只猫 $x^$ {{ 7 * 7 }}'
FILE_NAME, RUN_NAME, LOSS_NAME = '"><img src=name.png>.png', "<i>运行 & co", "_对比"


class Site(SimpleHTTPRequestHandler):
    def log_request(self, *_):
        self.server.asked.append(self.path)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Serves one report, and notes all that is asked of it."""
    folder = tmp_path_factory.mktemp("site")
    Image.new("RGB", (8, 8)).save(folder / "photo.png")
    logs = [{"step": 1, f"loss_{LOSS_NAME}": 1.0, f"grad_norm_{LOSS_NAME}": 1.0, "grad_norm_lm": 1.0}]
    row = {"image_id": FILE_NAME, "image": str(folder / "photo.png"), "references": [CAPTION]}
    row |= dict.fromkeys(["question", "before", "prediction"], CAPTION)
    report(save_run(folder / RUN_NAME, logs, rows=[row]))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Site, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def page(browser, site):
    page, site.asked = browser.new_page(), []
    page.requested, page.complaints = [], []
    page.on("request", lambda request: page.requested.append(request.url))
    page.on("console", lambda message: page.complaints.append(message.text))
    page.goto(f"http://127.0.0.1:{site.server_port}/made.html", wait_until="networkidle")
    yield page
    page.close()


def test_the_page_shows_its_pictures_without_a_request(page, site):
    assert site.asked == ["/made.html"]
    assert [url for url in page.requested if not url.startswith("data:")] == [page.url]
    assert page.complaints == []  # where the browser tells of what the policy had to block
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 3 and all(widths)  # the norms, the loss and the photo


def test_captions_and_names_are_shown_as_text(page):
    assert page.locator("dd:not(.score)").all_inner_texts() == [CAPTION] * 4
    assert page.locator(".case figcaption").inner_text() == FILE_NAME
    assert page.title() == page.locator("h1").inner_text() == RUN_NAME
    assert f"{LOSS_NAME} loss" in page.locator("#progress").inner_text()
    assert page.locator("script").count() == 0


def test_the_policy_would_stop_a_script_and_a_request(page, site):
    page.evaluate(
        """() => new Promise(done => {
            const script = document.createElement("script");
            script.textContent = "document.title = 'ran'";
            document.body.append(script);
            Object.assign(new Image(), {onload: done, onerror: done, src: "photo.png"});
        })"""
    )

    assert page.title() == RUN_NAME
    assert site.asked == ["/made.html"]
