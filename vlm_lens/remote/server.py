"""An NDIF server: its model, what its faults mean, and retries. The key stays out of every message."""

from __future__ import annotations

import json
import re
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TypeVar

import httpx
import nnsight
import tenacity
import websocket
from nnsight.schema.response import Status

from vlm_lens.errors import RemoteError
from vlm_lens.remote.settings import Remote

T = TypeVar("T")
Tell = Callable[[str], None]  # is told how a job stands, and may raise to end it
TASK = "image-text-to-text"
SILENCE = 30.0  # seconds after which an answer that should be immediate is given up
PASSING = re.compile(r"try again|preempted|evicted|reconnecting|connection closed before", re.IGNORECASE)
TOO_LARGE = re.compile(r"exceeded the execution timeout|out of memory|OutOfMemory", re.IGNORECASE)


class Passing(RemoteError):
    """A fault that may be gone at the next try."""


class TooLarge(RemoteError):
    """A job that may pass with fewer samples."""


class Server:
    def __init__(self, settings: Remote, name: str, revision: str | None) -> None:
        self.settings = settings
        self.name = name
        self.revision = revision
        self.host = (settings.host or nnsight.CONFIG.API.HOST).rstrip("/")

    @cached_property
    def model_key(self) -> str:
        return self.retrying(self._find_model, lambda status: None)

    def retrying(self, attempt: Callable[[], T], tell: Tell) -> T:
        """Tries again after faults that may pass. What it raises in the end is not one of those."""
        spent: list[float] = []

        def timed() -> T:
            started = time.monotonic()
            try:
                with self._translated():
                    return attempt()
            finally:
                # A long job that was cut off must not use up the patience for its next try.
                spent.append(min(time.monotonic() - started, SILENCE))

        patience = self.settings.retry_seconds
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Passing),
            wait=tenacity.wait_exponential(max=60),
            stop=lambda state: sum(spent) + state.idle_for + state.upcoming_sleep > patience,
            before_sleep=lambda state: tell(f"retrying in {state.upcoming_sleep:.0f} s"),
            reraise=True,
        )
        try:
            return retrying(timed)
        except Passing as fault:
            waited = sum(spent) + retrying.statistics["idle_for"]
            raise RemoteError(
                f"The NDIF server at {self.host} still fails after {waited:.0f} s of trying: {fault} "
                "Check NDIF_HOST and that the server is up, then run again: finished jobs are kept."
            ) from None

    def _find_model(self) -> str:
        """The key under which the server holds the model, or would load it."""
        answer = httpx.get(f"{self.host}/status", headers=self.headers(), timeout=SILENCE).raise_for_status()
        listed = [entry for entry in answer.json()["deployments"].values() if entry.get("repo_id")]
        same = [entry for entry in listed if entry["repo_id"].lower() == self.name.lower()]
        for entry in same:
            revision_fits = (entry.get("revision") or "main") == (self.revision or "main")
            if entry.get("model_key") and entry.get("task") in (TASK, None) and revision_fits:
                return str(entry["model_key"])
        if not same:
            # It may still load it on demand, and only trying can tell.
            running = sorted({entry["repo_id"] for entry in listed if entry.get("deployment_level") == "HOT"})
            warnings.warn(
                f"{self.host} doesn't list {self.name}, so it is asked to load it. It is running "
                f"{', '.join(running) or 'no model'}.",
                stacklevel=2,
            )
        described = {
            "repo_id": same[0]["repo_id"] if same else self.name,
            "revision": self.revision,
            "task": TASK,
        }
        return f"nnsight.modeling.transformers.TransformersModel:{json.dumps(described)}"

    def failure(self, description: str, status: Status) -> RemoteError:
        """For a job that ended in an error after it had that status."""
        description = self.clean(description)
        starting = status in (Status.PROVISIONING, Status.DEPLOYING) and "evicted" not in description
        if starting or "Could not deploy" in description:
            return RemoteError(
                f"{self.host} can't serve {self.name}: {description}\nChoose a model that `nnsight.status()` "
                "lists, ask its operators for this one, or host it yourself (docs/remote.md)."
            )
        last = description.strip().rpartition("\n")[2]
        if TOO_LARGE.search(last):
            return TooLarge(last)
        if PASSING.search(last):
            return Passing(last)
        return RemoteError(f"The job failed at {self.host}:\n{description}")

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except httpx.HTTPStatusError as error:
            raise self._refusal(error.response.status_code, error.response) from None
        except websocket.WebSocketBadStatusException as error:
            raise self._refusal(error.status_code, None) from None
        except (httpx.HTTPError, websocket.WebSocketException, OSError) as error:
            raise Passing(f"{self.clean(str(error)) or type(error).__name__}.") from None
        except (json.JSONDecodeError, KeyError):
            raise RemoteError(
                f"{self.host} doesn't answer as an NDIF server does. Check NDIF_HOST."
            ) from None

    def _refusal(self, code: int, response: httpx.Response | None) -> RemoteError:
        body = "" if response is None else response.text[:500]
        detail = self.clean(body) or "no reason given"
        if code in (401, 403) or "API key" in detail:
            return RemoteError(
                f"{self.host} refused the request ({code}: {detail}). Set NDIF_API_KEY to a key from "
                "https://login.ndif.us, or run `nnsight login`."
            )
        if code == 413:
            return TooLarge("The server refused an upload of this size.")
        if code in (408, 429) or code >= 500:
            return Passing(f"It answered {code}: {detail}.")
        return RemoteError(
            f"{self.host} answered {code}: {detail}. Check NDIF_HOST and your nnsight's version."
        )

    def headers(self) -> dict[str, str]:
        return {"ndif-api-key": key} if (key := _key()) else {}

    def clean(self, text: str) -> str:
        """Servers quote a key that they refuse."""
        return text.replace(_key(), "<your key>") if _key() else text


def _key() -> str:
    return str(nnsight.CONFIG.API.APIKEY or "").strip()
