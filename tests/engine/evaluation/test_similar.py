import numpy as np
from PIL import Image
from sklearn.neighbors import NearestNeighbors

from tests.support import cli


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
