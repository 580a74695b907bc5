"""Servers on loopback: a real `llama-server`, and one that misbehaves to order."""

import contextlib
import json
import socket
import subprocess
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx


@contextlib.contextmanager
def llama_server(file, *options):
    """Yields its base URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    place = ["--host", "127.0.0.1", "--port", str(port)]
    command = ["llama-server", "-m", file, *place, "-c", "512", "-np", "1", "-t", "1", "--no-warmup", *options]
    url = f"http://127.0.0.1:{port}"
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            for _ in range(1200):
                assert server.poll() is None, Path(log.name).read_text(errors="replace")[-2000:]
                with contextlib.suppress(httpx.TransportError):
                    if httpx.get(f"{url}/health", trust_env=False, verify=False).is_success:  # it has no TLS
                        break
                time.sleep(0.1)
            yield url
        finally:
            server.kill()


@contextlib.contextmanager
def scripted(*script):
    """Yields its base URL and the requests that it has had. The last step of `script` repeats.

    A step is a response, a tuple of a status, a body and headers, or one of "hang", "trickle", "trickle headers",
    "flood" and "die". A body of bytes is sent as it is.
    """
    requests, is_over = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            requests.append({"path": self.path, "key": self.headers["Authorization"], **request})
            step = script[min(len(requests), len(script)) - 1]
            if step == "hang":
                is_over.wait()
                return
            if step == "trickle headers":
                self.repeat(b"a", 0.02, after=b"HTTP/1.1 200 OK\r\nServer: ")
                return
            if step == "flood":
                self.repeat(b" " * 2**20, 0, after=b"HTTP/1.0 200 OK\r\n\r\n")
                return
            status, body, headers = step if isinstance(step, tuple) else (200, step, {})
            content = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            for header in (headers | {"Content-Length": 10**6 if isinstance(step, str) else len(content)}).items():
                self.send_header(*header)
            self.end_headers()
            self.repeat(b" " if step == "trickle" else b"", 0.02, after=content)

        def repeat(self, piece, pause, after):
            with contextlib.suppress(ConnectionError):
                self.wfile.write(after)
                while piece and not is_over.wait(pause):
                    self.wfile.write(piece)

        def log_message(self, *words):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            is_over.set()
            server.shutdown()
