"""COCO's JSON files of boxes or captions, presented as a table with one row for each image."""

import hashlib
import json
from typing import Any

import pyarrow as pa

from mlx_batch.pipeline.dataset.slices import Source, source_of
from mlx_batch.pipeline.errors import UsageError
from mlx_batch.pipeline.storage import AnyPath

_OBJECT = pa.struct({"label": pa.string(), "bbox": pa.list_(pa.float64()), "iscrowd": pa.bool_()})
_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "image": pa.string(),
        "width": pa.int64(),
        "height": pa.int64(),
        "objects": pa.list_(_OBJECT),  # Null where no file has any box, as for a test split.
        "captions": pa.list_(pa.string()),
        "labels": pa.list_(pa.string()),  # Every category, whether or not the image has it.
        "label_ids": pa.list_(pa.int64()),
    }
)
_KEPT = {
    *("images", "annotations", "categories", "captions", "id", "file_name", "width", "height"),
    *("image_id", "category_id", "name", "bbox", "iscrowd", "caption"),
}


def open_coco(paths: list[AnyPath], images: AnyPath | None) -> Source:
    """Several files may describe the same images, as COCO's own for boxes and captions do."""
    rows: dict[Any, dict[str, Any]] = {}
    names: dict[int, str] = {}
    digest = hashlib.sha256()
    for path in paths:
        try:
            digest.update(data := path.read_bytes())
            # Outlines are most of a file, and would take gigabytes as Python objects.
            content = json.loads(data, object_hook=lambda d: {k: d[k] for k in d.keys() & _KEPT})
            _add(content, rows, names)
            shared = {"labels": list(names.values()), "label_ids": list(names)}
            if any("objects" in row for row in rows.values()):
                shared["objects"] = []
            table = pa.Table.from_pylist([shared | row for row in rows.values()], _SCHEMA)
        except (OSError, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(f"input.path: cannot read {path} as COCO JSON: {error}") from None
        except KeyError as error:
            raise UsageError(f"input.path: {path} is not COCO JSON: it lacks {error}.") from None
    return source_of(table, str(paths[0]), digest.hexdigest(), images or paths[0].parent)


def _add(content: Any, rows: dict[Any, dict[str, Any]], names: dict[int, str]) -> None:
    if not isinstance(content, dict):
        raise ValueError("it is not an object with 'images' and 'annotations'.")
    own_names = {each["id"]: each["name"] for each in content.get("categories", ())}
    names.update(own_names)
    for image in content["images"]:
        size = {side: image.get(side) for side in ("width", "height")}
        row = rows.setdefault(
            image["id"],
            {"id": str(image["id"]).removesuffix(".0"), "image": image["file_name"], **size},
        )
        if row["image"] != image["file_name"]:
            raise ValueError(
                f"the id {image['id']} is of both {row['image']} and {image['file_name']}."
            )
    for note in *content.get("annotations", ()), *content.get("captions", ()):
        if note["image_id"] not in rows:
            continue  # People make a subset by cutting the list of images alone.
        row = rows[note["image_id"]]
        if "caption" in note:
            row.setdefault("captions", []).append(note["caption"])
        if "bbox" in note:
            if (label := own_names.get(note["category_id"])) is None:
                raise ValueError(f"the category {note['category_id']} is not in 'categories'.")
            found = {"label": label, "bbox": note["bbox"], "iscrowd": bool(note.get("iscrowd"))}
            row.setdefault("objects", []).append(found)
