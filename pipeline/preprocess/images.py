"""Decodes image bytes into the picture that a viewer would show."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from mlx_batch.pipeline.errors import RowError

# Pillow's other readers are little used, and one of them (EPS) starts Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
MOST_PIXELS = 250_000_000  # Phones take 200 million.
# Pillow warns at its limit, and refuses at twice that. Ours is checked before any pixel is read.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MOST_PIXELS)
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True, slots=True)
class Picture:
    """An image's bytes. Two are the same picture exactly when their bytes are."""

    key: bytes
    data: bytes = field(compare=False, repr=False)
    place: Any = field(default=None, compare=False)  # Of one that has yet to be fetched.

    @classmethod
    def of(cls, found: object) -> "Picture":
        """From bytes, or from a place. Until it is fetched, that stands for them."""
        if isinstance(found, bytes):
            return cls(hashlib.sha256(found).digest(), found)
        return cls(hashlib.sha256(str(found).encode()).digest(), b"", found)

    def size(self) -> tuple[int, int]:
        """The upright width and height, from the header where the format allows."""
        with _opened(self.data) as image:
            sideways = _orientation(image, self.data) in (5, 6, 7, 8)
            return (image.height, image.width) if sideways else image.size

    def decode(self, draft_edge: int | None = None) -> Image.Image:
        """The first frame: upright, in RGB, on white. A draft may be as small as that edge."""
        with _opened(self.data) as image:
            if draft_edge:
                image.draft(None, (draft_edge, draft_edge))
            turn = _TO_UPRIGHT.get(_orientation(image, self.data))
            picture = _in_rgb(image)
        return picture if turn is None else picture.transpose(turn)


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    formats: tuple[str, ...] = _FORMATS
    if data[4:8] == b"ftyp":
        import pi_heif  # Slow to import.

        pi_heif.register_heif_opener()
        formats += ("HEIF",)
    try:
        with Image.open(io.BytesIO(data), formats=formats) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise RowError(f"The image has more pixels than the limit of {MOST_PIXELS:,}.") from None
    except UnidentifiedImageError:
        raise RowError(
            f"The image is not in a known format: its {len(data)} bytes begin {data[:16]!r}."
        ) from None
    except Exception as error:  # Pillow's readers raise many types for damaged files.
        raise RowError(f"Cannot decode the image: {error}") from None


def _orientation(image: Image.Image, data: bytes) -> int:
    if image.format == "PNG" and not any(m in data for m in (b"eXIf", b"type exif", b"adobe.xmp")):
        return 1  # Pillow would decode the whole picture, to look past its end.
    if image.format != "TIFF":  # That reader turns the picture upright by itself.
        with suppress(Exception):  # Viewers show a picture with damaged EXIF data as stored.
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip to white.
        levels = np.asarray(image)
        grey = (levels.clip(0, 65535) >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        return Image.fromarray(grey).convert("RGB")
    if image.mode == "F":  # Grey from 0 to 1.
        image = image.point(lambda level: level * 255)
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # Inks look quite different without their profile.
            screen = ImageCms.createProfile("sRGB")
            image = (
                ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
                or image
            )
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    image.load()
    return image if image.mode == "RGB" else image.convert("RGB")  # Which would copy it.
