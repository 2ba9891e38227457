"""A rate limit on loopback, in front of a server, which can also speak https."""

import shutil
import socket
import socketserver
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from selectors import EVENT_READ, DefaultSelector
from urllib.parse import urlsplit

import pytest

PIECE = 16_384


def certify(folder, monkeypatch):
    """A server's context for 127.0.0.1, whose certificate this process then trusts."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    options = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -days 1 -subj /CN=test"
    address = ["-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", *options.split(), *address, "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context


class SlowLink(socketserver.ThreadingTCPServer):
    """Each connection carries `rate` bytes a second each way. `posts` counts the jobs that began to pass."""

    daemon_threads = True

    def __init__(self, server, rate, context=None):
        super().__init__(("127.0.0.1", 0), Relay)
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * PIECE)
        self.port, self.rate, self.context = urlsplit(server).port, rate, context
        self.host = f"http{'s' * bool(context)}://127.0.0.1:{self.server_address[1]}"
        self.posts, self.upload_seconds = 0, 0.0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        link = self.server
        with suppress(OSError), socket.create_connection(("127.0.0.1", link.port)) as far:
            near = link.context.wrap_socket(self.request, server_side=True) if link.context else self.request
            with near, DefaultSelector() as ends:
                ends.register(near, EVENT_READ, far)
                ends.register(far, EVENT_READ, near)
                self.relay(ends, near)

    def relay(self, ends, near):
        link, posted = self.server, None
        while True:
            for end, _ in ends.select():
                if not (piece := end.fileobj.recv(PIECE)):  # a whole TLS record, so none waits unseen
                    return
                if piece.startswith(b"POST /request"):
                    link.posts, posted = link.posts + 1, time.monotonic()
                time.sleep(len(piece) / link.rate)
                end.data.sendall(piece)
                if posted and end.fileobj is near:
                    link.upload_seconds = time.monotonic() - posted
