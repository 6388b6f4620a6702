import shutil

import numpy as np
from PIL import Image, ImageOps
from sklearn.neighbors import NearestNeighbors

import mocofast
from tests.data.writing import refusal
from tests.support import cli, mean_error, tiny


def test_the_rows_are_the_nearest_by_cosine_and_embed_knows_the_labels(
    trained, val_images, tmp_path
):
    options = trained, "--data", val_images, "--workers=0"
    rows = cli("similar", *options, "--rows=3", "--neighbours=4", "--out", tmp_path / "s.png")[
        "rows"
    ]
    cli("embed", *options, "--out", tmp_path / "f.npz")
    stored = np.load(tmp_path / "f.npz")
    paths = stored["paths"].tolist()
    search = NearestNeighbors(n_neighbors=5, metric="cosine").fit(stored["features"])
    nearest = search.kneighbors(stored["features"][[paths.index(row[0]) for row in rows]])[1]
    assert len(rows) == 3 and rows == [[paths[place] for place in row] for row in nearest]
    assert Image.open(tmp_path / "s.png").size > (5 * 128, 3 * 128)
    assert stored["classes"][stored["labels"]].tolist() == [path.split("/")[-2] for path in paths]


def test_before_shows_what_each_encoder_shows_alone(untrained, images, val_images, tmp_path):
    other = {"train.stop_at_step": 0, "train.seed": 1, "augment.mean": (0.1, 0.9, 0.3)}
    mocofast.pretrain(tiny(images, tmp_path / "other", other))

    def similar(checkpoint, *options):
        options += "--rows=2", "--neighbours=3", "--workers=0", "--out", tmp_path / "s.png"
        result = cli("similar", checkpoint, "--data", val_images, *options)
        return result, np.asarray(Image.open(tmp_path / "s.png"))

    both, sheet = similar(untrained, "--before", tmp_path / "other")
    assert both["rows"] == similar(untrained)[0]["rows"] != both["rows_before"]
    assert both["rows_before"] == similar(tmp_path / "other")[0]["rows"]

    # Down the middle of each column of tiles stand the pictures that the result names.
    for row, (before, after) in enumerate(zip(both["rows_before"], both["rows"], strict=True)):
        lefts = 6, 158, 292, 426, 578, 712, 846
        for left, path in zip(lefts, before + after[1:], strict=True):
            wanted = ImageOps.pad(Image.open(path), (128, 128), color="lightgrey")
            assert mean_error(sheet[36 + 164 * row :, left:][:128, :128], wanted) < 2


def test_no_input_is_overwritten(untrained, val_images, tmp_path, capsys):
    listed = shutil.copy(next(val_images.rglob("*.jpg")), tmp_path / "listed.png")
    earlier = shutil.copy(next(untrained.glob("checkpoints/*.pt")), tmp_path / "earlier.png")
    (tmp_path / "list.txt").write_text(str(listed))
    words = "similar", untrained, "--before", earlier, "--data", tmp_path / "list.txt"
    for out in listed, earlier:
        content = out.read_bytes()
        assert "command's inputs" in refusal(capsys, *words, "--overwrite", "--out", out)
        assert out.read_bytes() == content
