"""Downloads, from a local mirror that serves files and nothing else."""

import hashlib
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from random_models import write_reference_model

COMMIT = "ab" * 20


class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        path = self.server.folder / name
        status = 403 if name in self.server.refused else 200 if path.is_file() else 404
        body = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())


@pytest.fixture
def mirror(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.folder, server.refused = tmp_path / "served", set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def download(mirror, revision=None):
    """In a process of its own, since the Hub's client reads its settings on import."""
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{mirror.server_port}", "HF_HUB_OFFLINE": "0"}
    settings |= {"HF_HOME": os.path.abspath("home"), "HF_HUB_CACHE": os.path.abspath("cache")}
    code = "from mtrl_jax.model.hub import find_model\n"
    code += f"print(find_model('owner/model', {revision!r})[0])"
    return subprocess.run(
        [sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True
    )


@pytest.mark.parametrize("shards", [1, 2])
def test_a_failed_download_is_finished_by_the_next(mirror, shards):
    write_reference_model(mirror.folder, "llama", shards)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (mirror.folder / name).write_text(name)
    served = {path.name: path.read_bytes() for path in mirror.folder.iterdir()}

    mirror.refused = {"chat_template.jinja"}
    assert "cannot be fetched" in download(mirror).stderr

    mirror.refused = set()
    folder = Path(download(mirror).stdout.strip())
    assert folder.name == COMMIT
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == served

    mirror.refused = set(served)
    assert Path(download(mirror).stdout.strip()) == folder


def test_a_cached_folder_without_its_template_gets_it(mirror):
    write_reference_model(mirror.folder, "llama", 1)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (mirror.folder / name).write_text(name)
    template = Path(download(mirror).stdout.strip(), "chat_template.jinja")
    template.unlink()
    download(mirror)
    assert template.exists()


def test_a_cached_folder_without_its_generation_config_gets_it(mirror):
    write_reference_model(mirror.folder, "llama", 1)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (mirror.folder / name).write_text(name)
    folder = Path(download(mirror).stdout.strip())
    (mirror.folder / "generation_config.json").write_text("{}")

    mirror.refused = {"generation_config.json"}
    without = download(mirror)
    assert Path(without.stdout.strip()) == folder and "no generation_config.json" in without.stderr

    mirror.refused = set()
    download(mirror)
    assert (folder / "generation_config.json").exists()


def test_a_folder_that_is_named_like_the_owner(mirror):
    write_reference_model(mirror.folder, "llama", 1)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (mirror.folder / name).write_text(name)
    Path("owner").mkdir()
    assert "set model_revision=main" in download(mirror).stderr
    assert Path(download(mirror, "main").stdout.strip()).name == COMMIT
    assert Path(download(mirror).stdout.strip()).name == COMMIT
