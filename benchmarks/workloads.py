"""The three standard workloads. Both the peer's environment and ours import this."""

from pathlib import Path
from typing import NamedTuple

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LONGEST_EDGE = 1024
CAPTION_PROMPT = "Describe this image in detail."
_THINGS = ["person", "dog", "car", "chair", "bottle", "tree", "window", "table"]


class Workload(NamedTuple):
    rows: int  # At --scale 1.
    tokens: int
    peer_batches: tuple[int, ...]  # The peer is timed at each size, and its best is taken.


WORKLOADS = {
    "caption": Workload(rows=8, tokens=48, peer_batches=(1, 4, 8)),
    "ask": Workload(rows=16, tokens=16, peer_batches=(1, 8)),
    "text": Workload(rows=64, tokens=64, peer_batches=(16, 32, 64)),
}


def find_photos(folder: Path) -> list[Path]:
    photos = sorted(folder.absolute().glob("*.jpg"))
    if not photos:
        raise SystemExit(f"{folder} has no .jpg files.")
    return photos


def questions(name: str, folder: Path, scale: int) -> list[tuple[Path | None, str]]:
    """Each row's photo and prompt. No photo is used twice, as that would be shared work."""
    photos, rows = find_photos(folder), WORKLOADS[name].rows * scale
    if name == "caption":
        return [(photo, CAPTION_PROMPT) for photo in photos[:rows]]
    if name == "ask":
        asked = [f"Where is the {thing} in this image?" for thing in _THINGS]
        return [(photo, question) for photo in photos for question in asked][:rows]
    return [(None, f"Write story number {i} about a {_THINGS[i % 8]}.") for i in range(rows)]
