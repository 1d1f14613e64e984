"""Finds the boxes in an answer, as models really write them. It knows no scale and no truth.

An answer is scanned rather than parsed as JSON, because it may have prose around it, repeat a key,
or be cut off. Only a box whose closing bracket is there counts.
"""

import json
import re
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_NUMBER = r"-?(?:\d{1,12}(?:\.\d{0,24})?|\.\d{1,24})(?:[eE][-+]?\d{1,2})?"
_ITEM = rf"""\s*+["']?{_NUMBER}["']?\s*+"""
_POINT = rf"[(\[]{_ITEM},{_ITEM}[)\]]"
_STRING = r""""(?:[^"\\\n]|\\.){0,999}+"|'(?:[^'\\\n]|\\.){0,999}+'"""
_PIECE = re.compile(
    rf"(?P<box>[(\[]{_ITEM}(?:,{_ITEM}){{3}},?\s*+[)\]]|{_POINT}\s*+,\s*+{_POINT})"
    r"|(?P<bins>(?:<loc\d{4}>){4})(?:<seg\d+>)*+(?P<after>[^;<\n]*)"
    r"|(?:<ref>|<\|object_ref_start\|>)(?P<before>[^<]*+)<"
    rf"""|["'](?P<key>[^"'\n]{{1,80}}+)["']\s*+:\s*+(?P<value>{_STRING}|{_NUMBER})?"""
    r"|(?P<brace>[{}])"
)
# A short cut through the pieces of the commonest form, and the list or fence that leads up to it.
_PLAIN = r"\s*+(\d{1,12}+(?:\.\d{1,24}+)?+)\s*+"
_USUAL = re.compile(
    rf"""[\s\[,`a-z]*+\{{\s*+"(\w{{1,80}}+)":\s*+(\[{_PLAIN},{_PLAIN},{_PLAIN},{_PLAIN}\]),"""
    r"""\s*+"label":\s*+"([^"\\\n\ud800-\udfff]{0,999}+)"\s*+\}"""
)
_BOX_KEY = re.compile(r"(?:^|[\W_]|bounding)b?box|coord|position|location|region")
_NAME = re.compile(r"[\s\],;]*+(\w[\w\s'-]{0,60}?)[\s:\[]*")  # All that is between two boxes.
_LABEL_KEYS = {"label", "name", "category", "class", "class_name", "object"}
_SCORE_KEYS = {"score", "confidence"}


@dataclass(slots=True)
class Written:
    numbers: list[float]  # Four, as they stand.
    span: tuple[int, int]  # Of the numbers, in the text.
    key: str | None  # The JSON key that it is under.
    label: str | None = None
    score: float | None = None  # A confidence that the answer itself gives.


class _Note(NamedTuple):
    place: int
    value: Any


@dataclass(slots=True)
class _Scope:
    """A JSON object, or all that is outside any."""

    key: str | None = None
    boxes: list[Written] = field(default_factory=list)
    labels: list[_Note] = field(default_factory=list)
    scores: list[_Note] = field(default_factory=list)

    def close(self) -> None:
        """With repeated keys, every label is on the side of its box that the first one is."""
        if not self.boxes:
            return
        for name, notes in ("label", self.labels), ("score", self.scores):
            places = [note.place for note in notes]
            for box in self.boxes if notes else ():
                index = bisect_left(places, box.span[0]) - (places[0] < self.boxes[0].span[0])
                if index < len(notes):
                    setattr(box, name, notes[index].value)


def find_boxes(text: str) -> list[Written]:
    boxes: list[Written] = []
    _, _, answer = text.rpartition("</think>")  # What comes before may hold rejected drafts.
    scopes, at = [_Scope()], len(text) - len(answer)
    while usual := _USUAL.match(text, at):
        key, _, *four, label = usual.groups()
        boxes.append(Written(list(map(float, four)), usual.span(2), key, label))
        at = usual.end()
    while piece := _PIECE.search(text, at):
        scope, before, at = scopes[-1], text[at : piece.start()], piece.end()
        if kind := "box" if piece["box"] else "bins" if piece["bins"] else None:
            numbers = list(map(float, re.findall(_NUMBER, piece[kind])))
            label = (piece["after"] or "").strip() or None
            if piece["box"] and len(scopes) == 1 and (named := _NAME.fullmatch(before)):
                scope.labels.append(_Note(piece.start() - 1, named[1]))
            boxes.append(Written(numbers, piece.span(kind), scope.key, label))
            scope.boxes.append(boxes[-1])
        elif piece["before"]:
            scope.labels.append(_Note(piece.start(), piece["before"].strip()))
        elif piece["key"]:
            scope.key, value = piece["key"], piece["value"]
            name = scope.key.lower()
            if value and name in _LABEL_KEYS:
                scope.labels.append(_Note(piece.start(), _unquoted(value)))
            elif value and name in _SCORE_KEYS and re.fullmatch(_NUMBER, _unquoted(value)):
                scope.scores.append(_Note(piece.start(), float(_unquoted(value))))
            elif value and _BOX_KEY.search(name):
                at = piece.start("value")  # A box in a string.
        elif piece["brace"] == "{":
            scopes.append(_Scope())
        elif piece["brace"] and len(scopes) > 1:
            scopes.pop().close()
    for scope in scopes:
        scope.close()

    # Where some are named as boxes, other numbers are an example in prose, a colour or the like.
    if keyed := [box for box in boxes if _BOX_KEY.search((box.key or "").lower())]:
        return keyed
    for box in boxes:
        box.label = box.label or box.key
    return boxes


def _unquoted(value: str) -> str:
    try:
        return str(json.loads(value, strict=False)).encode(errors="replace").decode()
    except ValueError:
        return value.strip("\"'")
