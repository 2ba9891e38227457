"""A stand-in for NDIF's API on loopback, which runs real jobs and fails in the ways that a test asks for."""

import base64
import hashlib
import io
import json
import queue
import select
import struct
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import torch
import zstandard
from nnsight.schema.response import ResponseModel

import vlm_lens as vl
from vlm_lens.remote import shipping
from vlm_lens.remote.client import run_here

WEBSOCKET_ID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"  # from RFC 6455
PING, TEXT, BINARY = 0x89, 0x81, 0x82


class Mock(ThreadingHTTPServer):
    """As NDIF, it answers a job on its socket if it has one, and otherwise stores its status and reply.

    script        how each request goes: "ok", "stuck", "cut" (its socket), "mute" (it is accepted, but the POST
                  gets no answer), an HTTP status, or the text of an error
    faults        what each request for a stored status or reply gets first: an HTTP status
    piece         the most bytes of a stored reply that one connection brings
    ping_seconds  how often a socket is pinged, and how long its pong may take
    """

    def __init__(self, name):
        super().__init__(("127.0.0.1", 0), Handler)
        self.host = f"http://127.0.0.1:{self.server_port}"
        self.traced = vl.load(name, remote="local").runner.client.traced
        self.name, self.sockets, self.stored, self.replies = name, {}, {}, {}
        self.reset()
        # Rebuilding a job replaces cached source that the client reads, and here they share a process.
        self.alone, make_request = threading.Lock(), shipping.make_request

        def locked(*arguments):
            with self.alone:
                return make_request(*arguments)

        self.patch = patch.object(shipping, "make_request", locked)
        self.patch.start()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def reset(self):
        self.listed, self.script, self.faults, self.requests = [self.name], [], [], 0
        self.piece, self.ping_seconds, self.store = None, 20, self.host

    def server_close(self):
        self.patch.stop()
        super().server_close()

    def work(self, outcome, blob):
        """The job's last response, or None to cut its socket."""
        if outcome in ("ok", "mute"):
            file = io.BytesIO()
            with self.alone:
                torch.save({"reply": run_here(self.traced, blob)}, file)
            return ResponseModel(id="job", status="COMPLETED", data=zstandard.compress(file.getvalue()))
        status = "QUEUED" if outcome == "stuck" else "ERROR"
        return None if outcome == "cut" else ResponseModel(id="job", status=status, description=outcome)

    def respond(self, envelope, response):
        job = envelope["id"]
        if "session_id" in envelope:
            return self.sockets[envelope["session_id"]].put(response and response.pickle())
        if response.data:
            self.replies[job], response.data = response.data, f"{self.store}/replies/{job}"
        self.stored[job] = response.model_dump(mode="json")


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        kind, _, job = self.path[1:].partition("/")
        if kind == "status":
            models = {name: {"repo_id": name, "deployment_level": "HOT"} for name in server.listed}
            return self.answer(200, {"deployments": models})
        with suppress(OSError):  # the client has left
            if kind == "subscribe":
                self.subscribe()
            elif server.faults and job in server.stored:
                self.answer(server.faults.pop(0), {})
            elif kind == "response":
                self.answer(200 if job in server.stored else 404, server.stored.get(job))
            else:
                self.download(server.replies[job])

    def subscribe(self):
        session = uuid.uuid4().hex
        updates = self.server.sockets[session] = queue.Queue()
        key = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_ID).encode()).digest()
        self.wfile.write(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n")
        self.wfile.write(b"Sec-WebSocket-Accept: " + base64.b64encode(key) + b"\r\n\r\n")
        self.frame(TEXT, json.dumps({"session_id": session}).encode())
        while True:
            try:
                message = updates.get(timeout=self.server.ping_seconds)
            except queue.Empty:
                if self.is_answering():
                    continue
                return
            if message is None:
                return
            self.frame(BINARY, message)

    def is_answering(self):
        self.wfile.write(bytes([PING, 0]))
        ready = select.select([self.connection], [], [], self.server.ping_seconds)[0]
        return ready and self.connection.recv(4096)

    def download(self, reply):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(reply) - start))
        self.end_headers()
        self.wfile.write(reply[start:][: self.server.piece])

    def do_POST(self):
        size, server = int(self.headers["Content-Length"]), self.server
        if len(body := self.rfile.read(size)) < size:
            return
        boundary = b"\r\n--" + self.headers.get_param("boundary").encode()
        envelope, blob = (part.partition(b"\r\n\r\n")[2] for part in body.split(boundary)[:2])
        envelope = json.loads(envelope)
        outcome = server.script.pop(0) if server.script else "ok"
        server.requests += 1
        if isinstance(outcome, int):
            return self.answer(outcome, {"detail": f"No, {self.headers['ndif-api-key']}."})
        server.respond(envelope, ResponseModel(id="job", status="QUEUED"))
        if outcome != "mute":
            self.answer(200, {"id": envelope["id"], "status": "RECEIVED"})
        server.respond(envelope, server.work(outcome, blob))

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
