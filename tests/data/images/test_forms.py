"""Each way of naming an image gives the same conversation. No processor is needed for that."""

import base64
import io

import pytest
from PIL import Image

from app.config import DatasetConfig, DatasetKind
from app.data.formats import RecordReader
from app.data.record import IMAGE_MARK, BadRecord, Pair
from app.data.sources.fields import Tracked
from tests.helpers import chat

IMAGE = {"type": "image"}
WHAT = {"type": "text", "text": "What?"}
ENCODED = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(60)).decode()
INLINE = f"data:;base64,{ENCODED}"
COMPLETION = {"kind": DatasetKind.prompt_completion, "as_chat": True}
PAIRS = {"kind": DatasetKind.preference, "as_chat": True}


def asked(*parts):
    return chat({"content": list(parts)}, "Yes.")


def llava(question):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": "Yes."}], "image": "a.png"}


def read(row, **settings):
    """Returns the texts of each side's messages, with each image's source in braces."""
    row = Tracked(row)
    record = RecordReader(DatasetConfig(**settings), model_reads_images=True)(row)
    assert not list(row.unread())

    def texts(side):
        return [IMAGE_MARK.sub(lambda mark: f"{{{side.images[int(mark[1])]}}}", own.content) for own in side.messages]

    return [texts(side) for side in record.members] if isinstance(record, Pair) else texts(record)


@pytest.mark.parametrize(
    ("row", "source"),
    [
        (asked({"type": "image_url", "image_url": {"url": "a.png", "detail": "auto"}}, WHAT), "a.png"),
        (asked({"type": "input_image", "image_url": "https://host/a"}, WHAT), "https://host/a"),
        *((asked(IMAGE | {key: "a.png"}, WHAT), "a.png") for key in ("image", "url", "path")),
        (asked(IMAGE | {"image": "a.png"}, WHAT) | {"images": ["a.png"]}, "a.png"),
        (asked({"image": "a.png"}, {"text": "What?"}), "a.png"),
        (asked(IMAGE | {"base64": ENCODED}, WHAT), INLINE),
        (asked(IMAGE | {"source": {"type": "base64", "media_type": "image/png", "data": ENCODED}}, WHAT), INLINE),
        (asked({"inlineData": {"mimeType": "image/png", "data": ENCODED}}, WHAT), INLINE),
        (asked({"image": {"format": "png", "source": {"bytes": ENCODED}}}, WHAT), INLINE),
        (asked(IMAGE | {"text": None}, WHAT) | {"images": ["a.png"]}, "a.png"),
        (asked(IMAGE, WHAT) | {"image": {"bytes": b"png", "path": "elsewhere.png"}}, b"png"),
        (asked(IMAGE, WHAT) | {"images": [{"bytes": None, "path": "a.png"}]}, "a.png"),
        (chat("<image>What?", "Yes.") | {"images": '["a.png"]'}, "a.png"),
        (chat("<image>What?", "Yes.") | {"Image": ENCODED}, INLINE),
        (llava("<image>\nWhat?"), "a.png"),
    ],
)
def test_every_form_gives_the_same_messages(row, source):
    assert read(row) == [f"{{{source}}}What?", "Yes."]


def test_images_fill_their_placeholders_in_order():
    assert read(llava("What?\n<image>")) == ["What?{a.png}", "Yes."]
    row = chat("<image> or <image>?", "An <image> tag.", "<image>", "No.") | {"images": ["a", "b", "a"]}
    assert read(row) == ["{a} or {b}?", "An <image> tag.", "{a}", "No."]
    mixed = asked(IMAGE, IMAGE | {"url": "b"}, {"type": "text", "text": "<image>"}, IMAGE) | {"images": ["a", "c"]}
    assert read(mixed) == ["{a}{b}<image>{c}", "Yes."]
    assert read(chat("<image>", "Yes.") | {"images": []}) == ["<image>", "Yes."]


def test_a_transform_may_give_a_pillow_image():
    row = Tracked(chat("<image>", "Yes.") | {"image": Image.new("CMYK", (3, 2), (0, 255, 255, 0))})
    [content] = RecordReader(DatasetConfig())(row).images
    assert Image.open(io.BytesIO(content)).getcolors() == [(6, (255, 0, 0))]


def test_a_tool_result_may_have_images():
    call = {"tool_calls": [{"name": "look", "arguments": {}}]}
    result = {"role": "tool", "content": [WHAT, {"type": "image_url", "image_url": {"url": "a.png"}}]}
    assert read(chat("Look.", call, result, "Yes.")) == ["Look.", "", "What?{a.png}", "Yes."]


def test_completions_and_pairs_have_images():
    assert read({"prompt": "What?", "completion": "Yes.", "Image": "a"}, **COMPLETION) == ["{a}What?", "Yes."]
    assert not RecordReader(DatasetConfig())(Tracked(chat("q", "a") | {"Image": "a"})).images  # on a model of text
    pair = {"prompt": "What? <image>", "chosen": "Yes.", "rejected": "No.", "images": ["a"]}
    assert read(pair, **PAIRS) == [["What? {a}", "Yes."], ["What? {a}", "No."]]
    assert read(pair | {"rejected_images": ["b"]}, **PAIRS) == [["What? {a}", "Yes."], ["What? {b}", "No."]]
    question = {"content": [IMAGE | {"url": "a"}]}
    sides = {"chosen": chat(question, "Yes.")["messages"], "rejected": chat(question, "No.")["messages"]}
    assert read(sides, **PAIRS) == [["{a}", "Yes."], ["{a}", "No."]]


@pytest.mark.parametrize(
    ("row", "settings", "cause"),
    [
        (chat("<image><image>", "a") | {"images": ["a"]}, {}, r"2 image placeholder\(s\), and it has 1 image"),
        (chat("q", "a") | {"images": ["a"]}, {}, r"0 image placeholder\(s\), and it has 1 image"),
        (asked(IMAGE), {}, "no `images` to fill them"),
        (chat("q", {"content": [IMAGE | {"url": "a"}]}), {}, "image in a message of the assistant"),
        (chat("<image>", "a") | {"images": [7]}, {}, "should be a path, a URL or bytes"),
        (chat("<image>", "a") | {"images": [{"file": "a"}]}, {}, "none of `bytes`, `path` and `url`"),
        (asked({"type": "input_image", "file_id": "file-1"}), {}, "`file_id`"),
        (asked({"type": "video", "video": "a.mp4"}), {}, "part of type 'video'"),
        (asked({"inlineData": {"mimeType": "audio/wav", "data": ENCODED}}), {}, "part of type 'audio/wav'"),
        ({"prompt": "q", "completion": "a", "image": "a"}, COMPLETION | {"as_chat": False}, "dataset.as_chat=true"),
        ({"text": "t", "image": "a"}, {"kind": DatasetKind.text}, "dataset=text cannot train on images"),
        ({"input_ids": [1, 2], "images": ["a"]}, {"kind": DatasetKind.indexed}, "dataset=indexed cannot train on"),
    ],
)
def test_a_refusal_gives_its_cause(row, settings, cause):
    with pytest.raises(BadRecord, match=cause):
        read(row, **settings)
