"""What loading a model asks of the Hub. A server of the test's own stands in for the Hub, and for every other host."""

import hashlib
import http.server
import os
import subprocess
import sys
import threading

import torch
import transformers as hf

LOAD = """
import os, threading, etx, etx_plugin_hub
model = etx_plugin_hub.load_model("hf", "someone/model", {}, etx.Context())
for thread in threading.enumerate():
    if thread is not threading.current_thread() and not thread.daemon:
        thread.join()
print(model.source["task"], os.environ.get("DISABLE_SAFETENSORS_CONVERSION"))
"""


def test_weights_in_a_bin_file_are_only_downloaded(tmp_path):
    folder, requests = tmp_path / "model", []
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    model = hf.ResNetForImageClassification(config)
    for part in (model, hf.ConvNextImageProcessor(size={"shortest_edge": 16})):
        part.save_pretrained(folder)
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.command, self.path))
            file = folder / self.path.rpartition("/")[2]
            content = file.read_bytes() if "/resolve/" in self.path and file.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(content)))
            self.send_header(
                *("ETag", hashlib.sha256(content).hexdigest()) if content else ("X-Error-Code", "EntryNotFound")
            )
            self.end_headers()
            self.wfile.write(content if self.command == "GET" else b"")

        do_HEAD = do_POST = do_CONNECT = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        environment = {
            k: v for k, v in os.environ.items() if not k.startswith(("HF_", "DISABLE_")) and "proxy" not in k.lower()
        }
        environment |= {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
        environment |= {"HTTPS_PROXY": address, "HTTP_PROXY": address}
        done = subprocess.run(
            [sys.executable, "-c", LOAD], env=environment, capture_output=True, text=True, check=False
        )
        server.shutdown()
    assert done.stdout == "image-classification None\n", done.stderr
    assert any(method == "GET" and path.endswith("pytorch_model.bin") for method, path in requests)
    downloads = ("/someone/model/resolve/", "/api/models/someone/model/revision/main")
    assert [
        request for request in requests if request[0] not in ("GET", "HEAD") or not request[1].startswith(downloads)
    ] == []
