"""Videos, from a file or a list of frames, as the few upright frames that a model is shown."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from vlm_lens.data.photos import load_photo
from vlm_lens.errors import InputError

SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".ogv", ".wmv"}
DEFAULT_FRAMES = 8


@dataclass(frozen=True)
class Clip:
    """The frames shown. `indices` are their places in the whole video, of `total` frames at `fps` a second."""

    frames: list[Image.Image]
    indices: list[int]
    fps: float
    total: int

    @property
    def times(self) -> list[float]:
        return [index / self.fps for index in self.indices]

    @property
    def metadata(self) -> dict[str, Any]:
        """As transformers' video processors take it. Some models write these times into the prompt."""
        timing = {"fps": self.fps, "duration": self.total / self.fps}
        return {"total_num_frames": self.total, "frames_indices": list(self.indices), **timing}


@dataclass(frozen=True)
class Video:
    """A video, given wherever a photo can be. It stays unread until its sample is prepared.

    source  a file, a list of photos, or an array of frames
    frames  the most to show, evenly spaced: by default 8 of a file, and all of a list
    fps     the source's frames a second: by default the file's own, and 1 for a list
    """

    source: Any
    frames: int | None = None
    fps: float | None = None

    def __post_init__(self) -> None:
        if self.frames is not None and not (isinstance(self.frames, int) and self.frames > 0):
            raise InputError(
                f"A video's `frames` is how many to show, at least 1, but got {self.frames!r:.60}."
            )
        if self.fps is not None and not (isinstance(self.fps, int | float) and 0 < self.fps < math.inf):
            raise InputError(f"A video's `fps` must be a positive number, but got {self.fps!r:.60}.")

    def read(self) -> Clip:
        if isinstance(self.source, str | os.PathLike):
            clip = _read_file(Path(self.source).expanduser(), self.frames or DEFAULT_FRAMES, self.fps)
        elif (isinstance(self.source, list | tuple) or getattr(self.source, "ndim", 0) == 4) and len(
            self.source
        ):
            total = len(self.source)
            indices = _spread(total, self.frames or total)
            clip = Clip([load_photo(self.source[i]) for i in indices], indices, self.fps or 1.0, total)
        else:
            raise InputError(
                f"A video is a file or a list of at least one frame, but got {self.source!r:.60}."
            )
        if len(sizes := {frame.size for frame in clip.frames}) > 1:
            raise InputError(f"A video's frames must be of one size, but got {sorted(sizes)}. Resize them.")
        return clip


def is_video(source: Any) -> bool:
    named = isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in SUFFIXES
    return named or isinstance(source, Video)


def as_video(source: Any) -> Video:
    return source if isinstance(source, Video) else Video(source)


def _spread(total: int, count: int) -> list[int]:
    """The middle frame of each of `count` equal stretches."""
    count = min(count, total)
    return [(2 * i + 1) * total // (2 * count) for i in range(count)]


def _read_file(path: Path, count: int, fps: float | None) -> Clip:
    import av

    if not path.is_file():
        raise InputError(f"No such video: {path}. Check the path. URLs aren't fetched.")
    try:
        with _open(path) as file:
            if not file.streams.video:
                raise InputError(f"{path} has no video stream. Replace or remove it.")
            stream = file.streams.video[0]
            rate = float(stream.average_rate or stream.guessed_rate or 1)
            # Headers often omit or misstate the count, and packets are cheap to count.
            total = sum(1 for packet in file.demux(stream) if packet.size)
        frames, seconds, decoded = _decode(path, _spread(total, count))
        if decoded != total:  # an edit list hides some packets
            total = decoded
            frames, seconds, _ = _decode(path, _spread(total, count))
    except av.FFmpegError as error:
        raise InputError(
            f"{path} can't be read as a video ({error.strerror}). Replace or remove it."
        ) from None
    if not frames:
        raise InputError(f"{path} holds no frames. Replace or remove it.")
    if fps or None in seconds:
        return Clip(frames, _spread(total, count), fps or rate, total)
    # By the clock, since phones record at a varying rate.
    return Clip(frames, [round(second * rate) for second in seconds], rate, total)


def _decode(path: Path, wanted: list[int]) -> tuple[list[Image.Image], list[Any], int]:
    """The wanted frames, their times from the start, and the number of frames in the file."""
    frames, seconds, start, index = [], [], None, -1
    with _open(path) as file:
        for index, frame in enumerate(file.decode(video=0)):
            start = frame.time if start is None else start
            if index in wanted:
                frames.append(frame.to_image().rotate(frame.rotation, expand=True))
                seconds.append(None if frame.time is None else frame.time - start)
    return frames, seconds, index + 1


def _open(path: Path) -> Any:
    import av

    # A playlist under a video's name could otherwise make FFmpeg fetch what it lists.
    return av.open(str(path.resolve()), options={"protocol_whitelist": "file"}, metadata_errors="ignore")
