"""Pictures into a net, and a net's results into pictures."""

import colorsys
import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from convgen.base import limits
from convgen.errors import SpecError
from convgen.frontends.spec.header import Image as Preparation
from convgen.ir.dtypes import Array, DType
from convgen.ir.shapes import Shape, is_open, show


@dataclass(frozen=True)
class Picture:
    tensor: Array  # one sample of the net's input: normalised, or the pixels themselves
    view: Image.Image  # the part that the net sees, at the file's resolution


def prepare(path: Path, how: Preparation, shape: Shape, dtype: DType = DType.FLOAT32) -> Picture:
    """`shape` and `dtype` are those of the net's input. Integers are pixels from 0 to 255."""
    if len(shape) == 4 and shape[1] not in (1, 3) and shape[3] in (1, 3):
        planar = prepare(path, how, (shape[0], shape[3], *shape[1:3]), dtype)
        return Picture(np.moveaxis(planar.tensor, 1, 3), planar.view)
    if dtype.is_integer and not dtype.holds(DType.UINT8):
        raise SpecError(f"{path}: the net takes {dtype}, which cannot hold its pixels; give a .npy file")
    if dtype.is_integer and (any(how.mean) or set(how.std) != {1}):
        raise SpecError(
            f"the net takes pixels as {dtype}, so [image] cannot normalise them; let a layer do it"
        )
    if len(shape) != 4 or shape[1] not in (1, 3):
        raise SpecError(f"{path}: a picture suits an input of 1 or 3 channels in 2D, not {show(shape)}")
    colours = _read(path)
    planes = colours if shape[1] == 3 else np.tensordot([0.299, 0.587, 0.114], colours, 1)[None]
    own_size = colours.shape[1:]
    height, width = _resized(own_size, how, shape[2:])
    crop_height, crop_width = _pair("crop", how.crop) if how.crop else (height, width)
    if height * width > limits.PICTURE_PIXELS or crop_height > height or crop_width > width:
        raise SpecError(
            f"{path}: [image] makes it {height}x{width}, which must cover the crop and stay within "
            f"{limits.PICTURE_PIXELS:,} pixels; change resize or crop"
        )
    top, left = round((height - crop_height) / 2), round((width - crop_width) / 2)
    box = (left, top, left + crop_width, top + crop_height)

    method = Image.Resampling[how.interpolation.upper()]
    # An 8-bit picture is resized in 8 bits, as in training. That rounding moves a probability by over 0.01.
    levels = planes.astype(np.float32) * 255
    if np.abs(levels - np.rint(levels)).max() < 1e-3:
        levels = np.rint(levels).astype(np.uint8)
    scaled = [Image.fromarray(plane).resize((width, height), method) for plane in levels]
    cropped = (np.stack([np.asarray(plane.crop(box), np.float32) for plane in scaled]) / 255).clip(0, 1)
    mean, std = _per_channel(how, shape[1])
    zoom = (own_size[1] / width, own_size[0] / height) * 2
    x1, y1, x2, y2 = (edge * factor for edge, factor in zip(box, zoom, strict=True))
    tensor = dtype.store(np.rint(cropped * 255)) if dtype.is_integer else (cropped - mean) / std
    return Picture(tensor[None], _to_image(colours).crop((x1, y1, x2, y2)))


def draw_picture(planes: Array, how: Preparation, input_channels: int) -> Image.Image:
    """Pixels, or from 0 to 1. Floats with the input's channels are taken to be normalised as it was."""
    if planes.dtype == np.uint8:
        return _to_image(planes / 255)
    if len(planes) == input_channels:
        mean, std = _per_channel(how, input_channels)
        planes = planes * std + mean
    return _to_image(planes)


def draw_labels(labels: Array, size: tuple[int, int] | None) -> Image.Image:
    """A colour for each class. Up to 256 classes go through a palette, so that the pixels are the labels."""
    palette = np.array([_colour(label) for label in range(max(int(labels.max()) + 1, 256))], np.uint8)
    if len(palette) > 256:
        image = Image.fromarray(palette[labels])
    else:
        image = Image.fromarray(labels.astype(np.uint8))
        image.putpalette(palette.tobytes())
    return image.resize(size or image.size, Image.Resampling.NEAREST)


def draw_boxes(view: Image.Image, boxes: Array, names: Sequence[str]) -> Image.Image:
    """Rows of x1, y1, x2, y2 as fractions of the picture, score and class; a name for each row."""
    image = view.copy()
    pen = ImageDraw.Draw(image)
    for (*corners, score, label), name in zip(boxes, names, strict=True):
        points = np.nan_to_num(corners).reshape(2, 2).clip(0, 1) * (np.array(image.size) - 1)
        (x1, y1), (x2, y2) = points.min(0), points.max(0)
        colour = _colour(int(label) + 1)
        pen.rectangle((x1, y1, x2, y2), outline=colour, width=max(min(image.size) // 200, 1))
        pen.text((x1 + 3, y1 + 2), f"{name} {score:.2f}", fill=colour, stroke_width=1, stroke_fill="black")
    return image


def encoded(image: Image.Image, path: Path) -> bytes:
    """In the format that the path's suffix names."""
    format, file = Image.registered_extensions()[path.suffix.lower()], io.BytesIO()
    try:
        (image if format == "PNG" else image.convert("RGB")).save(file, format)
    except (OSError, ValueError) as error:
        raise SpecError(f"cannot write {path}: {error}; write a .png picture") from None
    return file.getvalue()


def can_write(path: Path) -> bool:
    return Image.registered_extensions().get(path.suffix.lower()) in Image.SAVE


def _read(path: Path) -> Array:
    """Upright red, green and blue planes, from 0 to 1. What is transparent shows white."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            file = Image.open(path)
        with file:
            if file.width * file.height > limits.PICTURE_PIXELS:
                raise SpecError(
                    f"{path}: larger than the limit for a picture, {limits.PICTURE_PIXELS:,} pixels"
                )
            colours, opacity = _planes(file)
    except UnidentifiedImageError:
        raise SpecError(
            f"{path}: cannot read it as a picture: its format or its kind of pixel is unknown"
        ) from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise SpecError(f"{path}: cannot read it as a picture: {error}") from None
    return np.broadcast_to(colours * opacity + (1 - opacity), (3, *opacity.shape))


def _planes(file: Any) -> tuple[Array, Array]:
    """Colours or grey, and opacity. Pillow's own conversion is right only for unsigned 8-bit samples."""
    packing = file.tile[0][3] if file.format == "PNG" and file.tile else None
    if fault := _fault(file, packing):
        raise ValueError(f"{fault}; save it as a PNG, or scale its values and give a .npy file")
    clear = file.info.get("transparency")
    if packing in ("L;2", "L;4") and clear is not None:  # Pillow stretches the pixels, but not this
        file.info["transparency"] = clear * 255 // (2 ** int(packing[-1]) - 1)
    if packing == "LA;16B":  # all four bytes, where Pillow would drop the lower two
        file.tile = [(*file.tile[0][:3], "RGBA")]
        grey, opacity = np.moveaxis(np.array(ImageOps.exif_transpose(file)).view(">u2"), 2, 0) / np.float32(
            65535
        )
        return grey, opacity
    image = ImageOps.exif_transpose(file)
    if not file.mode.startswith(("I", "F")):
        planes = np.asarray(image.convert("RGBA"), np.float32).transpose(2, 0, 1) / 255
        return planes[:3], planes[3]

    tags, levels = getattr(file, "tag_v2", {}), np.asarray(image, np.float32)
    grey = levels / (1 if file.mode == "F" else 2 ** tags.get(Tag.BitsPerSample, (16,))[0] - 1)
    if not 0 <= grey.min() <= grey.max() <= 1:
        raise ValueError("its values have no known range; scale them, and give a .npy file")
    white_is_zero = tags.get(Tag.PhotometricInterpretation) == 0
    return 1 - grey if white_is_zero else grey, (levels != clear).astype(np.float32)


def _fault(file: Any, packing: str | None) -> str | None:
    """Why its pixels would be misread."""
    if packing == "RGB;16B" and "transparency" in file.info:
        return "a transparent colour of 16 bits is not supported"
    if file.format != "TIFF":
        is_known = file.format in ("PNG", "PPM", "JPEG2000") or not file.mode.startswith(("I", "F"))
        return None if is_known else f"the values of a {file.format} file have no known range"
    tags = file.tag_v2
    bits, is_signed = tags.get(Tag.BitsPerSample, (1,))[0], 2 in tags.get(Tag.SampleFormat, ())
    is_compressed = tags.get(Tag.Compression, 1) != 1
    if is_signed or file.mode == "I":
        return f"{'signed ' * is_signed}{bits}-bit integers have no known range"
    if file.mode == "F" and is_compressed and tags.prefix == b"MM":
        return "compressed big-endian floats are not supported"
    if bits > 8 and tags.get(Tag.PlanarConfiguration) == 2 and not is_compressed and file.mode != "F":
        return f"separate planes of {bits} bits are not supported"
    return None


def _resized(own: Shape, how: Preparation, wanted: Shape) -> Shape:
    if how.resize is None:
        return own if how.crop else _fitted(own, wanted)
    if len(how.resize) == 1:
        return tuple(size * how.resize[0] // min(own) for size in own)
    return _pair("resize", how.resize) if how.resize else own


def _fitted(own: Shape, wanted: Shape) -> Shape:
    """A named size is the picture's own. Beside a fixed side, it keeps the picture's proportions."""
    zoom = next((side / had for side, had in zip(wanted, own, strict=True) if not is_open(side)), 1)
    return tuple(
        max(round(had * zoom), 1) if is_open(side) else side for side, had in zip(wanted, own, strict=True)
    )


def _pair(key: str, sizes: Shape) -> Shape:
    if len(sizes) > 2:
        raise SpecError(f"key 'image.{key}': give one number, or the height and the width")
    return sizes * (2 // len(sizes))


def _per_channel(how: Preparation, channels: int) -> tuple[Array, Array]:
    if not {len(how.mean), len(how.std)} <= {1, channels}:
        raise SpecError(f"keys 'image.mean' and 'image.std': give one number, or {channels}")
    return np.array(how.mean, np.float32)[:, None, None], np.array(how.std, np.float32)[:, None, None]


def _to_image(planes: Array) -> Image.Image:
    pixels = np.rint(np.nan_to_num(planes.astype(np.float32)).clip(0, 1) * 255).astype(np.uint8)
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def _colour(label: int) -> tuple[int, ...]:
    """Black for 0, the usual background. Steps of the golden ratio keep the other hues apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618034 % 1, 0.8, label > 0))
