import struct
import zlib

import numpy as np
import pytest
import torch

from pipetrain.utils.errors import RefusedError

Image = pytest.importorskip("PIL.Image")


@pytest.fixture
def draw(tmp_path):
    def draw(name, image=None, **options):
        path = tmp_path / "images" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
        (image or Image.fromarray(noise)).save(path, **options)
        return tmp_path / "images"

    return draw


def labels(dataset):
    return [int(dataset[index]["labels"]) for index in range(len(dataset))]


def test_folders_are_classes_and_each_has_a_share_held_out(load, draw, write):
    for number in range(4):
        root = draw(f"dogs/{number}.JPG")
        draw(f"cats/{number}.png")
    write("images/cats/notes.txt", "")
    write("images/cats/._0.png", "")
    data = load("images", root, eval_fraction=0.25, image_size=8)
    assert data.info.class_names == ("cats", "dogs")
    assert (labels(data.train), labels(data.eval)) == ([0, 0, 0, 1, 1, 1], [0, 1])
    assert any("not images: 1" in note for note in data.notes)


def test_train_and_val_folders(load, draw):
    for name in ("train/a/0.png", "train/b/0.png", "val/b/0.png"):
        root = draw(name)
    data = load("images", root, eval_fraction=0.5)
    assert (labels(data.train), labels(data.eval)) == ([0, 1], [1])


def test_every_kind_of_image_becomes_upright_rgb(load, draw):
    upright = Image.fromarray(np.array([[0, 51], [102, 255]], np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 3  # stored upside down
    draw("a/grey.png", upright)
    draw("a/turned.png", upright.rotate(180), exif=exif)
    draw("a/palette.gif", upright.convert("P"))
    draw("b/deep.png", Image.fromarray(np.asarray(upright).astype(np.uint16) * 257))
    pixels = np.array(upright.convert("RGBA"))
    pixels[1, 1] = 0
    root = draw("b/transparent.png", Image.fromarray(pixels))
    data = load("images", root, model={"config": {"image_size": 2}})
    batch = data.collate([data.train[index] for index in range(5)])
    torch.testing.assert_close(batch["pixel_values"], torch.tensor([[-1, -0.6], [-0.2, 1]]).expand(5, 3, 2, 2))


@pytest.mark.parametrize(("size", "expected"), [(None, 16), (8, 8)])
@pytest.mark.parametrize("has_processor", [True, False])
def test_the_saved_processor_gives_the_pixels_of_training(load, draw, write, tmp_path, has_processor, size, expected):
    from transformers import AutoImageProcessor

    draw("a/0.png")
    root = draw("b/0.png")
    folder = write("model/config.json", '{"model_type": "vit", "image_size": 16}').parent
    if has_processor:
        settings = '{"image_processor_type": "ConvNextImageProcessor", "size": 16, "image_mean": [0.1, 0.2, 0.3]}'
        write("model/preprocessor_config.json", settings)
    data = load("images", root, model={"name": str(folder)}, image_size=size)
    data.save_tokenizer(tmp_path / "out")
    with Image.open(root / "a/0.png") as image:
        theirs = AutoImageProcessor.from_pretrained(tmp_path / "out")(image, return_tensors="pt")["pixel_values"]
    assert theirs.shape == (1, 3, expected, expected)
    torch.testing.assert_close(data.collate([data.train[0]])["pixel_values"], theirs)


def test_unusable_folders_are_refused(load, draw, write):
    with pytest.raises(RefusedError, match="a folder for each class"):
        load("images", draw("loose.png"))
    with pytest.raises(RefusedError, match="at least two"):
        load("images", draw("a/0.png"))
    broken = write("images/b/0.jpg", "<html>Not found</html>")
    with pytest.raises(RefusedError, match=r"0.jpg cannot be read as an image"):
        load("images", broken.parents[1])


@pytest.mark.parametrize(("white", "dtype"), [(255, "u2"), (1023, "u2"), (4095, "u2"), (65535, "u2"), (1, "f4")])
def test_deep_images_keep_their_contrast_and_their_brightness(load, draw, white, dtype):
    ramp = np.tile(np.linspace(0, 1, 16), (16, 1))
    draw("a/bright.tif", Image.fromarray((ramp * white).astype(dtype)))
    root = draw("b/dim.tif", Image.fromarray((ramp * white / 2).astype(dtype)))
    data = load("images", root, image_size=16)
    for index, brightness in enumerate([1, 0.5]):
        np.testing.assert_allclose(data.train[index]["pixel_values"][0], 2 * brightness * ramp - 1, atol=2 / 255)


def colour_png(values):
    """Pillow writes no 16-bit colour."""
    header = struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = [b"IHDR" + header, b"IDAT" + rows, b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize("kind", ["offset", "negative", "colour"])
def test_deep_images_that_would_lose_their_contrast_are_refused(load, draw, write, kind):
    ramp = np.tile(np.linspace(0, 1000, 16), (16, 1))
    root = draw("a/plain.png")
    if kind == "colour":
        write("images/b/deep.png", colour_png(np.dstack([ramp] * 3)))
    else:
        draw("b/deep.tif", Image.fromarray((ramp + 32768).astype("u2") if kind == "offset" else -ramp.astype("f4")))
    with pytest.raises(RefusedError, match=r"deep\.(tif|png) .*which is white"):
        load("images", root)


@pytest.mark.parametrize("names", [("Training", "Testing"), ("seg_train", "seg_test"), ("train_set", "val")])
def test_splits_under_other_names_are_no_classes(load, draw, names):
    for name in (f"{names[0]}/a/0.png", f"{names[0]}/b/0.png", f"{names[1]}/b/0.png"):
        root = draw(name)
    data = load("images", root)
    assert (data.info.class_names, labels(data.train), labels(data.eval)) == (("a", "b"), [0, 1], [1])


def test_a_train_is_a_class_unless_a_test_folder_stands_beside_it(load, draw):
    draw("train/0.png")
    assert load("images", draw("truck/0.png")).info.class_names == ("train", "truck")
    with pytest.raises(RefusedError, match="would become a class"):
        load("images", draw("test/0.png"))


def test_splits_inside_the_classes(load, draw):
    for name in ("a/train/0.png", "a/test/0.png", "b/train/0.png", "b/train/1.png", "b/val/0.png"):
        root = draw(name)
    data = load("images", root, eval_fraction=0.5)
    assert (labels(data.train), labels(data.eval)) == ([0, 1, 1], [1])


def test_a_pretrained_model_from_a_builder_gets_its_own_processor(load, draw, write):
    from transformers import AutoImageProcessor

    draw("a/0.png")
    root = draw("b/0.png")
    settings = '{"image_processor_type": "ConvNextImageProcessor", "size": 16, "image_mean": [0.1, 0.2, 0.3]}'
    folder = str(write("model/preprocessor_config.json", settings).parent)
    data = load("images", root, model={"kind": "custom"}, context={"pretrained": lambda: (folder,)})
    with Image.open(root / "a/0.png") as image:
        theirs = AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(data.collate([data.train[0]])["pixel_values"], theirs)
