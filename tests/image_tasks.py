"""A tiny task with images."""

import json

from tests.support import merged
from tests.tiny_families import noise


def write_image_task(folder, inputs, model):
    """The overrides of the tiny task, on rows with one image, with two, and every third with none."""
    rows = []
    for number in range(9):
        names = [f"picture {number}-{at}.png" for at in range(number % 3)]
        for at, name in enumerate(names):
            noise([number, at], 16 + 16 * at).save(folder / name)
        rows.append({"prompt": f"Row {number}?", "images": names, "completion": "a" * (1 + number % 3)})
    (folder / "pictures.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    lengths = ["rollout.max_completion_length=12", f"reward.function={folder / 'scripted_reward.py'}:share_of_letters"]
    return merged(inputs, [f"model.path={model}", f"dataset.path={folder / 'pictures.jsonl'}", *lengths])
