"""Turn what an environment or a tool returns into text, with a mark for each image in it."""

from collections.abc import Callable
from typing import Any

from PIL import Image

from algorithms.images.marks import Mark

AddImage = Callable[[Image.Image], Mark]


def with_images_marked(value: Any, add: AddImage) -> Any:
    """Replace an image, or a list that holds one, by text with marks. Chat messages get that done to their content.

    An image is a PIL image, or a block such as {"type": "image", "image": image}. Any other value stays as it is.
    """
    if isinstance(value, dict) and "role" in value and "content" in value:
        return value | {"content": with_images_marked(value["content"], add)}
    parts = list(value) if isinstance(value, list | tuple) else [value]
    if any(_image_in(part) is not None for part in parts):
        return "".join(_text_of(part, add) for part in parts)
    if isinstance(value, list | tuple) and any(isinstance(part, dict) and "role" in part for part in parts):
        return [with_images_marked(part, add) for part in parts]
    return value


def _image_in(part: Any) -> Image.Image | None:
    image = part.get("image") if isinstance(part, dict) and part.get("type") == "image" else part
    return image if isinstance(image, Image.Image) else None


def _text_of(part: Any, add: AddImage) -> str:
    if (image := _image_in(part)) is not None:
        return str(add(image))
    return str(part["text"] if isinstance(part, dict) and "text" in part else part)
