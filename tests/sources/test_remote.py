import hashlib
import http.server
import json
import threading

import pytest

from htpforge import UserError
from htpforge.cli import main
from htpforge.sources import download
from htpforge.sources.remote import fetch, hub_parts, parse_source
from support import require

CONTENT = b"weights" * 1000
SHA256 = hashlib.sha256(CONTENT).hexdigest()
COMMIT = "ab" * 20


@pytest.fixture
def server(monkeypatch):
    """Answers as its `script` says, then with the whole file."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            served.requests += 1
            step = served.script.pop(0) if served.script else 200
            served.tokens.append(self.headers["Authorization"])
            is_redirect = str(step).startswith("http")
            self.send_response(302 if is_redirect else 200 if step == "cut" else step)
            if is_redirect:
                self.send_header("Location", step)
            self.send_header("Content-Length", str(len(CONTENT)))
            self.end_headers()
            self.wfile.write(CONTENT[:10] if step == "cut" else CONTENT)

        def log_message(self, *_):
            pass

    monkeypatch.setattr(download, "RETRY_DELAYS", (0, 0, 0))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.script, served.tokens, served.requests = [], [], 0
        served.url = f"http://127.0.0.1:{served.server_port}/my%20model.onnx"
        served.source = parse_source(f"{served.url}?signature=secret#sha256={SHA256}")
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


def test_a_file_is_fetched_once_with_progress_and_keeps_its_name(server, tmp_path):
    seen = []
    path = fetch(server.source, tmp_path, lambda *step: seen.append(step))
    assert (path.name, path.read_bytes()) == ("my model.onnx", CONTENT)
    assert seen[-1][1:] == (len(CONTENT), len(CONTENT))
    assert fetch(server.source, tmp_path) == path
    assert server.requests == 1


def test_a_busy_server_and_a_cut_transfer_are_retried(server, tmp_path):
    server.script = [503, "cut", 429]
    assert fetch(server.source, tmp_path).read_bytes() == CONTENT


def test_a_download_that_was_edited_is_fetched_again(server, tmp_path):
    fetch(server.source, tmp_path).write_bytes(CONTENT[::-1])
    assert fetch(server.source, tmp_path).read_bytes() == CONTENT


@pytest.mark.parametrize(("script", "message"), [([404], "answered 404"), ([500] * 4, "failed 4 times")])
def test_a_failure_names_the_url_without_its_query(server, tmp_path, script, message):
    server.script = script
    with pytest.raises(UserError, match=f"model.onnx: .*{message}") as caught:
        fetch(server.source, tmp_path)
    assert "secret" not in str(caught.value)


def test_other_bytes_than_the_pinned_ones_are_not_kept(server, tmp_path):
    with pytest.raises(UserError, match=f"sha256 is {SHA256}"):
        fetch(parse_source({"url": server.url, "sha256": "0" * 64}), tmp_path)
    assert not list(tmp_path.rglob("*.onnx"))


def test_a_token_follows_a_redirect_to_the_same_host_and_no_other(server, tmp_path):
    server.script = [f"{server.url}?moved", server.url.replace("127.0.0.1", "localhost")]
    download.download_file(server.url, tmp_path / "a", lambda *_: None, {"Authorization": "Bearer t"})
    assert server.tokens == ["Bearer t", "Bearer t", None]


def test_pin_prints_an_input_that_can_be_used(server, capsys):
    assert main(["pin", server.url]) == 0
    assert parse_source(capsys.readouterr().out.strip()).pin == SHA256


def test_both_spellings_of_a_hub_source_are_the_same():
    as_map = parse_source({"url": "hf://owner/repo/onnx/model.onnx", "revision": COMMIT})
    assert parse_source(f"hf://owner/repo@{COMMIT}/onnx/model.onnx") == as_map
    assert hub_parts("hf://models/owner/repo/onnx") == hub_parts("hf://owner/repo/onnx")


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("https://models.example/a.tar", "not pinned.*\n.*htpforge pin"),
        ("hf://owner/repo@main", "'main' can move"),
        ("https://models.example/a.tar#sha256=abc", "is no sha256"),
        (f"https://me:word@models.example/a.tar#sha256={SHA256}", "user name or password"),
        (f"ftp://models.example/a.tar#sha256={SHA256}", "cannot fetch"),
        (f"hf://owner/repo@{COMMIT}/../other", "no hub URL"),
    ],
)
def test_a_source_that_is_not_pinned_or_not_supported_is_refused(value, message):
    with pytest.raises(UserError, match=message):
        parse_source(value)


@pytest.mark.slow
def test_a_hub_file_is_pinned_fetched_and_then_found_offline(tmp_path, capsys, monkeypatch):
    pinned = main(["pin", "hf://Xenova/all-MiniLM-L6-v2/config.json"]) == 0
    require(pinned, "needs huggingface_hub and a connection to huggingface.co")
    url = capsys.readouterr().out.strip()
    assert json.loads(fetch(parse_source(url), tmp_path).read_text())["hidden_size"] == 384
    with pytest.raises(UserError, match="Did you mean config.json"):
        fetch(parse_source(url.replace("config.json", "confg.json")), tmp_path)
    monkeypatch.delattr(download, "download")
    assert fetch(parse_source(url), tmp_path).is_file()
