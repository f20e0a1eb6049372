import io
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

from hf_multiloss.common.errors import InputError
from hf_multiloss.data import images
from hf_multiloss.data.images import find_images, open_image

NOISE = np.random.default_rng(0).integers(0, 256, (24, 32, 3), dtype=np.uint8)
# How a camera stores an upright scene under each value of the EXIF orientation tag.
STORED = {
    1: NOISE,
    2: NOISE[:, ::-1],
    3: NOISE[::-1, ::-1],
    4: NOISE[::-1],
    5: NOISE.swapaxes(0, 1),
    6: np.rot90(NOISE),
    7: NOISE[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(NOISE, -1),
}


@pytest.fixture(params=["path", "text", "opened", "bytes", "path in a dict"])
def pixels(request):
    """Reads a file through each kind of source."""

    def read(file):
        with Image.open(file) as opened:
            image = open_image(
                {
                    "path": file,
                    "text": str(file),
                    "opened": opened,
                    "bytes": {"bytes": file.read_bytes(), "path": "not-on-disk.jpg"},
                    "path in a dict": {"bytes": None, "path": str(file)},
                }[request.param]
            )
        assert image.mode == "RGB"
        return np.asarray(image).astype(int)

    return read


def test_an_ordinary_jpeg_gives_exactly_the_pixels_of_pillow(tmp_path, pixels):
    Image.fromarray(NOISE).save(tmp_path / "a.jpg")
    assert np.array_equal(pixels(tmp_path / "a.jpg"), Image.open(tmp_path / "a.jpg"))


def test_an_image_that_needs_nothing_is_not_copied():
    image = Image.fromarray(NOISE)
    assert open_image(image) is image


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_every_orientation_comes_upright_and_stays_so(tmp_path, pixels, suffix):
    for orientation, stored in STORED.items():
        file, exif = tmp_path / f"{orientation}{suffix}", Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.fromarray(stored).save(file, exif=exif)
        assert np.array_equal(pixels(file), NOISE), orientation
        assert np.array_equal(open_image(open_image(file)), NOISE), orientation


def test_an_opened_image_is_left_as_it_was(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(STORED[6]).save(tmp_path / "a.png", exif=exif)
    opened = Image.open(tmp_path / "a.png")
    open_image(opened)
    assert np.array_equal(opened, STORED[6])
    assert np.array_equal(open_image(opened), NOISE)


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize(
    "exif", [b"Exif\0\0garbage", b"Exif\0\0MM\0*\0", b"Exif\0\0MM\0*\0\0\0\x08\0\x05\x01"]
)
def test_broken_exif_does_not_lose_a_sound_image(tmp_path, suffix, exif):
    file = tmp_path / f"a{suffix}"
    Image.fromarray(NOISE).save(file, exif=exif)
    assert np.array_equal(open_image(file), Image.open(file))


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("a.png", np.array([[0, 51 * 257, 65535]], np.uint16)),
        ("a.tif", np.array([[0, 51 * 257, 65535]], ">u2")),
        ("a.tif", np.array([[0, 51 * 257, 65535]], np.int32)),
        ("a.tif", np.array([[0, 51, 255]], np.int32)),
        ("a.tif", np.array([[np.nan, 0.2, 1]], np.float32)),
    ],
)
def test_deep_greyscale_is_scaled_not_clipped(tmp_path, pixels, name, levels):
    Image.fromarray(levels).save(tmp_path / name)
    assert pixels(tmp_path / name).tolist() == [[[0] * 3, [51] * 3, [255] * 3]]


def test_transparency_shows_white(tmp_path, pixels):
    Image.fromarray(np.array([[[9, 9, 9, 0], [255, 0, 0, 51]]], np.uint8)).save(tmp_path / "alpha.png")
    Image.fromarray(np.array([[[9, 9, 9], [1, 2, 3]]], np.uint8)).save(
        tmp_path / "key.png", transparency=(9, 9, 9)
    )
    Image.fromarray(np.array([[300, 514]], np.uint16)).save(tmp_path / "deep.png", transparency=300)
    assert pixels(tmp_path / "alpha.png").tolist() == [[[255, 255, 255], [255, 204, 204]]]
    assert pixels(tmp_path / "key.png").tolist() == [[[255, 255, 255], [1, 2, 3]]]
    assert pixels(tmp_path / "deep.png").tolist() == [[[255, 255, 255], [2, 2, 2]]]


def test_an_animation_gives_its_first_frame(tmp_path, pixels):
    red, blue = (Image.new("RGB", (1, 1), colour) for colour in ("red", "blue"))
    red.save(tmp_path / "a.gif", save_all=True, append_images=[blue])
    assert pixels(tmp_path / "a.gif").tolist() == [[[255, 0, 0]]]


def test_real_awkward_images_match_their_plain_counterparts(shared, pixels):
    folder = shared / "data" / "awkward-images"
    for file in folder.glob("exif_*"):  # Each shows its own number, so they differ a little.
        assert abs(pixels(file) - Image.open(folder / "exif_landscape_1.jpg")).mean() < 6, file
    cat = Image.open(folder / "made_cat_rgb.jpg")
    for file in folder.glob("made_cat*"):
        expected = cat.convert("L").convert("RGB") if "grey" in file.name else cat
        assert abs(pixels(file) - expected).mean() < 4, file


def test_real_images_with_transparency_lie_over_white(shared, pixels):
    folder = shared / "data" / "awkward-images"
    for file in [*folder.glob("pngsuite*"), *folder.glob("animated*"), folder / "rgba_horse.png"]:
        if "0g16" not in file.name:
            rgba = np.asarray(Image.open(file).convert("RGBA")).astype(float)
            alpha = rgba[..., 3:] / 255
            assert abs(pixels(file) - (rgba[..., :3] * alpha + 255 * (1 - alpha))).max() <= 1, file


def test_real_greyscale_keeps_its_levels(shared, pixels):
    folder = shared / "data" / "awkward-images"
    for name, white in (("grey_camera.png", 255), ("pngsuite_basn0g16.png", 65535)):
        levels = np.asarray(Image.open(folder / name)) * (255 / white)
        assert abs(pixels(folder / name) - levels[..., None]).max() <= 0.5, name


def encoded(kind):
    buffer = io.BytesIO()
    Image.fromarray(NOISE).save(buffer, kind)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not an image"),
        (b"<html>404</html>", "not an image"),
        (encoded("JPEG")[:-200], "truncated"),
        (encoded("PNG")[:-200], "truncated"),
    ],
    ids=["empty", "web page", "cut JPEG", "cut PNG"],
)
def test_a_broken_file_is_named(tmp_path, content, cause):
    (tmp_path / "bad.jpg").write_bytes(content)
    for source in (tmp_path / "bad.jpg", {"bytes": content, "path": "bad.jpg"}):
        with pytest.raises(InputError, match=rf"bad\.jpg: .*{cause}"):
            open_image(source)
        with pytest.raises(InputError, match=rf"bad\.jpg: .*{cause}"):
            open_image(source, least_side=1)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.jpg: no such image file"):
        open_image(tmp_path / "gone.jpg")


def test_a_record_without_an_image_is_refused():
    with pytest.raises(InputError, match="path or a PIL image"):
        open_image(None)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "huge.ppm").write_text(f"P6 {side} {side} 255 ")
    with pytest.raises(InputError, match=rf"huge\.ppm: .*{images.MAX_PIXELS:,} pixels"):
        open_image(tmp_path / "huge.ppm")


def test_folders_are_searched_in_order_and_files_are_taken_as_given(tmp_path):
    for name in ["z.png", "b/2.JPG", "a.Jpeg", "b/._2.JPG", ".cache/c.jpg", "notes.txt", "d.jpg/e.webp"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    expected = ["notes.txt", "a.Jpeg", "b/2.JPG", "d.jpg/e.webp", "z.png"]
    assert find_images([str(tmp_path / "notes.txt"), tmp_path]) == [tmp_path / name for name in expected]


def test_a_linked_folder_is_searched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("store").mkdir()
    Path("store/a.jpg").touch()
    Path("photos").mkdir()
    Path("photos/linked").symlink_to(tmp_path / "store")
    assert find_images(["photos"]) == [Path("photos/linked/a.jpg")]


def test_a_missing_path_or_a_folder_without_images_is_refused(tmp_path):
    with pytest.raises(InputError, match="gone: no such file or folder"):
        find_images([tmp_path / "gone"])
    with pytest.raises(InputError, match="no images in this folder"):
        find_images([tmp_path])


def test_a_phones_heic_photograph_is_found_and_turned_upright_once(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    stored, exif = Image.new("RGB", (64, 32), "red"), Image.Exif()
    stored.paste("blue", (32, 0, 64, 32))
    exif[0x0112] = 6  # a quarter turn clockwise, which brings the left side to the top
    pillow_heif.from_pillow(stored).save(tmp_path / "IMG_1.HEIC", exif=exif.tobytes(), quality=95)

    [file] = find_images([tmp_path])
    shown = open_image(file, least_side=8)

    assert shown.size == (32, 64)
    assert shown.getpixel((16, 8)) == pytest.approx((255, 0, 0), abs=12)
