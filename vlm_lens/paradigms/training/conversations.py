"""LLaVA-format conversations: read, filtered by source, checked, and turned into training examples."""

from __future__ import annotations

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from vlm_lens import limits
from vlm_lens.data.paths import locate
from vlm_lens.data.photos import load_photo
from vlm_lens.data.questions.fields import as_list
from vlm_lens.data.text import first_few, json_items, known_keys
from vlm_lens.data.video import Video
from vlm_lens.errors import InputError
from vlm_lens.paradigms.models.model import IGNORED
from vlm_lens.paradigms.models.processor import IMAGE, VIDEO

SPEAKERS = {"system": "system", "human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant"}
MARK = re.compile(f"({IMAGE}|{VIDEO})\n?")  # the chat template writes the newline
FIELDS = ("id", "conversations", "image", "images", "video", "videos", "source", "data_source")
MOST_NAMED = 10


@dataclass(frozen=True)
class Conversation:
    """`name` says where it is in its file. `pictures` are (mark, path), in the order of their marks."""

    name: str
    source: str
    messages: list[dict[str, Any]]
    pictures: list[tuple[str, Path]]


def read_records(path: Path, images: Path | None = None, exclude: Sequence[str] = ()) -> list[Conversation]:
    """A JSON list or JSON Lines. Paths start at `images`, or beside the file. `exclude` holds globs of sources."""
    if not locate(path).is_file():
        raise InputError(
            f"No training data at {path}. Name it in the config, or with --set stages.0.data=FILE."
        )
    records = []
    problems = []
    sources = set()
    for place, item in json_items(path):
        item = known_keys(item, FIELDS) if isinstance(item, dict) else item
        name = f"{place} (id {item['id']!r:.60})" if isinstance(item, dict) and "id" in item else place
        try:
            record = _record(name, item, images or path.parent)
        except InputError as error:
            problems.append(f"{name}: {error}")
            continue
        sources.add(record.source)
        if not any(_matches(record.source, pattern) for pattern in exclude):
            records.append(record)
    refuse(path, problems)
    for pattern in exclude:  # a misspelt source would otherwise stay in the mixture
        if not any(_matches(source, pattern) for source in sources):
            raise InputError(f"No source in {path} matches {pattern!r}. It has {sorted(sources)!r:.600}.")
    if not records:
        raise InputError(f"{path} leaves no record to train on.")
    return records


class UnusableRecords(InputError):
    def __init__(self, path: Path, problems: list[str]) -> None:
        lines = first_few(problems, MOST_NAMED)
        super().__init__(f"{path} has {len(problems)} unusable record(s). Mend or remove them:{lines}")
        self.problems = problems


def refuse(path: Path, problems: list[str]) -> None:
    if problems:
        raise UnusableRecords(path, problems)


def _matches(source: str, pattern: str) -> bool:
    return fnmatchcase(source.lower(), pattern.lower())


def _record(name: str, item: Any, root: Path) -> Conversation:
    if not isinstance(item, dict) or not isinstance(item.get("conversations"), list):
        raise InputError("it needs 'conversations', a list of turns.")
    turns = [_turn(turn) for turn in item["conversations"]]
    first = int(bool(turns) and turns[0][0] == "system")
    roles = [role for role, _ in turns[first:]]
    if not roles or roles != ["user", "assistant"] * (len(roles) // 2):
        raise InputError("its turns must go human, gpt, human, gpt and end with gpt.")
    if any(role == "assistant" and (not text.strip() or MARK.search(text)) for role, text in turns):
        raise InputError("an answer is empty, or holds <image> or <video>.")
    limits.check("prompt_characters", sum(len(text) for _, text in turns), "it")
    files = {mark: _paths(item, key) for mark, key in ((IMAGE, "image"), (VIDEO, "video"))}
    limits.check("frames", len(files[IMAGE]), "it, with a frame for each photo,")
    if files[VIDEO] and not files[IMAGE]:  # LLaVA marks videos as images
        turns = [(role, text.replace(IMAGE, VIDEO)) for role, text in turns]
    if not any(MARK.search(text) for _, text in turns):
        turns[first] = ("user", "".join(mark * len(paths) for mark, paths in files.items()) + turns[first][1])
    marks = [mark for _, text in turns for mark in MARK.findall(text)]
    for mark, paths in files.items():
        if marks.count(mark) != len(paths):
            raise InputError(f"it has {marks.count(mark)} {mark} for {len(paths)} file(s).")
    folders = [PurePosixPath(path).parts[0] for paths in files.values() for path in paths if "/" in path]
    source = item.get("source") or item.get("data_source") or next(iter(folders), "")
    messages = [{"role": role, "content": _parts(text)} for role, text in turns]
    return Conversation(name, str(source), messages, [(mark, root / files[mark].pop(0)) for mark in marks])


def _turn(turn: Any) -> tuple[str, str]:
    turn = known_keys(turn, ("from", "value")) if isinstance(turn, dict) else turn
    speaker = str(turn.get("from")).strip().casefold() if isinstance(turn, dict) else ""
    if speaker not in SPEAKERS or not isinstance(turn.get("value"), str):
        raise InputError(
            f"a turn needs 'from' (human, gpt or system) and text as 'value', but is {turn!r:.60}."
        )
    if re.search("[\ud800-\udfff]", turn["value"]):
        raise InputError("its text holds half of a surrogate pair.")
    return SPEAKERS[speaker], turn["value"].strip()


def _paths(item: dict[str, Any], key: str) -> list[str]:
    value = item.get(f"{key}s") if item.get(key) is None else item[key]
    paths = as_list(value)
    if not all(isinstance(path, str) and PurePosixPath(path).parts and "\0" not in path for path in paths):
        raise InputError(f"'image' and 'video' are each a path or a list of paths, not {value!r:.60}.")
    return [path.replace("\\", "/") for path in paths]  # the first folder may name the source


def _parts(text: str) -> list[dict[str, str]]:
    pieces = [piece for piece in MARK.split(text) if piece]
    return [{"type": p[1:-1]} if p in (IMAGE, VIDEO) else {"type": "text", "text": p} for p in pieces]


class Examples:
    """A data set for the Trainer. `max_length` counts text tokens, so that every variant learns the same words."""

    def __init__(
        self, records: list[Conversation], processor: Any, max_length: int, in_memory: bool = False
    ) -> None:
        self.records = records
        self.processor = processor
        self.max_length = max_length
        self._kept: dict[int, dict[str, Any]] | None = {} if in_memory else None

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        if self._kept is not None and index in self._kept:
            return self._kept[index]
        record = self.records[index]
        ids, labels = self._text(record)
        example: dict[str, Any] = self.processor.arrange(
            ids, self.processor.pictures(record.pictures), labels
        )
        if self._kept is not None:
            self._kept[index] = example
        return example

    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        """Logits are made only from the first answer on, which as a rule spares all the image's."""
        batch: dict[str, Any] = self.processor.pad(examples)
        first = int((batch["labels"] != IGNORED).any(0).nonzero()[0])
        return {**batch, "logits_to_keep": batch["labels"].shape[1] - first + 1}

    def problems(self, share: slice = slice(None)) -> list[str]:
        """What is wrong with these records, found by decoding every file and tokenising every text."""
        indices = range(len(self))[share]
        with ThreadPoolExecutor() as pool:
            unread = list(pool.map(_unreadable, (self.records[index] for index in indices)))
        found = (
            (index, problem or self._untrainable(index))
            for index, problem in zip(indices, unread, strict=True)
        )
        return [f"{self.records[index].name}: {problem}" for index, problem in found if problem]

    def missing(self, share: slice = slice(None)) -> list[str]:
        files = ((record.name, path) for record in self.records[share] for _, path in record.pictures)
        return [f"{name}: {path} is gone." for name, path in files if not locate(path).is_file()]

    def _untrainable(self, index: int) -> str | None:
        try:
            self._text(self.records[index]) if self._kept is None else self[index]
        except InputError as error:
            return str(error)
        return None

    def _text(self, record: Conversation) -> tuple[list[int], list[int]]:
        """Ids, and labels that are ignored outside the answers and the token that ends each."""
        text = self._render(record.messages)
        spans = []
        for turn in (i for i, message in enumerate(record.messages) if message["role"] == "assistant"):
            before = self._render(record.messages[:turn], True)
            after = self._render(record.messages[: turn + 1])
            if not (after.startswith(before) and text.startswith(after.rstrip())):
                raise InputError("the chat template rewrites earlier turns, so its answers can't be found.")
            spans.append((len(before), len(after.rstrip())))
        encoded = self.processor.tokenize(text)
        ids = encoded["input_ids"][: self.max_length]
        offsets = encoded["offset_mapping"]
        labels = [
            token if any(start < last and end > first for first, last in spans) else IGNORED
            for token, (start, end) in zip(ids, offsets, strict=False)
        ]
        if set(labels) == {IGNORED} or ids[:-1].count(self.processor.image_token_id) != len(record.pictures):
            raise InputError(f"max_length={self.max_length} cuts off an image, or every answer.")
        return ids, labels

    def _render(self, messages: list[dict[str, Any]], open_reply: bool = False) -> str:
        options = {"chat_template": self.processor.chat_template, "add_generation_prompt": open_reply}
        return str(self.processor.tokenizer.apply_chat_template(messages, tokenize=False, **options))


def _unreadable(record: Conversation) -> str | None:
    try:
        for mark, path in record.pictures:
            if mark == IMAGE:
                load_photo(path)
            else:
                Video(path, 1).read()
    except InputError as error:
        return str(error)
    return None
