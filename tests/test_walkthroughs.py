"""The walkthroughs' commands and programs run in their order, and print what the pages show.

They get a twentieth of the images, two steps, and small local networks in place of the hub's.
"""

import csv
import re
import runpy
import shlex
import sys

import pytest
import timm
from PIL import Image

from mocofast.cli import main
from tests.support import CHECKOUT

pytestmark = pytest.mark.slow


@pytest.fixture
def follow(tmp_path, monkeypatch, capsys, real_resnet):
    from tests.engine.weights.test_transformers import saved_classifier

    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(CHECKOUT / "examples")
    saved_classifier("dinov2", tmp_path / "teacher")
    student = timm.create_model("resnet18.a1_in1k")
    timm.models._hub.save_for_hf(student, tmp_path / "student", safe_serialization=True)
    smaller = {
        "hf-hub:facebook/dinov2-small": "teacher",
        "hf-hub:timm/resnet18.a1_in1k": "student",
        "shapes.py shapes": "shapes.py shapes --share 0.05",
        "--train.epochs": "--train.stop_at_step 2 --train.epochs",
        "\\\n": "",
    }

    def run(program, *words):
        if program == "python":
            monkeypatch.setattr(sys, "argv", list(words))
            runpy.run_path(words[0], run_name="__main__")
        elif program == "mocofast":
            assert main(list(words)) == 0
        else:
            assert (program, words[0]) == ("pip", "install")

    def follow(page):
        """Returns what the last of the page's programs printed."""
        text = (CHECKOUT / "docs" / page).read_text()
        for old, new in smaller.items():
            text = text.replace(old, new)
        printed = ""
        for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
            if language == "text":
                # The figures differ, so a line's first word stands for it. Paths are not output.
                shown = {line.split()[0] for line in code.splitlines() if line[0].isalpha()}
                words = {word for word in shown if not re.search("[/,]", word)}
                assert words <= {line.split()[0] for line in printed.splitlines() if line.split()}
                continue
            if language == "python":
                exec(code, {})
            else:
                for line in code.splitlines():
                    run(*shlex.split(line))
            printed = "\n".join(capsys.readouterr())
        return printed

    return follow


def test_from_a_folder_to_predictions(follow):
    pytest.importorskip("onnxruntime")
    of_onnx = follow("walkthrough-classifier.md")
    with open("predictions.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 6 and rows[0]["path"].endswith("shapes/new/0000.jpg")
    assert of_onnx.strip() == rows[0]["class"] and Image.open("similar.png").format == "PNG"


def test_from_a_folder_to_a_segmentation_model(follow):
    assert "torch.Size([112, 112])" in follow("walkthrough-segmentation.md")
    assert Image.open("probe.png").format == "PNG"
