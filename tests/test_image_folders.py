"""Folders as people really have them: any depth, any layout, and nothing lost silently."""

import struct
import warnings
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps, features

from ecoc_lit import load_image_folder
from ecoc_lit.common import image_files, image_folders
from ecoc_lit.common.image_folders import ImageFolderWarning

pytestmark = pytest.mark.filterwarnings("ignore::ecoc_lit.common.image_folders.ImageFolderWarning")

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
COLOUR_RAMP = np.dstack([RAMP, RAMP.T, 255 - RAMP])


@pytest.fixture(autouse=True)
def no_folder_loaded_yet(monkeypatch):
    monkeypatch.setattr(image_folders, "_classes_loaded", {})


def place(root, name):
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def save(root, name, pixels=RAMP, **options):
    Image.fromarray(pixels).save(place(root, name), **options)


def fill(root, *folders, n=1):
    for folder in folders:
        for i in range(n):
            save(root, f"{folder}/{i}.png")


def load_quietly(folder, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ImageFolderWarning)
        return load_image_folder(folder, size=16, **options)


def spread(pixels, black, white, dtype):
    """Bytes, moved to another range and type."""
    values = black + pixels / 255 * (white - black)
    if np.dtype(dtype).kind != "f":
        values = values.round()
    return values.astype(dtype)


def assert_keeps_one_scale(root, write, ending, pixels, black, white, dtype):
    """A full image and one half as bright come back as the bytes that they were made from."""
    write(place(root, f"bright/0{ending}"), spread(pixels, black, white, dtype))
    write(place(root, f"dark/0{ending}"), spread(pixels // 2, black, white, dtype))
    data = load_image_folder(root, size=16)
    expected = np.atleast_3d(pixels).transpose(2, 0, 1)
    np.testing.assert_array_equal(data.X, [expected, expected // 2])


def write_png_16(path, bands):
    """Pillow cannot write these."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    height, width, n_bands = bands.shape
    colour_type = {2: 4, 3: 2, 4: 6}[n_bands]
    header = struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in bands)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def write_with_pillow(path, values):
    Image.fromarray(values).save(path)


# Depths and number types

RANGES = [
    (0, 1023, "uint16"),
    (0, 65535, "uint16"),
    (30_000, 31_000, "uint16"),
    (-128, 127, "int8"),
    (-1000, 3000, "int16"),
    (0, 2**20 - 1, "int32"),
    (0, 2**32 - 1, "uint32"),
    (0, 1, "float32"),
    (0, 255, "float32"),
    (-2.5, 4, "float32"),
    (0, 1e-6, "float32"),
]
BEYOND_PILLOW = [(0, 1, "float16"), (1e9, 1e9 + 1, "float64"), (-(2**40), 2**40, "int64")]


@pytest.mark.parametrize("pixels", [RAMP, COLOUR_RAMP], ids=["grey", "colour"])
@pytest.mark.parametrize(("black", "white", "dtype"), RANGES + BEYOND_PILLOW)
def test_every_number_type_keeps_its_contrast(tmp_path, pixels, black, white, dtype):
    def write(path, values):
        tifffile.imwrite(path, values, photometric="rgb" if values.ndim == 3 else "minisblack", byteorder=">")

    assert_keeps_one_scale(tmp_path, write, ".tif", pixels, black, white, dtype)


@pytest.mark.parametrize(("black", "white", "dtype"), RANGES)
def test_tiffs_that_only_pillow_can_decompress(tmp_path, monkeypatch, black, white, dtype):
    monkeypatch.setattr(image_files, "_decode_deep_tiff", lambda path: None)

    def write(path, values):
        tifffile.imwrite(path, values, compression="zlib")

    assert_keeps_one_scale(tmp_path, write, ".tif", RAMP, black, white, dtype)


def test_an_lzw_tiff(tmp_path):
    def write(path, values):
        Image.fromarray(values).save(path, compression="tiff_lzw")

    assert_keeps_one_scale(tmp_path, write, ".tif", RAMP, 0, 1023, "uint16")


@pytest.mark.parametrize("ending", [".png", ".pgm", ".jp2", ".tiff"])
def test_ten_bits_of_grey_in_each_format(tmp_path, ending):
    if ending == ".jp2" and not features.check("jpg_2000"):
        pytest.skip("Pillow was built without JPEG 2000")
    dtype = "int32" if ending == ".pgm" else "uint16"
    assert_keeps_one_scale(tmp_path, write_with_pillow, ending, RAMP, 0, 1023, dtype)


@pytest.mark.parametrize("kind", ["png", "ppm", "planar tiff", "tiff by pillow", "compressed tiff by pillow"])
def test_ten_bits_of_colour(tmp_path, monkeypatch, kind):
    def write(path, values):
        if kind == "png":
            write_png_16(path, values)
        elif kind == "ppm":
            path.write_bytes(b"P6 16 16 65535\n" + values.astype(">u2").tobytes())
        elif kind == "planar tiff":
            tifffile.imwrite(path, values.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
        else:
            tifffile.imwrite(path, values, compression="zlib" if "compressed" in kind else None, rowsperstrip=4)

    if "pillow" in kind:
        monkeypatch.setattr(image_files, "_decode_deep_tiff", lambda path: None)
    assert_keeps_one_scale(tmp_path, write, "." + ("tif" if "tiff" in kind else kind), COLOUR_RAMP, 0, 1023, "uint16")


@pytest.mark.parametrize("pixels", [RAMP, COLOUR_RAMP], ids=["grey", "colour"])
def test_deep_transparency_is_white_and_does_not_set_the_scale(tmp_path, pixels):
    alpha = np.full((16, 16), 65535)
    alpha[:4] = 0
    bands = np.dstack([spread(pixels, 0, 1023, "uint16"), alpha]).astype(np.uint16)
    write_png_16(place(tmp_path, "a/0.png"), bands)
    photometric = "rgb" if pixels.ndim == 3 else "minisblack"
    tifffile.imwrite(place(tmp_path, "b/0.tif"), bands, photometric=photometric, extrasamples=["unassalpha"])
    expected = np.atleast_3d(pixels).transpose(2, 0, 1).copy()
    expected[:, :4] = 255
    np.testing.assert_array_equal(load_image_folder(tmp_path, size=16).X, [expected, expected])


def test_one_bit_eight_bits_and_full_depth_agree_with_no_note(tmp_path):
    save(tmp_path, "a/0.png", RAMP > 99)
    save(tmp_path, "a/1.tif", RAMP > 99)
    save(tmp_path, "b/0.png", RAMP // 4)
    save(tmp_path, "b/1.png", RAMP.astype(np.uint16) * 257)
    tifffile.imwrite(tmp_path / "b/2.tif", ~(RAMP.astype(np.uint16) * 257), photometric="miniswhite")
    bits = 255 * (RAMP > 99)
    np.testing.assert_array_equal(load_quietly(tmp_path).X[:, 0], [bits, bits, RAMP // 4, RAMP, RAMP])


def test_values_that_are_not_finite_do_not_set_the_scale(tmp_path):
    values = (RAMP / 255).astype(np.float32)
    values[1, :3] = [np.nan, np.inf, -np.inf]
    save(tmp_path, "a/0.tif", values)
    save(tmp_path, "b/0.tif", np.full_like(values, np.nan))
    expected = RAMP.copy()
    expected[1, :3] = [0, 255, 0]
    np.testing.assert_array_equal(load_quietly(tmp_path).X[:, 0], [expected, 0 * RAMP])


@pytest.mark.parametrize("value", [-5, 0, 1, 700])
def test_blank_deep_images_have_a_usable_range(tmp_path, value):
    for name in "ab":
        save(tmp_path, f"{name}/0.tif", np.full((4, 4), value, np.float32))
    black, white = load_image_folder(tmp_path).value_range
    assert black <= value <= white and black < white


def test_a_second_folder_gets_the_scale_of_the_first(tmp_path):
    for name in "ab":
        save(tmp_path, f"first/{name}/0.png", spread(RAMP, 0, 4095, "uint16"))
        save(tmp_path, f"second/{name}/0.png", spread(RAMP // 4, 0, 4095, "uint16"))
    with pytest.warns(ImageFolderWarning, match="0 as black and 4095 as white.*value_range"):
        first = load_image_folder(tmp_path / "first")
    second = load_quietly(tmp_path / "second", value_range=first.value_range)
    np.testing.assert_array_equal(second.X[0, 0], RAMP // 4)
    with pytest.warns(ImageFolderWarning, match="clipped to the value range, 0 to 1023: 2 "):
        load_image_folder(tmp_path / "first", value_range=(0, 1023))


def test_the_scale_depends_on_neither_the_sample_nor_the_split_loaded(tmp_path):
    for folder in ["train/a", "train/b", "test/a"]:
        for i in range(8):
            save(tmp_path, f"{folder}/{i}.png", RAMP.astype(np.uint16))
    save(tmp_path, "train/b/bright.png", RAMP.astype(np.uint16) * 16)
    for folder in [tmp_path, tmp_path / "train", tmp_path / "test"]:
        for seed in range(3):
            assert load_image_folder(folder, max_images=3, random_state=seed).value_range == (0, 4095)


def test_channels_can_be_fixed(tmp_path):
    fill(tmp_path, "grey/a", "grey/b", "colour/a")
    save(tmp_path, "colour/b/0.png", COLOUR_RAMP)
    assert load_quietly(tmp_path / "grey").X.shape == (2, 1, 16, 16)
    assert load_quietly(tmp_path / "grey", channels=3).X.shape == (2, 3, 16, 16)
    grey = load_quietly(tmp_path / "colour", channels=1).X
    np.testing.assert_allclose(grey[:, 0].astype(int), [RAMP, Image.fromarray(COLOUR_RAMP).convert("L")], atol=1)


# Orientation, and files that cannot be read


def exif_block(*entries):
    """Each entry is a tag, its type, its count, and four bytes of value."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in entries)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + table + bytes(4)


TURNED = (0x0112, 3, 1, b"\6")


@pytest.mark.parametrize(
    "entries",
    [
        [TURNED, (0x011A, 2, 3, b"72")],  # a resolution as text
        [TURNED, (0x010F, 11, 1, struct.pack("<f", 1.5))],  # the camera's make as a float
        [(0x0112, 2, 2, b"6")],  # the orientation itself as text
        [(0x0112, 1, 1, b"\6")],  # and as a byte
    ],
)
def test_a_wrongly_typed_exif_tag_is_read_upright(tmp_path, entries):
    save(tmp_path, "a/0.jpg", np.rot90(RAMP), exif=exif_block(*entries), quality=100)
    save(tmp_path, "b/0.png", exif=b"Exif\0\0garbage")
    np.testing.assert_allclose(load_quietly(tmp_path).X[:, 0].astype(int), [RAMP, RAMP], atol=2)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_applied_once(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    deep = RAMP.astype(np.uint16) * 257
    save(tmp_path, "a/0.png", exif=exif)
    save(tmp_path, "a/1.png", deep, exif=exif)
    save(tmp_path, "b/0.tif", exif=exif)
    save(tmp_path, "b/1.tif", deep, exif=exif)
    save(tmp_path, "b/2.tif", deep, exif=exif, compression="tiff_lzw")
    with Image.open(tmp_path / "a/0.png") as image:
        upright = np.asarray(ImageOps.exif_transpose(image))
    np.testing.assert_array_equal(load_quietly(tmp_path).X[:, 0], [upright] * 5)


@pytest.mark.parametrize("ending", [".png", ".jpg", ".tif", ".tga", ".pgm", ".heic"])
def test_an_unreadable_image_is_named(tmp_path, ending):
    fill(tmp_path, "a", "b")
    path = tmp_path / "b" / f"x{ending}"
    if ending == ".heic":
        path.write_bytes(b"a phone's photograph")
    else:
        write_with_pillow(path, RAMP)
        path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match=rf"cannot read the image .*b.x\{ending}: "):
        load_image_folder(tmp_path)


def test_bands_and_frames_are_not_dropped_silently(tmp_path):
    fill(tmp_path, "a", "b")
    tifffile.imwrite(tmp_path / "a/stack.tif", np.stack([RAMP] * 5))
    with pytest.warns(ImageFolderWarning, match=r"only the first frame or page was read: 1 \(a.stack.tif\)"):
        load_image_folder(tmp_path)
    five_bands = np.zeros((8, 8, 5), np.uint16)
    tifffile.imwrite(tmp_path / "a/x.tif", five_bands, photometric="minisblack", planarconfig="contig")
    with pytest.raises(ValueError, match="x.tif: .*neither grey nor RGB"):
        load_image_folder(tmp_path)


# Endings and links


def test_every_ending_is_read_and_the_rest_is_counted(tmp_path):
    endings = [".bmp", ".dib", ".JPE", ".pcx", ".pnm", ".sgi", ".tga", ".tiff"]
    if features.check("jpg_2000"):
        endings += [".jp2", ".j2k"]
    for ending in endings:
        save(tmp_path, f"a/0{ending}")
    fill(tmp_path, "b")
    others = ["README", "a/.hidden.png", "a/table.h5", "b/notes.txt", "loose.png"]
    for name in [*others, ".DS_Store", "a/._0.png", "__MACOSX/a/0.png", "b/Thumbs.db"]:
        place(tmp_path, name).touch()
    with pytest.warns(ImageFolderWarning, match=r"passed over.*: 5 \(README, "):
        data = load_image_folder(tmp_path, size=16)
    assert np.bincount(data.y).tolist() == [len(endings), 1]
    assert np.abs(data.X.astype(int) - RAMP).max() < 10
    assert sorted(data.passed_over) == [tmp_path / name for name in others]


def test_links_are_followed_without_looping(tmp_path):
    root = tmp_path / "set"
    fill(root, "a", "b", n=2)
    fill(tmp_path, "store/more", "store/c", n=8)
    links = {
        "set/a/more": "store/more",
        "set/b/one.png": "store/c/0.png",
        "set/c": "store/c",
        "set/a/itself": "set/a",
        "set/b/root": "set",
        "set/b/above": ".",
        "set/d": "set",
        "store/more/back": "set/a",
        "set/b/knot": "set/b/knot",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    data = load_image_folder(root)
    assert np.bincount(data.y).tolist() == [10, 3, 8]
    assert sorted(path.name for path in data.passed_over) == ["above", "back", "d", "itself", "knot", "root"]


# Splits and classes


@pytest.mark.parametrize(
    ("train", "held_out", "split"),
    [
        ("train", "val", "val"),
        ("Train", "Validation", "val"),
        ("training", "valid", "val"),
        ("TRAIN", "TEST", "test"),
        ("seg_train", "seg_test", "test"),
        ("training_set", "test_set", "test"),
        ("trainset", "testset", "test"),
        ("train2017", "val2017", "val"),
    ],
)
def test_split_folders_give_their_classes_with_that_split(tmp_path, train, held_out, split):
    fill(tmp_path, f"{train}/ant", f"{train}/bee", f"{held_out}/bee")
    data = load_quietly(tmp_path)
    assert data.class_names.tolist() == ["ant", "bee"]
    assert data.y[~data.is_test].tolist() == [0, 1]
    assert data.y[data.is_test].tolist() == [1]
    assert data.split[data.is_test].tolist() == [split]

    alone = load_quietly(tmp_path / held_out)
    assert alone.y.tolist() == [1]
    assert alone.labels.tolist() == ["bee"]
    assert "is_test" not in alone


def test_three_splits_are_sampled_in_proportion(tmp_path):
    fill(tmp_path, "train/a", "train/b", n=20)
    fill(tmp_path, "val/a", "val/b", n=5)
    fill(tmp_path, "test/b", "extra")
    data = load_image_folder(tmp_path, max_images=20, random_state=0)
    assert [np.sum(data.split == split) for split in ["train", "val", "test"]] == [14, 5, 1]
    assert data.is_test.sum() == 6
    assert data.n_found == 51
    assert data.passed_over == [tmp_path / "extra"]
    assert [path.parent.name for path in data.paths] == data.labels.tolist()
    with pytest.raises(ValueError, match="max_images must be a whole number of at least 5"):
        load_image_folder(tmp_path, max_images=4)


def test_a_training_split_with_no_labelled_test_images(tmp_path):
    fill(tmp_path, "train/a", "train/b", "test")
    data = load_image_folder(tmp_path)
    assert data.labels.tolist() == ["a", "b"]
    assert "is_test" not in data
    assert data.passed_over == [tmp_path / "test/0.png"]


def test_a_train_can_be_a_class(tmp_path):
    fill(tmp_path, "car", "test tube", "train")
    assert load_quietly(tmp_path).class_names.tolist() == ["car", "test tube", "train"]
    fill(tmp_path, "train/steam", "train/diesel")
    with pytest.warns(ImageFolderWarning, match="named like splits, but read as classes: 1 "):
        assert load_image_folder(tmp_path).y.tolist() == [0, 1, 2, 2, 2]
    fill(tmp_path, "test")
    assert load_quietly(tmp_path, classes=["train", "test", "test tube", "car"]).y.tolist() == [3, 1, 2, 0, 0, 0]


def test_a_folder_that_lacks_the_first_class(tmp_path):
    fill(tmp_path, "photos/a", "photos/b", "photos/c", "holdout/b", "holdout/c", "single/c", "others/x", "others/y")
    train = load_quietly(tmp_path / "photos")
    assert load_quietly(tmp_path / "holdout", classes=train.class_names).y.tolist() == [1, 2]
    assert load_quietly(tmp_path / "single", classes=train.class_names).y.tolist() == [2]
    assert load_quietly(tmp_path / "others").y.tolist() == [0, 1]
    with pytest.warns(ImageFolderWarning, match="'b' is 0 here but was 1 in photos.*classes="):
        assert load_image_folder(tmp_path / "holdout").labels.tolist() == ["b", "c"]


def test_the_current_folder_finds_its_training_folder(tmp_path, monkeypatch):
    fill(tmp_path, "train/a", "train/b", "test/b")
    (tmp_path / "test/a").mkdir()
    monkeypatch.chdir(tmp_path / "test")
    for folder in [".", "../test"]:
        assert load_quietly(folder).y.tolist() == [1]


def test_an_unknown_class_is_named(tmp_path):
    fill(tmp_path, "train/a", "train/b", "test/b", "test/kiwi", "val/x", "val/y")
    for folder, classes in [(tmp_path, None), (tmp_path / "test", None), (tmp_path / "test", ["a", "b"])]:
        with pytest.raises(ValueError, match=r"'kiwi' is not among the classes \['a', 'b'\]"):
            load_image_folder(folder, classes=classes)
    assert load_quietly(tmp_path / "val").class_names.tolist() == ["x", "y"]  # shares no class, so is another set


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"classes": "ab"}, "must be a list"),
        ({"classes": {"a", "b"}}, "must be a list"),
        ({"classes": ["a", "b", "a"]}, "more than once"),
        ({"value_range": 1023}, "two finite numbers"),
        ({"value_range": (5, 5)}, "two finite numbers"),
        ({"value_range": (0, np.inf)}, "two finite numbers"),
        ({"channels": 2}, "1, 3 or None"),
    ],
)
def test_bad_arguments(tmp_path, options, complaint):
    fill(tmp_path, "a", "b")
    with pytest.raises(ValueError, match=complaint):
        load_image_folder(tmp_path, **options)


def test_given_classes_but_no_images(tmp_path):
    with pytest.raises(ValueError, match="has no images in"):
        load_image_folder(tmp_path, classes=["a", "b"])


@pytest.mark.parametrize(
    ("train", "test"),
    [("seg_train/seg_train", "seg_test/seg_test"), ("trainImages", "testImages"), ("train_aug", "test_orig")],
)
def test_doubled_and_loosely_named_splits(tmp_path, train, test):
    for folder in (f"{train}/cat", f"{train}/dog", f"{test}/cat", f"{test}/dog"):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("L", (4, 4)).save(tmp_path / folder / "1.png")
    data = load_image_folder(tmp_path)
    assert data.class_names.tolist() == ["cat", "dog"]
    assert sorted(data.labels[data.is_test]) == ["cat", "dog"]


def test_a_hot_pixel_that_flattens_the_set_is_reported(tmp_path):
    for name, brightest in [("a", 1023), ("b", 1023), ("c", 65535)]:
        (tmp_path / name).mkdir()
        Image.fromarray(np.array([[0, brightest]], np.uint16)).save(tmp_path / name / "1.tif")
    with pytest.warns(UserWarning, match="loses its contrast.*pass value_range"):
        load_image_folder(tmp_path)
