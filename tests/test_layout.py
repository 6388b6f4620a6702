"""The packages keep their layers, and the library stays light for its callers."""

import logging
import shutil
import sys
from pathlib import Path

import pytest

import mocofast
from tests.support import CHECKOUT, finish, losses, start, tiny

SOURCE = ("engine", "kernels", "data", "bench", "mocofast")


@pytest.mark.parametrize(
    ("file", "line", "complaint"),
    [
        ("engine/metrics/health.py", "import mocofast.engine.training.step", "is not allowed"),
        ("engine/export/writers.py", "import mocofast.engine.evaluation.knn", "is not allowed"),
        ("data/index/index.py", "import mocofast.data.loader", "is not allowed"),
        ("engine/stray.py", "", "not listed as layers"),
    ],
)
def test_an_import_against_the_layers_fails_the_linter(tmp_path, file, line, complaint):
    pytest.importorskip("importlinter")
    for folder in SOURCE:
        shutil.copytree(CHECKOUT / folder, tmp_path / folder, symlinks=True)
    shutil.copy(CHECKOUT / "pyproject.toml", tmp_path)
    with (tmp_path / file).open("a") as source:
        source.write(f"{line}\n")
    linter = Path(sys.executable).with_name("lint-imports")
    output, _ = finish(start("env", "-C", tmp_path, linter, PYTHONPATH=str(tmp_path)), status=1)
    assert complaint in output


@pytest.mark.parametrize(
    ("code", "allowed"),
    [
        (
            "from mocofast.kernels import ema_update_, queue_info_nce",
            ("kernels.dispatch", "kernels.ema", "kernels.info_nce", "kernels.launch", "base."),
        ),
        (
            "from mocofast import load_backbone",
            (
                "engine.checkpoint",
                "engine.weights",
                "engine.models",
                "engine.config",
                "engine.fitting",
                "engine.growth",
                "engine.methods",
                "data.config",
                "base.",
            ),
        ),
    ],
    ids=["kernels", "load_backbone"],
)
def test_what_users_import_pulls_in_no_training_machinery(code, allowed):
    modules = finish(start(sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"))[0]
    ours = [n.removeprefix("mocofast.") for n in modules.split() if n.startswith("mocofast.")]
    assert [name for name in ours if "." in name and not name.startswith(allowed)] == []
    assert not {"tensorboard", "matplotlib", "nvidia.dali", "pytest"} & set(modules.split())


@pytest.fixture
def logger():
    logger = logging.getLogger("mocofast")
    yield logger
    logger.setLevel(logging.NOTSET)
    logger.handlers.clear()


def test_a_caller_can_silence_the_library_or_take_its_messages(images, tmp_path, capfd, logger):
    def train(steps):
        mocofast.pretrain(tiny(images, tmp_path / "run", {"train.stop_at_step": steps}))
        return "".join(capfd.readouterr())

    assert "step 1/" in train(1) and logger.handlers == []
    logger.setLevel(logging.ERROR)
    assert train(2) == ""
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.FileHandler(tmp_path / "log", delay=True))
    assert train(3) == "" and "step 3/" in (tmp_path / "log").read_text()
    assert len(losses(tmp_path / "run")) == 3
