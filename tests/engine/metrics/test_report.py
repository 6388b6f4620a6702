import json
import shutil
import signal
from html.parser import HTMLParser

import pytest

import mocofast
from mocofast.engine.training.ablation import ablate, ablation_configs
from mocofast.engine.training.loop import Loop
from tests.support import cli, flags, losses, tiny


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_the_page_is_self_contained_and_keeps_text_as_text(trained, tmp_path):
    hostile = "<script>{{ 7 * 7 }} $x^$ & é"
    other = shutil.copytree(trained, tmp_path / hostile, ignore=shutil.ignore_patterns("*.pt"))
    config = other / "config.yaml"
    config.write_text(config.read_text().replace("temperature: 0.2", "temperature: 0.5"))
    (other / "warnings.jsonl").write_text(json.dumps({"step": 2, "message": hostile}) + "\n")
    cli("report", trained, other, "--out", tmp_path / "r.html")

    page = Page(tmp_path / "r.html")
    assert "script" not in page.tags
    assert len(page.links) == 9 and all(link.startswith("data:") for link in page.links)
    assert {str(other), f"Step 2: {hostile}", f"{losses(trained)[-1]:.3f}"} <= set(page.texts)
    differing = page.texts[
        page.texts.index("Settings that differ") : page.texts.index("Shared settings")
    ]
    assert [t for t in differing if t.startswith(("moco.", "train."))] == ["moco.temperature"]


def test_one_command_runs_and_reports_an_ablation(images, tmp_path):
    result = cli("ablate", "shuffle-bn", *flags(images, tmp_path, {"train.stop_at_step": 1}))
    on, off = (summary["loss"] for summary in result["runs"].values())
    assert on != off and "moco.shuffle_bn" in Page(tmp_path / "report.html").texts


@pytest.mark.usefixtures("whole_sample")
def test_a_signal_as_one_run_ends_stops_the_set(images, tmp_path, monkeypatch):
    finish_saving = Loop.finish_saving

    def signalled(loop):
        signal.raise_signal(signal.SIGUSR1)
        finish_saving(loop)

    monkeypatch.setattr(Loop, "finish_saving", signalled)
    config = tiny(images, tmp_path, {"train.stop_at_step": 2})
    assert ablate("shuffle-bn", config) is None
    assert [len(losses(run.out)) for run in ablation_configs("shuffle-bn", config)] == [2, 0]


@pytest.mark.parametrize(("name", "runs"), [("mechanisms", 11), ("momentum", 4), ("overview", 5)])
@pytest.mark.parametrize("preset", ["v1", "cifar10", "cifar10-cpu"])
def test_every_ablation_is_a_valid_and_distinct_config(name, runs, preset):
    configs = ablation_configs(name, mocofast.Config.preset(preset))
    assert len({config.override({"out": ""}) for config in configs}) == runs
