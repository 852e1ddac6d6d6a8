"""An environment and a tool that return images."""

import random

from PIL import Image


def _picture(seed):
    return Image.frombytes("RGB", (24, 16), random.Random(seed).randbytes(24 * 16 * 3))


class Slides:
    """Shows an image at the start and after each turn, in each of the ways that an environment may."""

    def reset(self, seed):
        self.shown = 0
        return [_picture(seed), "Look."]

    def step(self, text):
        self.shown += 1
        picture = _picture(text)
        message = {"role": "user", "content": [{"type": "text", "text": "Now "}, {"type": "image", "image": picture}]}
        return (picture if self.shown == 1 else [message]), sum(map(str.isalpha, text)), self.shown == 3


def draw(seed: int) -> list:
    """Draw a picture.

    Args:
        seed: Which one.
    """
    return [{"type": "image", "image": _picture(seed)}, {"type": "text", "text": "drawn"}]
