"""Rows with images, in the layouts that datasets publish, through the plan."""

import base64
import copy
import io
import json
import struct
import zlib

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from PIL import Image

from algorithms.images.store import ImageStore, as_png
from tests.support import launch, merged, plan
from tests.tiny_families import noise

WIDE = "<|vision_start|>[6 image tokens]<|vision_end|>"
SQUARE = "<|vision_start|>[4 image tokens]<|vision_end|>"
STORED = {"bytes": as_png(noise(0)), "path": None}
DATA_URL = "data:image/png;base64," + base64.b64encode(STORED["bytes"]).decode()
TEXT = {"type": "text", "text": "See "}


@pytest.fixture
def words(tmp_path, monkeypatch, seeing_model):
    """A function that saves rows beside two image files, and gives the overrides that read them."""
    (tmp_path / "data" / "img").mkdir(parents=True)
    noise(0).save(tmp_path / "data" / "img" / "a.png")
    noise(1, 16, 16).save(tmp_path / "data" / "img" / "b.JPG", "JPEG")
    monkeypatch.chdir(tmp_path)

    def saved(rows, name="rows.jsonl", *more):
        file = tmp_path / "data" / name
        if name.endswith("parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
        elif rows:
            file.write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
        task = ["dataset=custom", "reward=repetition_penalty", f"dataset.path={file}", "dataset.eval_size=0"]
        return ["hardware=local", f"model.path={seeing_model('qwen3_vl')}", *task, *more]

    return saved


def question_in(found):
    return found["examples"][0]["prompt"].rpartition("user\n")[2].partition("<|im_end|>")[0]


def user(*content):
    return [{"role": "user", "content": list(content)}]


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("rows.jsonl", {"prompt": "What?", "image": "img/a.png"}, f"{WIDE}What?"),
        ("rows.jsonl", {"prompt": "What?", "Images": ["img/a.png", "img\\b.JPG"]}, f"{WIDE}{SQUARE}What?"),
        ("rows.jsonl", {"prompt": user(TEXT, {"type": "image"}), "image": "img/a.png"}, f"See {WIDE}"),
        ("rows.jsonl", {"prompt": user(TEXT, {"type": "image", "image": "img/b.JPG"})}, f"See {SQUARE}"),
        ("rows.jsonl", {"messages": user(TEXT, {"type": "image_url", "image_url": {"url": DATA_URL}})}, f"See {WIDE}"),
        (
            "rows.jsonl",
            {"messages": [{"role": "user", "content": "<image>\nWhy?"}], "images": ["img/a.png"]},
            f"{WIDE}\nWhy?",
        ),
        ("rows.jsonl", {"prompt": user(TEXT, {"type": "image", "image": DATA_URL}), "image": DATA_URL}, f"See {WIDE}"),
        ("rows.parquet", {"problem": "Find x.<image>", "images": [STORED], "answer": "3"}, f"Find x.{WIDE}"),
        (
            "rows.parquet",
            {
                "prompt": [{"role": "user", "content": "<image>x?"}],
                "images": [STORED],
                "reward_model": {"ground_truth": "3"},
            },
            f"{WIDE}x?",
        ),
    ],
    ids=["TRL", "TRL, several", "TRL, blocks", "a block's own", "OpenAI", "LLaVA", "named twice", "EasyR1", "verl"],
)
def test_an_image_goes_where_its_layout_says(words, name, row, expected):
    assert question_in(plan(*words([row], name))) == expected


@pytest.mark.parametrize(("name", "image"), [("rows.parquet", STORED), ("rows.jsonl", "img/a.png")])
def test_images_in_a_column_of_another_name_are_never_dropped_without_a_word(words, name, image):
    same = words([{"prompt": "What?", "picture": image}], name)
    assert "+dataset.columns.images=picture" in launch("plan", *same).err
    assert question_in(plan(*same, "+dataset.columns.images=picture")) == f"{WIDE}What?"
    assert question_in(plan(*same, "+dataset.columns.picture=")) == "What?"


@pytest.mark.parametrize("prompt", ["See ", "See <image>", user(TEXT, {"type": "image"})])
def test_a_run_may_train_on_the_text_alone(words, prompt):
    same = words([{"prompt": prompt, "image": "img/a.png"}], "rows.jsonl", "+dataset.columns.images=")
    assert question_in(plan(*same)).strip() == "See"


def test_a_table_names_its_images_by_path(words):
    table = 'prompt,images\r\nWhat?,"[""img/a.png"", ""img/b.JPG""]"\r\nNone?,\r\n'
    found = plan(*words(table, "rows.csv"))
    assert question_in(found) == f"{WIDE}{SQUARE}What?"
    assert found["images"] == {"count": 2, "tokens": 10, "most_tokens": 10, "largest": 6, "examples": 1}


def test_a_saved_dataset_is_read_without_decoding_its_images_through_datasets(words, tmp_path, monkeypatch):
    table = datasets.Dataset.from_list([{"problem": "<image>x?", "images": [noise(0)], "answer": "3"}])
    table.save_to_disk(tmp_path / "data" / "saved")
    monkeypatch.setattr(datasets.Image, "decode_example", lambda *_, **__: pytest.fail("it was decoded unchecked"))
    assert question_in(plan(*words(None, "saved"))) == f"{WIDE}x?"


def huge_png():
    """The header of an image of 100 million pixels, and none of those."""
    header = b"IHDR" + struct.pack(">IIBBBBB", 10_000, 10_000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


@pytest.mark.parametrize(
    ("content", "image", "cause"),
    [
        (None, "img/c.png", "the image img/c.png does not exist"),
        (STORED["bytes"][:200], "img/c.png", "is broken"),
        (b"<svg/>", "img/c.png", "is no PNG"),
        (huge_png(), "img/c.png", "has 10000x10000 pixels"),
        (as_png(noise(0, 300, 1)), "img/c.png", "takes no shape beyond 200:1"),
        (None, "scan_5", "the image scan_5 does not exist"),
        (None, "https://example.invalid/c.png", "is a URL, and none is fetched"),
        (None, ["img/a.png", "img/a.png"], "has 2 image(s), and its prompt has places for 1"),
    ],
    ids=["missing", "cut short", "no image", "too large", "too thin", "no suffix", "URL", "too many"],
)
def test_a_bad_image_is_refused_with_its_row(words, tmp_path, content, image, cause):
    if content:
        (tmp_path / "data" / "img" / "c.png").write_bytes(content)
    result = launch("plan", *words([{"prompt": "A", "image": "img/a.png"}, {"prompt": "<image>B", "image": image}]))
    assert result.code == 2
    assert "rows.jsonl line 2" in result.err
    assert cause in result.err


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["algo=dpo"], "do not take images"),
        (["algo=trl_grpo"], "do not take images"),
        (["model.vision=trained", "hardware.zero_stage=3", "hardware.processes=2"], "a trained vision tower"),
        (["+model.image_processor_kwargs.max_pixel=9"], "max_pixels"),
        (["+model.image_processor_kwargs.max_pixels=1M"], "The image processor cannot be used"),
        (["+model.image_processor_kwargs.max_pixels=0"], "The image processor cannot be used"),
        (["model.path=TEXT"], "has an image, and model.vision is off"),
        (["model.path=TEXT", "model.vision=trained"], "needs a model that sees"),
        (["algo.beta=0.1", "algo.ref_model=TEXT"], "does not read images as"),
    ],
)
def test_the_plan_refuses_what_cannot_be_done_with_images(words, tiny_model, more, cause):
    rows = [{"prompt": "A", "image": "img/a.png", "chosen": "a", "rejected": "b"}]
    result = launch("plan", *merged(words(rows), [word.replace("TEXT", str(tiny_model)) for word in more]))
    assert result.code == 2
    assert cause in result.err


def test_a_prompt_is_measured_with_its_images_and_never_cut(words):
    rows = [{"prompt": "A", "images": ["img/a.png"] * count} for count in (1, 9)]
    found = plan(*words(rows, "rows.jsonl", "dataset.max_prompt_length=60"))
    assert found["images"]["count"] == 1
    assert any("dropped because the prompt is over dataset.max_prompt_length=60" in one for one in found["warnings"])


def test_one_question_with_another_image_is_another_prompt_and_with_the_same_a_repeat(words):
    words([{"problem": "<image>x?", "image": "img/a.png", "answer": "1"}], "held.jsonl")
    rows = [{"problem": "<image>x?", "image": name, "answer": "1"} for name in ("img/a.png", "img/b.JPG")]
    found = plan(*merged(words(rows), ["dataset=math", "dataset.eval_path=data/held.jsonl"]))
    assert question_in(found).startswith(SQUARE)
    assert len(found["examples"]) == 1


def test_a_changed_image_file_makes_another_run(words, tmp_path):
    same = words([{"prompt": "A", "image": "img/a.png"}])
    before = plan(*same)["id"]
    assert plan(*same)["id"] == before
    noise(5).save(tmp_path / "data" / "img" / "a.png")
    assert plan(*same)["id"] != before


def test_a_model_with_a_text_class_loads_its_tower_only_for_images(words, seeing_model):
    def vision(row):
        return plan(*merged(words([row]), [f"model.path={seeing_model('qwen3_5')}"]))["config"]["model"]["vision"]

    assert [vision({"prompt": "A"}), vision({"prompt": "A", "image": "img/a.png"})] == ["off", "frozen"]


def test_a_reward_gets_its_rows_images_as_trl_gives_them(words, tmp_path):
    (tmp_path / "sizes.py").write_text("def wide(images, **_):\n    return [row[0].width for row in images]\n")
    rows = [{"prompt": "A", "images": ["img/a.png"], "completion": "a"}]
    assert "24.000" in launch("plan", *merged(words(rows), ["reward=custom", "reward.function=sizes.py:wide"])).out


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    file = io.BytesIO()
    Image.new("RGB", (4, 2), "white").save(file, "JPEG", exif=exif)
    return file.getvalue()


@pytest.mark.parametrize(
    ("image", "colour"),
    [
        (sideways(), (255, 255, 255)),
        (Image.new("RGBA", (2, 4), (0, 0, 0, 0)), (255, 255, 255)),
        (Image.new("I;16", (2, 4), 0x8000), (128, 128, 128)),
        (Image.new("CMYK", (2, 4), (0, 255, 255, 0)), (255, 0, 0)),
    ],
    ids=["turned by EXIF", "transparent", "16 bits", "CMYK"],
)
def test_the_model_sees_an_image_as_a_viewer_shows_it(tmp_path, image, colour):
    store = ImageStore(tmp_path / "images")
    mark = store.add(image)
    opened = store.open(mark.digest)
    assert (opened.size, mark[:2], opened.getpixel((1, 1))) == ((2, 4), (2, 4), colour)


def test_a_rewards_copy_of_a_photo_is_upright_and_not_yet_decoded(tmp_path):
    store = ImageStore(tmp_path / "images")
    given = copy.deepcopy(store.open_for_copying(store.add(sideways()).digest))
    assert given.size == (2, 4)
    assert given.tile  # what PIL has yet to decode
