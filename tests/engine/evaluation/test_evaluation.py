import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

import mocofast
from mocofast.cli import main
from tests.data.writing import refusal
from tests.engine.evaluation.run_commands import fine_tuning_in_float64
from tests.engine.evaluation.test_knn import scikit_learn
from tests.support import assert_same_tensors, cli, run_ranks


def embed(checkpoint, folder, out):
    cli("embed", checkpoint, "--data", folder, "--out", out, "--batch_size=16")
    saved = np.load(out)
    return saved["features"], saved["paths"]


def test_embed_and_knn_agree_with_torchvision_and_scikit_learn(
    trained, images, val_images, tmp_path
):
    (features, paths), (queries, val_paths) = (
        embed(trained, f, tmp_path / "f.npz") for f in (images, val_images)
    )
    assert sorted(paths) == sorted(map(str, images.rglob("*.jpg")))
    prepare = v2.Compose(
        [
            *(
                v2.ToImage(),
                v2.CenterCrop(40),
                v2.Resize(32),
                v2.ToDtype(torch.float32, scale=True),
            ),
            v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    wanted = mocofast.load_backbone(trained)(torch.stack([prepare(Image.open(p)) for p in paths]))
    np.testing.assert_allclose(features, wanted.detach(), atol=1e-4)

    labels, truth = ([path.split("/")[-2] for path in group] for group in (paths, val_paths))
    result = cli("eval", "knn", trained, "--train", images, "--val", val_images)
    top1 = 100 * scikit_learn(result["k"]).fit(features, labels).score(queries, truth)
    assert (result["top1"], result["images"]) == (pytest.approx(top1), 37)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """Two classes that any classifier can learn. In each set, one file of the 41 is unusable."""
    folder, rng = tmp_path_factory.mktemp("colours"), np.random.default_rng(0)
    for part in folder / "train", folder / "val":
        for name, channel in ("red", 0), ("blue", 2):
            (part / name).mkdir(parents=True)
            for number in range(20):
                pixels = rng.integers(0, 60, (16, 16, 3), dtype=np.uint8)
                pixels[..., channel] += 190
                Image.fromarray(pixels).save(part / name / f"{number}.png")
        (part / "red/broken.png").write_text(part.name)
    return folder


def classify(mode, trained, colours, *options):
    sets = "--train", colours / "train", "--val", colours / "val"
    return ["eval", mode, trained, *sets, "--precision=fp32", "--batch_size=20", *options]


@pytest.mark.parametrize("options", [["--epochs=5"], ["--epochs=20", "--cached"]], ids=str)
def test_linear_evaluation_learns_and_leaves_the_backbone_alone(
    trained, colours, tmp_path, options
):
    result = cli(
        *classify("linear", trained, colours, *options, "--lr=0.1", "--out", tmp_path / "m.pt")
    )
    assert (result["top1"], result["images"]) == (100, 40)
    saved = {n: t for n, t in torch.load(tmp_path / "m.pt").items() if not n.startswith("fc.")}
    assert_same_tensors(saved, mocofast.load_backbone(trained).state_dict())


@pytest.mark.slow
def test_two_ranks_count_every_image_once_and_fine_tune_as_one(
    trained, colours, images, val_images, tmp_path
):
    def commands(tag):
        return [
            ["eval", "knn", trained, "--train", images, "--val", val_images],
            ["eval", "knn", trained, "--train", images, "--val", images, "--label_fraction=0.5"],
            ["embed", trained, "--data", colours / "val", "--out", tmp_path / f"{tag}.npz"],
            classify("linear", trained, colours, "--cached", "--epochs=20"),
            classify(
                "finetune",
                trained,
                colours,
                "--epochs=1",
                "--lr=0.001",
                "--out",
                tmp_path / f"{tag}.pt",
            ),
        ]

    with fine_tuning_in_float64():
        alone = [cli(*command) for command in commands("one")]
    listed = json.dumps([[*map(str, command), "--json"] for command in commands("two")])
    output, _ = run_ranks(2, "-m", "tests.engine.evaluation.run_commands", listed)
    for one, two in zip(alone, map(json.loads, output.splitlines()), strict=True):
        assert (one["images"], one.get("top1")) == (two["images"], two.get("top1"))

    one, two = (np.load(tmp_path / f"{tag}.npz") for tag in ("one", "two"))
    assert list(one["paths"]) == list(two["paths"])
    np.testing.assert_allclose(one["features"], two["features"], atol=1e-4)
    one, two = (torch.load(tmp_path / f"{tag}.pt") for tag in ("one", "two"))
    start = mocofast.load_backbone(trained).state_dict()
    for name in ("conv1.weight", "layer3.0.bn1.weight", "layer4.0.bn2.running_var"):
        assert (one[name] - two[name]).norm() < 1e-6 * (one[name] - start[name]).norm()


def test_other_classes_and_missing_labels_are_named(trained, images, val_images, tmp_path, capsys):
    val = shutil.copytree(val_images, tmp_path / "val")
    (val / "rows").rename(val / "stripes")
    for folder, cause in (val, "['stripes']"), (val / "dots", "have no class"):
        assert main(["eval", "knn", str(trained), f"--train={images}", f"--val={folder}"]) == 2
        assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    "mode", [["knn"], ["linear", "--cached", "--epochs=20", "--lr=0.1"]], ids=str
)
def test_validation_may_lack_a_class(trained, colours, tmp_path, mode):
    shutil.copytree(colours / "val/red", tmp_path / "red")  # Second in training, and first here.
    sets = "--train", colours / "train", "--val", tmp_path
    result = cli("eval", mode[0], trained, *sets, "--precision=fp32", "--batch_size=20", *mode[1:])
    assert (result["top1"], result["images"]) == (100, 20)


def test_one_class_in_all_is_refused(trained, colours, tmp_path, capsys):
    shutil.copytree(colours / "val/red", tmp_path / "red")
    errors = refusal(capsys, "eval", "knn", trained, "--train", tmp_path, "--val", tmp_path)
    assert "the one class 'red'" in errors


def test_a_list_with_a_header_scores_as_its_folder_does(trained, images, val_images, tmp_path):
    for name, folder in ("train", images), ("val", val_images):
        paths = map(str, sorted(folder.rglob("*.jpg")))
        (tmp_path / name).write_text("\n".join(["path", *paths]))
    listed = cli("eval", "knn", trained, "--train", tmp_path / "train", "--val", tmp_path / "val")
    assert listed == cli("eval", "knn", trained, "--train", images, "--val", val_images)
    assert listed["top1"] < 100
