"""Finding, fetching and decoding image files. No processor is needed for that."""

import base64
import io
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from app.config import DatasetConfig
from app.data.images.decoding import decode_image, inspect_image
from app.data.images.files import ImageFinder
from app.data.images.image import ImageRef
from app.data.record import BadRecord, NeedsSetting
from app.messages import UserError

RED, WHITE, GREY = (255, 0, 0), (255, 255, 255), (128, 128, 128)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), right)
    image.paste(Image.new(mode, (16, 16), left))
    return image


def noise(kind):
    return saved(Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)), kind)


@pytest.fixture
def find(tmp_path):
    def of(source, **settings):
        config = DatasetConfig(cache_dir=str(tmp_path / "cache"), **settings)
        path, digest, header = ImageFinder(config, [str(tmp_path / "data.jsonl")]).find(source, 0)
        return ImageRef(digest, path, header.width, header.height, 1, 1)

    return of


def assert_halves(ref, left, right):
    image = decode_image(ref)
    assert image.mode == "RGB" and image.size == (ref.width, ref.height) == (32, 16)
    # The lossy formats are within a few levels, away from the edge between the halves.
    assert np.abs(np.asarray(image, dtype=int)[8, [4, 28]] - [left, right]).max() <= 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_exif_turns_the_image_upright(find, kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    sideways = halves("RGB", RED, WHITE).transpose(Image.Transpose.ROTATE_90)
    assert_halves(find(saved(sideways, kind, exif=exif)), RED, WHITE)


@pytest.mark.parametrize(
    ("image", "kind", "options", "left"),
    [
        (halves("RGBA", (*RED, 255), (0, 0, 0, 0)), "PNG", {}, RED),
        (halves("RGBA", (0, 0, 0, 127), (0, 0, 0, 0)), "WEBP", {"lossless": True}, GREY),
        (halves("LA", (128, 255), (0, 0)), "PNG", {}, GREY),
        (halves("RGB", RED, (0, 0, 0)).convert("P"), "GIF", {"transparency": 0}, RED),
        (halves("RGB", RED, WHITE).convert("P"), "BMP", {}, RED),
        (halves("CMYK", (0, 255, 255, 0), (0, 0, 0, 0)), "JPEG", {}, RED),
        (halves("L", 128, 255), "JPEG", {"progressive": True}, GREY),
        (halves("1", 0, 1), "TIFF", {}, (0, 0, 0)),
        (halves("I;16", 2**15, 2**16 - 1), "PNG", {}, GREY),
        (halves("I;16", 2**15, 2**16 - 1), "TIFF", {}, GREY),
    ],
)
def test_ordinary_files_decode_to_rgb_on_white(find, tmp_path, image, kind, options, left):
    (tmp_path / f"A b.{kind}").write_bytes(saved(image, kind, **options))
    assert_halves(find(f"A b.{kind}"), left, WHITE)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM"])
def test_a_truncated_file_is_found_early(find, kind):
    content = noise(kind)
    with pytest.raises(BadRecord, match="damaged"):
        find(content[: len(content) * 3 // 4])


def test_an_animation_gives_its_first_frame(find):
    content = saved(halves("RGB", RED, WHITE), "GIF", save_all=True, append_images=[halves("RGB", GREY, RED)])
    assert inspect_image(content).has_more_frames and not inspect_image(noise("GIF")).has_more_frames
    assert_halves(find(content), RED, WHITE)


def test_limits_are_checked_before_decoding(find, tmp_path):
    for side in (8200, 10_000, 100_000):  # Pillow itself accepts the first, warns of the second and refuses the third
        with pytest.raises(BadRecord, match="over the limit of 67,108,864"):
            find(b"P6 %d %d 255 " % (side, side))
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(2**26 + 1)
    with pytest.raises(BadRecord, match="large.png: it is over the limit of 64 MiB"):
        find("large.png")


def test_paths_start_at_the_data_or_at_image_dir(find, tmp_path):
    (tmp_path / "sub").mkdir()
    (path := tmp_path / "sub" / "a b.png").write_bytes(noise("PNG"))
    found = [find(name) for name in ("sub/a b.png", "sub\\a b.png", str(path), path.as_uri())]
    assert {ref.location for ref in (*found, find("a b.png", image_dir=str(path.parent)))} == {str(path)}
    for name, cause in (
        ("a b.png", "no file .*set dataset.image_dir"),
        ("sub", "not a file"),
        ("s3://b/a", "only http"),
    ):
        with pytest.raises(BadRecord, match=cause):
            find(name)
    with pytest.raises(UserError, match="dataset.image_dir: there is no folder"):
        find("a b.png", image_dir=str(tmp_path / "absent"))


def test_inline_bytes_are_cached_once_and_decoding_notices_a_change(find, tmp_path):
    content = noise("PNG")
    ref = find(content)
    assert find(f"data:image/png;base64,{base64.encodebytes(content).decode().rstrip().rstrip('=')}") == ref
    [path] = (tmp_path / "cache").glob("*/*/*")
    path.write_bytes(noise("BMP"))
    with pytest.raises(UserError, match="has changed since the data was prepared"):
        decode_image(ref)
    assert find(content) == ref and path.read_bytes() == content
    path.unlink()
    with pytest.raises(UserError, match="can no longer be read"):
        decode_image(ref)


@pytest.fixture
def server(monkeypatch):
    """Serves on loopback, and counts the requests for each path."""
    requests, finished = Counter(), threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests[self.path] += 1
            if self.path == "/silent":
                finished.wait()
                return
            self.send_response({"/absent": 404, "/busy": 503}.get(self.path.partition("?")[0], 200))
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.write({"/page": b"<html>", "/large": bytes(2**17)}.get(self.path, noise("PNG")))

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", requests
        finished.set()
        running.shutdown()


def test_a_url_is_fetched_once(find, server):
    address, requests = server
    assert find(f"{address}/a b.png") == find(f"{address}/a b.png") == find(noise("PNG"))
    assert requests == {"/a%20b.png": 1}


def test_a_download_that_fails_is_a_bad_record(find, server, monkeypatch):
    address, _ = server
    monkeypatch.setattr("app.data.images.files.MAX_BYTES", 2**16)
    for path, cause in (("absent?token=hush", r"token=\*\*\*.*404"), ("page", "none of JPEG"), ("large", "the limit")):
        with pytest.raises(BadRecord, match=cause):
            find(f"{address}/{path}", streaming=True)
    with pytest.raises(NeedsSetting, match="503"):  # a stream's other ranks might get it, so it must not be skipped
        find(f"{address}/busy", streaming=True)
    monkeypatch.setattr("app.data.images.files.DOWNLOAD_SECONDS", 0.05)
    with pytest.raises(BadRecord, match="timed out"):
        find(f"{address}/silent")
