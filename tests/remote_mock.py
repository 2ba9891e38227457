"""A stand-in for NDIF's API on loopback, which runs real jobs and fails in the ways that a test asks for."""

import base64
import email
import hashlib
import io
import json
import queue
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import zstandard
from nnsight.schema.response import ResponseModel

import vlm_lens as vl
from vlm_lens.remote.client import run_here

WEBSOCKET_ID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # from RFC 6455


class Mock(ThreadingHTTPServer):
    """`script` says how each request goes: "ok", "stuck", "cut", an HTTP status, or the text of an error."""

    def __init__(self, name):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host, self.traced = (
            f"http://127.0.0.1:{self.server_port}",
            vl.load(name, remote="local").runner.client.traced,
        )
        self.listed, self.script, self.requests, self.updates = [name], [], 0, None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def work(self, outcome, blob):
        if outcome == "ok":
            file = io.BytesIO()
            torch.save({"reply": run_here(self.traced, blob)}, file)
            return ResponseModel(
                id="job", status="COMPLETED", data=zstandard.compress(file.getvalue())
            ).pickle()
        status = "QUEUED" if outcome == "stuck" else "ERROR"
        return (
            None if outcome == "cut" else ResponseModel(id="job", status=status, description=outcome).pickle()
        )


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/status":
            models = {name: {"repo_id": name, "deployment_level": "HOT"} for name in self.server.listed}
            return self.answer(200, {"deployments": models})
        updates = self.server.updates = queue.Queue()
        accept = base64.b64encode(
            hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_ID).encode()).digest()
        )
        self.wfile.write(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
        self.wfile.write(b"Sec-WebSocket-Accept: " + accept + b"\r\n\r\n")
        self.frame(0x81, b'{"session_id": "session"}')
        if message := updates.get():
            self.frame(0x82, message)
            self.rfile.read(1)  # until the client says something, or leaves

    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        form = email.message_from_bytes(
            f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode() + body
        )
        outcome = server.script.pop(0) if server.script else "ok"
        server.requests += 1
        if isinstance(outcome, int):
            self.answer(outcome, {"detail": f"No, {self.headers['ndif-api-key']}."})
            return server.updates.put(None)
        self.answer(200, {"id": "job", "status": "RECEIVED"})
        server.updates.put(server.work(outcome, form.get_payload(1).get_payload(decode=True)))

    def answer(self, code, body):
        data = json.dumps(body).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def frame(self, kind, data):
        self.wfile.write(struct.pack("!BBQ", kind, 127, len(data)) + data)

    def log_message(self, *args):
        pass
