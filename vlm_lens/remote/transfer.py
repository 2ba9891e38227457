"""Bytes to and from a server, over a link of any speed. Only a link that stands still is a fault."""

from __future__ import annotations

import io

import httpx
from tqdm import tqdm

from vlm_lens.remote import server
from vlm_lens.remote.server import Passing, Tell


class Upload(io.BytesIO):
    """httpx sends a file in pieces, each with a timeout of its own. Bytes would go in one write over https."""

    def __init__(self, data: bytes, tell: Tell) -> None:
        super().__init__(data)
        self.size = len(data)
        self.is_sent = False
        self._tell = tell

    def read(self, size: int | None = -1) -> bytes:
        self._tell(_progress("sending", self.tell(), self.size))
        piece = super().read(size)
        self.is_sent = not piece
        return piece


class Download:
    """A file that is fetched over as many connections as it takes."""

    def __init__(self, address: str, tell: Tell) -> None:
        self.address = address
        self.data = bytearray()
        self.is_whole = False
        self._tell = tell
        self._furthest = 0

    def advance(self) -> None:
        """Fetches what it can. A lost connection raises only if it brought nothing new."""
        try:
            self._fetch()
            self.is_whole = True
        except httpx.TransportError as error:
            if len(self.data) <= self._furthest:
                store = httpx.URL(self.address).netloc.decode()  # the rest is a signed link
                raise Passing(
                    f"The reply can't be fetched from its object store, {store}: {error!r}."
                ) from None
            self._furthest = len(self.data)

    def _fetch(self) -> None:
        headers = {"Accept-Encoding": "identity"} | (
            {"Range": f"bytes={len(self.data)}-"} if self.data else {}
        )
        with httpx.stream("GET", self.address, headers=headers, timeout=server.SILENCE) as answer:
            if not answer.is_success:
                raise Passing(f"Its object store answered {answer.status_code}.")
            if answer.status_code != httpx.codes.PARTIAL_CONTENT:
                self.data.clear()
            size = len(self.data) + int(answer.headers.get("Content-Length", 0))
            for piece in answer.iter_bytes():
                self.data += piece
                self._tell(_progress("receiving", len(self.data), max(size, len(self.data))))


def _progress(verb: str, done: int, size: int) -> str:
    return f"{verb} {tqdm.format_sizeof(done, 'B')} of {tqdm.format_sizeof(size, 'B')}"
