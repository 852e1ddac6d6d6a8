"""The reader of `dataset=dots`: drawn pictures of a few dots to count, which cannot be answered without looking."""

import itertools
import random
from collections.abc import Iterable

from PIL import Image, ImageDraw

from algorithms.data.maths import Maths
from algorithms.data.sources import Row

USUAL_ROWS = 88
MOST_DOTS = 4
CELLS = 3  # along each side of a picture. A cell holds at most one dot
CELL_PIXELS = 64
COLOURS = ("red", "green", "blue", "orange", "purple", "black")


class Dots(Maths):
    """The maths reader that, without a path, draws pictures of 1 to 4 dots, each number equally often."""

    def rows(self, path: str | None, split: str) -> Iterable[Row]:
        if path is not None:
            return super().rows(path, split)
        counts = ((number, 1 + number % MOST_DOTS) for number in range(self.config.limit or USUAL_ROWS))
        return (
            Row(
                f"dots row {number + 1}",
                {"problem": "How many dots are there?", "image": drawn_dots(number, count), "answer": count},
            )
            for number, count in counts
        )


def drawn_dots(seed: int, count: int) -> Image.Image:
    """A white picture with so many dots, of random places, sizes and colours."""
    draw = random.Random(seed)
    picture = Image.new("RGB", (CELLS * CELL_PIXELS, CELLS * CELL_PIXELS), "white")
    for cell in draw.sample(list(itertools.product(range(CELLS), repeat=2)), count):
        radius = draw.randint(12, 22)
        centre = [CELL_PIXELS * index + draw.randint(radius + 2, CELL_PIXELS - radius - 2) for index in cell]
        ImageDraw.Draw(picture).circle(centre, radius, fill=draw.choice(COLOURS))
    return picture
