"""Photos as their files: the server's pixels are the client's, or else the pixels themselves are sent."""

import io
import weakref

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from remote_cases import assert_same, summary

import vlm_lens as vl
from vlm_lens.remote import client
from vlm_lens.remote.parcels import Packer, Waiting, bytes_of
from vlm_lens.remote.photo_files import file_of

PROBE = vl.probe("vision_encoder.encoder_layers.0.hook_resid_pre", reduce="none")(summary)
PHOTO = vl.testing.photo(30, 20)


def saved(image=PHOTO, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tagged(**tags):
    exif = Image.Exif()
    exif.update({ExifTags.Base[name]: value for name, value in tags.items()})
    return exif


def assert_arrives(batch, parcel):
    inputs = parcel.packed.unpack()
    assert inputs.keys() == batch.inputs.keys()
    for name, x in batch.inputs.items():
        assert inputs[name].dtype == x.dtype and torch.equal(inputs[name], x), name


def test_every_family_makes_its_pixels_from_files(family):
    wide, tall = saved(), saved(vl.testing.photo(20, 30, seed=1))
    items = [family.adapter.prepare(vl.Sample(one, "What?")) for one in (wide, tall, [tall, wide])]
    for key in set(map(family.adapter.batch_key, items)):
        batch = family.collate([item for item in items if family.adapter.batch_key(item) == key])
        parcel = Packer(family.adapter).pack(batch)
        assert_arrives(batch, parcel)
        assert len(parcel.from_files) == len(batch)


def test_the_clients_settings_reach_the_server(gemma):
    crops = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8, "image_mean": [0.1, 0.2, 0.3]}
    model = vl.wrap(gemma.hf_model, gemma.processor, processor_kwargs=crops)
    batch = model.prepare(saved())
    parcel = Packer(model.adapter).pack(batch)
    assert len(batch.inputs["pixel_values"]) > 1 and parcel.from_files
    assert_arrives(batch, parcel)


def test_a_file_stands_only_for_the_pixels_that_were_read(gemma, tmp_path):
    def from_disk(name):
        (tmp_path / name).write_bytes(saved())
        return tmp_path / name

    painted, replaced, gone = (vl.data.load_photo(from_disk(f"{name}.jpg")) for name in "abc")
    painted.putpixel((3, 3), (1, 2, 3))
    (tmp_path / "b.jpg").write_bytes(saved(PHOTO.rotate(180)))
    (tmp_path / "c.jpg").unlink()
    faint = PHOTO.convert("RGBA")
    faint.putalpha(100)
    deep = Image.fromarray(np.asarray(PHOTO.convert("L")).astype(np.uint16) * 257)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    as_files = {
        "path": from_disk("d.jpg"),
        "opened": Image.open(from_disk("e.jpg")),
        "grey": saved(PHOTO.convert("L")),
        "inks": saved(PHOTO.convert("CMYK")),
        "progressive": saved(progressive=True),
        "restarts": saved(restart_marker_blocks=1),
        "profile": saved(icc_profile=profile),
        "palette": saved(PHOTO.quantize(16), "PNG"),
        "turned png": saved(kind="PNG", exif=tagged(Orientation=6)),
        **{f"turn {turn}": saved(exif=tagged(Orientation=turn)) for turn in range(1, 9)},
    }
    as_values = {
        "painted": painted,
        "replaced": replaced,
        "gone": gone,
        "cropped": Image.open(from_disk("f.jpg")).crop((0, 0, 20, 20)),
        "array": np.asarray(PHOTO),
        "alpha": saved(faint, "PNG"),
        "clear colour": saved(PHOTO.quantize(16), "PNG", transparency=0),
        "16 bits": saved(deep, "PNG"),
        "tiff": saved(kind="TIFF"),
    }
    for name, photo in (as_files | as_values).items():
        batch = gemma.prepare(photo)
        parcel = Packer(gemma.adapter).pack(batch)
        assert bool(parcel.from_files) == (name in as_files), name
        assert_arrives(batch, parcel)


def test_a_files_metadata_stays_here():
    text = PngImagePlugin.PngInfo()
    text.add_text("Author", "private")
    exif = tagged(Artist="private", Orientation=3)
    for data in (
        saved(exif=exif, comment="private", xmp=b"private"),
        saved(kind="PNG", pnginfo=text, exif=exif),
    ):
        assert b"private" not in file_of(vl.data.load_photo(data + b"a private video")).data


def test_a_file_that_is_larger_than_its_pixels_is_not_sent(gemma):
    assert not Packer(gemma.adapter).pack(gemma.prepare(saved(vl.testing.photo(600, 400), "PNG"))).from_files


def test_pixels_that_the_user_changed_in_a_batch_are_the_ones_sent(gemma):
    alone, pair = gemma.prepare(saved()), gemma.prepare_batch([vl.Sample(saved())] * 2)
    for batch in (alone, pair):
        batch.inputs["pixel_values"][0, 0, 0, 0] += 0.5
        assert_arrives(batch, Packer(gemma.adapter).pack(batch))


@pytest.mark.parametrize("as_file", [True, False])
def test_a_photo_goes_once_a_job_and_the_dry_run_knows(gemma, as_file):
    model = vl.wrap(gemma.hf_model, gemma.processor, remote=vl.Remote("local", send_files=as_file))
    noise = [np.random.default_rng(seed).integers(0, 256, (24, 24, 3), np.uint8) for seed in range(8)]
    files = [saved(Image.fromarray(one), quality=100) for one in noise]
    sent, planned = [], []
    for photos in (files[:1] * 8, files):
        samples = [vl.Sample(photo, f"Question {number}?") for number, photo in enumerate(photos)]
        planned.append(vl.dry_run.probe(model, samples, PROBE).total.up)
        before = model.runner.client.bytes_up
        assert_same(*(one.probe(samples, PROBE, progress=False) for one in (gemma, model)))
        sent.append(model.runner.client.bytes_up - before)
    assert model.runner.client.takes_files == as_file
    each = len(files[0]) if as_file else 32 * 32 * 3
    assert sent[1] - sent[0] == pytest.approx(7 * each, rel=0.4)
    assert planned[1] - planned[0] == pytest.approx(sent[1] - sent[0], rel=0.4)


def test_a_job_is_filled_by_distinct_photos_and_holds_no_pixels(gemma):
    held = []

    def batches():
        for seed in (0, 0, 0, 1, 1, 2):
            batch = gemma.prepare(saved(vl.testing.photo(30, 20, seed)))
            held.append(weakref.ref(batch.inputs["pixel_values"]))
            yield batch

    waiting = Waiting(Packer(gemma.adapter), batches())
    parcels = waiting.take(float("inf"), float("inf"))
    assert not any(pixels() is not None for pixels in held)
    assert len({part for parcel in parcels for part in parcel.shared}) == 3
    waiting.put_back(parcels)
    assert len(waiting.take(bytes_of(parcels[:5]), float("inf"))) == 5


def test_labelled_photos_go_as_their_files(tmp_path):
    data = vl.data.coco_panoptic(vl.testing.write_coco(tmp_path, fit=1, heldout=1))
    assert file_of(vl.data.load_photo(data.fit[0].image()))


@pytest.mark.parametrize(("fault", "said"), [("rounds", "other pixels"), ("lacks", "No module named 'PIL'")])
def test_a_server_that_cannot_make_our_pixels_is_named_and_gets_them(gemma, monkeypatch, fault, said):
    def one_level_off(image, *arguments, **options):
        image.load()
        photo = image.copy()
        photo.paste(photo.point(lambda value: value + 1).crop((0, 0, 3, 3)))
        return photo

    def no_pillow(name, *arguments, real=__import__, **options):
        if name.startswith("PIL"):
            raise ModuleNotFoundError("No module named 'PIL'")
        return real(name, *arguments, **options)

    def run_there(*arguments, run=client.run_here):
        with monkeypatch.context() as there:
            if fault == "rounds":
                there.setattr(Image.Image, "convert", one_level_off)
            else:
                there.setattr("builtins.__import__", no_pillow)
            return run(*arguments)

    monkeypatch.setattr(client, "run_here", run_there)
    samples = [vl.Sample(saved(vl.testing.photo(30, 20, seed))) for seed in range(2)]
    for use in (
        lambda m: m.probe(samples, PROBE, progress=False)["summary"].data,
        lambda m: m(m.prepare(saved())).detach(),
    ):
        model = vl.wrap(gemma.hf_model, gemma.processor, remote="local")
        with pytest.warns(UserWarning, match=f"{said}.*go as pixels") as caught:
            np.testing.assert_allclose(use(model), use(gemma), atol=1e-5)
            use(model)
        assert len(caught) == 1 and model.runner.client.jobs == 3
