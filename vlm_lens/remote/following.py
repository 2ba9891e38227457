"""The two ways to learn how a job stands. NDIF makes a client choose one when it sends the job.

A subscription is quick, but NDIF drops the answer if its socket has been lost, and a slow link can lose it.
A stored status outlasts any connection, but that of a very short job can be overwritten by an earlier one.
"""

from __future__ import annotations

import json
import queue
import threading
import time
from contextlib import suppress
from typing import Any

import httpx
import websocket
from nnsight.intervention.backends.remote import RemoteBackend

from vlm_lens.errors import RemoteError
from vlm_lens.remote import server
from vlm_lens.remote.server import Server

LONGEST_PAUSE = 2.0  # seconds between polls


class LostSocket(RemoteError):
    """The subscription has ended, and the job's answer is lost with it."""


class Subscription:
    """Reads its socket all the time, since a server drops a client that leaves a ping unanswered."""

    def __init__(self, host: Server) -> None:
        address = f"ws{host.host.removeprefix('http')}/subscribe"
        connection: Any = websocket.create_connection(address, server.SILENCE, header=host.headers())
        self._socket = connection
        self._messages = queue.SimpleQueue[str | bytes]()
        try:
            self.session: str | None = json.loads(self._socket.recv())["session_id"]
        except BaseException:
            self._socket.shutdown()
            raise
        threading.Thread(target=self._listen, daemon=True).start()

    def news(self, job: str) -> Any:
        """The next response, or after a short wait None."""
        try:
            message = self._messages.get(timeout=0.2)
        except queue.Empty:
            return None
        if not message:
            raise LostSocket("It closed the connection.")
        return RemoteBackend.parse(message)

    def close(self) -> None:
        with suppress(OSError, AttributeError):  # the listener may have closed it just now
            self._socket.abort()

    def _listen(self) -> None:
        try:
            with suppress(websocket.WebSocketException, OSError):
                while message := self._receive():
                    self._messages.put(message)
        finally:
            self._messages.put("")
            self._socket.shutdown()

    def _receive(self) -> str | bytes:
        while True:
            try:
                message: str | bytes = self._socket.recv()
                return message
            except websocket.WebSocketTimeoutException:
                self._socket.ping()  # so that a dead line is noticed


class Polling:
    """Asks for the stored status, less and less often."""

    session = None

    def __init__(self, host: Server, tell: server.Tell) -> None:
        self._host = host
        self._tell = tell
        self._pause = 0.05

    def news(self, job: str) -> Any:
        """After a short wait, the latest response, or None if there is none yet."""
        time.sleep(self._pause)
        self._pause = min(1.5 * self._pause, LONGEST_PAUSE)
        return self._host.retrying(lambda: self._ask(job), self._tell)

    def close(self) -> None:
        pass

    def _ask(self, job: str) -> Any:
        address = f"{self._host.host}/response/{job}"
        answer = httpx.get(address, headers=self._host.headers(), timeout=server.SILENCE)
        if answer.status_code == httpx.codes.NOT_FOUND:
            return None
        return RemoteBackend.parse(answer.raise_for_status().text)
