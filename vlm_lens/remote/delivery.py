"""One job's life, from its upload to its reply. It has a thread, so that the next can be made meanwhile."""

from __future__ import annotations

import io
import json
import math
import sys
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from contextlib import closing
from typing import Any

import httpx
import nnsight
import torch
import zstandard
from nnsight.schema.response import Status

from vlm_lens.errors import RemoteError
from vlm_lens.remote import server
from vlm_lens.remote.following import LostSocket, Polling, Subscription
from vlm_lens.remote.server import Server
from vlm_lens.remote.transfer import Download, Upload

STALL = 300.0  # seconds for which an upload may stand still
DRAIN = 600.0  # seconds from its last piece to the answer: buffers on the way may still hold megabytes
GATEWAY_FAULTS = (502, 504)  # from a proxy, which may have passed the job on


class Delivery:
    """Starts at once, or with `after` as soon as the server has accepted that job, so that they keep their order.

    Args:
        stored: Whether the server is to store the job's status and reply, in place of sending them to a socket.
        make_stored: Gives the request as a stored job's, to be sent if the socket is lost.

    Attributes:
        status: How it stands, for a progress bar.
    """

    def __init__(
        self,
        host: Server,
        blob: bytes,
        env: dict[str, Any],
        stored: bool,
        make_stored: Callable[[], bytes],
        after: Delivery | None = None,
    ) -> None:
        self.host = host
        self.blob = blob
        self.stored = stored
        self.status = "waiting"
        self._envelope = {"model_key": host.model_key, "compress": True, "env": env}
        self._envelope |= {"trusted": False} if host.settings.sandbox else {}
        self._make_stored = make_stored
        self._job = ""
        self._end = math.inf
        self._is_cancelled = False
        self._is_awaited = False
        self._accepted = threading.Event()
        self._begin(after._accepted if after else None)

    def wait(self, seconds: float) -> bool:
        """Whether it has ended within that time."""
        self._is_awaited = True
        if not wait([self._outcome], seconds).done:
            return False
        if not isinstance(self._outcome.exception(), LostSocket):
            return True
        self.blob = self._make_stored()  # here, since only the caller's thread may trace the model
        self.stored = True
        self._begin(None)
        return False

    def reply(self) -> Any:
        """What the ended request saved as `reply`."""
        return self._outcome.result()

    def cancel(self) -> None:
        """Stops sending and waiting. NDIF has no way to take back a job that it has accepted."""
        self._is_cancelled = True

    def _begin(self, turn: threading.Event | None) -> None:
        self._outcome = Future[Any]()
        threading.Thread(target=self._live, args=(turn,), daemon=True).start()

    def _live(self, turn: threading.Event | None) -> None:
        try:
            while turn and not turn.wait(0.05) and not self._is_awaited:
                self._tell("waiting")
            self._outcome.set_result(self.host.retrying(self._attempt, self._tell))
        except BaseException as error:
            self._outcome.set_exception(error)

    def _tell(self, status: str) -> None:
        """Every wait passes here, so this is where it ends."""
        self.status = status
        if self._is_cancelled:
            raise CancelledError
        if time.monotonic() > self._end:
            raise RemoteError(
                f"Job {self._job} is still {status} at {self.host.host} after {self.host.settings.deadline:.0f} "
                "s. Run again to go on from the last finished job, or wait longer with "
                "remote=vl.Remote(deadline=...)."
            )

    def _attempt(self) -> Any:
        """A fault that leaves this as `Passing` sends the job again, so only a job that is lost may raise one."""
        self._tell("connecting")
        follower = Polling(self.host, self._tell) if self.stored else Subscription(self.host)
        try:
            with closing(follower):
                first = self._send(follower)
                self._accepted.set()
                self._end = time.monotonic() + self.host.settings.deadline
                return self._load(self._follow(follower, first))
        finally:
            self._end = math.inf

    def _send(self, follower: Polling | Subscription) -> Any:
        """Returns a response to the job, if it took one to know that the server has it."""
        self._job = uuid.uuid4().hex  # ours, so that we can ask for the job if the answer to it is lost
        envelope = {**self._envelope, "id": self._job}
        envelope |= {"session_id": follower.session} if follower.session else {}
        versions = {"nnsight-version": nnsight.__version__, "python-version": sys.version}
        upload = Upload(self.blob, self._tell)
        try:
            answer = httpx.post(
                f"{self.host.host}/request",
                data={"data": json.dumps(envelope)},
                files={"blob": ("request", upload, "application/octet-stream")},
                headers={**versions, **self.host.headers()},
                timeout=httpx.Timeout(server.SILENCE, write=STALL, read=DRAIN),
            )
            self._job = str(answer.raise_for_status().json()["id"])
        except httpx.HTTPError as error:
            refused = isinstance(error, httpx.HTTPStatusError) and answer.status_code not in GATEWAY_FAULTS
            if refused or not upload.is_sent or not (response := self._look_for_job(follower)):
                raise
            return response
        return None

    def _look_for_job(self, follower: Polling | Subscription) -> Any:
        end = time.monotonic() + min(server.SILENCE, self.host.settings.retry_seconds)
        while not (response := follower.news(self._job)) and time.monotonic() < end:
            self._tell("asking whether it arrived")
        return response

    def _follow(self, follower: Polling | Subscription, response: Any) -> bytes | str:
        """The reply, or its address."""
        status = Status.RECEIVED
        while True:
            match response and response.status:
                case Status.COMPLETED:
                    data: bytes | str = response.data
                    return data
                case Status.ERROR:
                    raise self.host.failure(response.description, status)
                case Status.LOG:
                    print(self.host.clean(response.description))  # what the user's own code printed
                case Status():
                    status = response.status
            self._tell(status.value.lower())
            response = follower.news(self._job)

    def _load(self, data: bytes | bytearray | str) -> Any:
        """It holds only JSON and tensors, so nothing else is unpickled."""
        if isinstance(data, str):
            download = Download(data, self._tell)
            while not download.is_whole:
                self.host.retrying(download.advance, self._tell)
            data = download.data
        file = io.BytesIO(zstandard.decompress(data))
        return torch.load(file, map_location="cpu", weights_only=True)["reply"]
