"""The real Hub client against a stand-in server."""

import base64
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from hf_multiloss.data.scenes import write_scenes
from recipes import caption
from tests.tiny import tiny

TOKEN = "hf_a_secret_token"


class Hub(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = f"http://127.0.0.1:{self.server.server_port}/me/captioner"
        answer = {"url": url, "commitUrl": f"{url}/commit/1", "commitOid": "1"}
        if "/preupload/" in self.path:
            asked = json.loads(body)["files"]
            answer["files"] = [file | {"uploadMode": "regular", "shouldIgnore": False} for file in asked]
        if "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.commits.append({file["path"]: base64.b64decode(file["content"]) for file in files})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


def test_a_push_holds_the_model_and_no_token_path_or_caption(tmp_path):
    write_scenes(tmp_path / "photos", {"train": 10})
    for part in tiny():
        part.save_pretrained(tmp_path / "start")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("private")
    folders = {"dataset_name": "photos", "model_name_or_path": "start", "output_dir": "out"}
    flags = [f"--{flag}={tmp_path / name}" for flag, name in folders.items()]
    flags += ["--max_steps=2", "--use_cpu", "--use_peft", "--report_to=tensorboard"]
    flags += ["--push_to_hub", "--hub_model_id=me/captioner", f"--hub_token={TOKEN}"]
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.commits = []
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_DISABLE_XET": "1"}
        local["HF_HUB_OFFLINE"] = "0"
        subprocess.run([sys.executable, caption.__file__, *flags], env=os.environ | local, check=True)
        hub.shutdown()

    during, last = hub.commits
    assert set(last) - set(during) == {"README.md"}
    assert last["model.safetensors"] == (tmp_path / "out/model.safetensors").read_bytes()
    assert {"config.json", "tokenizer.json", "adapter/adapter_model.safetensors"} <= set(last)
    for name, content in [*during.items(), *last.items()]:
        for private in (TOKEN, str(tmp_path), "private", "there is a"):
            assert private.encode() not in content, name
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()
    ]
