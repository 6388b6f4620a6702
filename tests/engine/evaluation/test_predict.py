"""A saved classifier gives the accuracy that `eval` printed, in `predict` and in its exports."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn

import mocofast
from examples.resnet8 import resnet8
from mocofast.engine.evaluation.classifier import Classifier
from tests.data.writing import refusal
from tests.engine.teacher.teachers import files_of, plain_features
from tests.support import cli, tiny

SHORT = "--workers=0", "--epochs=3", "--batch_size=20"


def saved(weights, images, val_images, out, *options, protocol="linear"):
    sets = "--train", images, "--val", val_images
    return cli("eval", protocol, weights, *sets, "--out", out, *SHORT, *options)["top1"]


@pytest.fixture
def classifier(trained, images, val_images, tmp_path):
    saved(trained, images, val_images, tmp_path / "c.pt", "--cached")
    return tmp_path / "c.pt"


def predicted(classifier, data, out, *options):
    found = cli("predict", classifier, "--data", data, "--out", out, "--workers=0", *options)
    with open(out, newline="", encoding="utf-8") as file:
        return found, list(csv.DictReader(file))


def accuracy(files, classes):
    return 100 * np.mean([Path(f).parent.name == c for f, c in zip(files, classes, strict=True)])


@pytest.mark.slow
@pytest.mark.usefixtures("real_resnet")
@pytest.mark.parametrize(
    ("network", "protocol"),
    [("resnet18", "linear"), ("test_convnext", "finetune"), ("test_efficientnet", "linear")],
)
def test_predict_onnx_and_timm_give_evals_accuracy(network, protocol, images, val_images, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    torch.manual_seed(0)
    torch.save(timm.create_model(network, num_classes=0).state_dict(), tmp_path / "w.pth")
    options = f"--arch=timm/{network}", "--image_size=40", "--lr=0.01"  # No image is resized.
    file = tmp_path / "c.pt"
    top1 = saved(tmp_path / "w.pth", images, val_images, file, *options, protocol=protocol)

    found, rows = predicted(file, val_images, tmp_path / "p.csv", "--batch_size=8")
    files, classes = files_of(val_images), [row["class"] for row in rows]
    assert list(rows[0]) == ["path", "class", "probability"] and found["images"] == 37
    assert [row["path"] for row in rows] == files and accuracy(files, classes) == pytest.approx(
        top1
    )

    inputs = plain_features(nn.Identity(), files, size=40)
    cli("export", file, "--format=onnx", "--out", tmp_path / "c.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "c.onnx")
    of_onnx = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    cli("export", file, "--format=timm", "--out", tmp_path / "timm")
    model = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    for names, logits in (
        (of_onnx, torch.from_numpy(session.run(["logits"], {"images": inputs})[0])),
        (model.pretrained_cfg["label_names"], model(torch.from_numpy(inputs)).detach()),
    ):
        probabilities, best = logits.softmax(1).max(1)
        assert [names[number] for number in best] == classes
        assert [float(row["probability"]) for row in rows] == pytest.approx(probabilities, abs=1e-4)


def test_a_classifier_that_trained_in_16_bits_is_scored_as_it_predicts(
    trained, images, val_images, tmp_path, monkeypatch
):
    dtypes, guess = set(), Classifier.guess
    monkeypatch.setattr(
        Classifier,
        "guess",
        lambda model, inputs: dtypes.add(inputs.dtype) or guess(model, inputs),
    )
    saved(trained, images, val_images, tmp_path / "c.pt", "--cached", "--precision=bf16")
    assert dtypes == {torch.float32}


def test_unusable_files_are_named_and_stop_nothing(classifier, val_images, tmp_path, capfd):
    data = Path(shutil.copytree(val_images / "rows", tmp_path / "new"))
    for number in range(30):
        (data / f"broken{number}.jpg").write_bytes(b"\xff\xd8 no picture")
    found, rows = predicted(classifier, data, tmp_path / "p.csv")
    assert found["images"] == len(rows) == sum(found["per_class"].values()) == 7
    assert len(found["unusable"]) == 30 and "broken29.jpg is unusable" in capfd.readouterr().err


def test_a_single_image_is_labelled_too(classifier, val_images, tmp_path):
    first, *_ = predicted(classifier, val_images, tmp_path / "all.csv")[1]
    (row,) = predicted(classifier, first["path"], tmp_path / "one.csv")[1]
    assert (row["path"], row["class"]) == (first["path"], first["class"])


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ('=HYPERLINK("x")', '\'=HYPERLINK("x")'),
        ("-2+3", "'-2+3"),
        (" @sum", "' @sum"),
        ("-1", "-1"),
        ('a, "b"\nÄ', 'a, "b"\nÄ'),
    ],
)
def test_names_stay_text_in_a_spreadsheet(classifier, val_images, tmp_path, name, cell):
    state = torch.load(classifier)
    state._metadata["mocofast"]["classifier"]["classes"] = [name] * 6
    torch.save(state, classifier)
    (tmp_path / "new").mkdir()
    shutil.copy(files_of(val_images)[0], os.fsencode(tmp_path) + b"/new/\xff.jpg")
    (row,) = predicted(classifier, tmp_path / "new", tmp_path / "p.csv")[1]
    assert row["class"] == cell and row["path"].endswith("\\udcff.jpg")


def test_earlier_predictions_and_inputs_are_kept(classifier, val_images, trained, tmp_path, capsys):
    words = "predict", classifier, "--data", val_images, "--workers=0", "--out"
    cli(*words, tmp_path / "p.csv")
    assert "--overwrite" in refusal(capsys, *words, tmp_path / "p.csv")
    assert cli(*words, tmp_path / "p.csv", "--overwrite")["images"] == 37
    for file in classifier, files_of(val_images)[0]:
        assert "inputs" in refusal(capsys, *words, file, "--overwrite")
    assert "eval linear --out" in refusal(
        capsys, "predict", trained, *words[2:], tmp_path / "q.csv"
    )
    assert not (tmp_path / "q.csv").exists()


class WithOwnFc(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 5)

    def forward(self, images):
        return self.fc(images.std((2, 3)))


def test_a_users_backbone_keeps_its_own_fc_and_is_never_imported_unasked(
    images, val_images, tmp_path, capsys
):
    arch, backbone = f"--arch=import:{__name__}:WithOwnFc", WithOwnFc()
    torch.save(backbone.state_dict(), tmp_path / "w.pth")
    top1 = saved(tmp_path / "w.pth", images, val_images, tmp_path / "c.pt", arch, "--image_size=32")
    assert torch.equal(torch.load(tmp_path / "c.pt")["fc.weight"], backbone.fc.weight)
    words = "predict", tmp_path / "c.pt", "--data", val_images, "--out", tmp_path / "p.csv"
    assert "repeat it: --arch import:" in refusal(capsys, *words)
    rows = predicted(tmp_path / "c.pt", val_images, tmp_path / "p.csv", arch)[1]
    assert accuracy(files_of(val_images), [row["class"] for row in rows]) == pytest.approx(top1)


@pytest.mark.parametrize("stem", ["imagenet", "cifar"])
def test_the_example_builds_resnet8_without_mocofast(images, tmp_path, stem):
    changes = {"model.arch": "resnet8", "model.stem": stem, "train.stop_at_step": 1}
    mocofast.pretrain(tiny(images, tmp_path / "run", changes))
    cli("export", tmp_path / "run", "--format=state_dict", "--out", tmp_path / "w.pt")
    probe = torch.randn(2, 3, 32, 32)
    ours = mocofast.load_backbone(tmp_path / "run")
    torch.testing.assert_close(resnet8(tmp_path / "w.pt")(probe), ours(probe))
