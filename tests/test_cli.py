import re
import shutil
import signal
import sys
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata

import pytest

import mocofast
from mocofast import demo
from mocofast.arguments import Parser
from mocofast.cli import main
from mocofast.commands import COMMANDS
from mocofast.engine.config import OPTIONS, flatten
from mocofast.engine.runtime.plan import require_divisible
from mocofast.engine.training.loop import Loop
from tests.support import CHECKOUT, cli, finish, flags, losses, start


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--data.path=/no/such/folder"], "does not exist"),
        (["--data.path="], "No dataset"),
        (["--data.path=a", "--data.path=b"], "takes one"),
        (["--out="], "No run folder"),
        (["--out=/dev/null/run"], "Cannot write"),
        (["--train.epoch=3"], "Did you mean train.epochs?"),
        (["--train.epochs=many"], "train.epochs"),
        (["--train.epochs=null"], "train.epochs"),
        (["--train.epochs=0"], "at least 1"),
        (["--moco.temperature=.nan"], "finite number"),
        (["--model.arch=vit"], "resnet18"),
        (["--preset=v4"], "cifar10"),
        (["--config=/no/such.yaml"], "config file"),
        (["--train.batch_size=20"], "not a multiple of moco.bn_group_size"),
        (["--moco.queue_size=8"], "smaller than the 16 keys"),
        (["--moco.queue_size=16", "--moco.symmetric=true"], "smaller than the 32 keys"),
        (["--train.batch_size=128", "--moco.queue_size=128"], "fewer than one batch"),
        (["--data.backend=nvjpeg"], "needs a CUDA GPU"),
        (["--data.color=dali"], "data.color"),
        (["--optim.impl=apex"], "github.com/NVIDIA/apex"),
        (["--train.precision=bf16", "--data.image_size=16"], "wrong gradients"),
        (["--train.cuda_graph=true"], "needs a CUDA GPU"),
        (["--model.init=/no/such.pt"], "Cannot read"),
        (["--monitor.val=x"], "both monitor.train and monitor.val"),
    ],
    ids=str,
)
def test_a_mistake_exits_2_before_any_training(images, tmp_path, capsys, monkeypatch, words, cause):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    named = tuple(word.partition("=")[0] + "=" for word in words)
    others = [flag for flag in flags(images, tmp_path) if not flag.startswith(named)]
    assert main(["pretrain", *others, *words]) == 2
    output, errors = capsys.readouterr()
    assert cause in errors and len(errors.splitlines()) <= 6
    assert output == "" and losses(tmp_path) == []


def test_ranks_must_divide_the_groups():
    with pytest.raises(mocofast.UsageError, match="Use 1, 2, 4, 8 ranks"):
        require_divisible(mocofast.Config(), 3)


def parse(*words):
    parser = Parser("pretrain")
    parser.add_pretrain_options()
    return parser.parse_config(words, parser.parse_args(list(words)))


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_flags_beat_files_and_files_beat_presets_in_any_order(tmp_path, start, newline):
    text = start + "optim:\n  lr: 1e-2\ntrain:\n  epochs: 7\nout: é\n".replace("\n", newline)
    (tmp_path / "c.yaml").write_bytes(text.encode())
    config = parse("--train.epochs=200", f"--config={tmp_path}/c.yaml", "--preset=cifar10")
    assert config == mocofast.Config.preset("cifar10").override({"optim.lr": 0.01, "out": "é"})


@pytest.mark.parametrize(
    "text", ["train: {epoch: 3}", "train: 3", "- a", "a: [", "train: {seed: x}"]
)
def test_a_bad_config_file_is_named(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(mocofast.UsageError, match=r"c\.yaml"):
        parse(f"--config={tmp_path}/c.yaml")


@pytest.mark.parametrize("text", ["", "# train: {epochs: 3}\n"])
def test_a_config_file_with_no_keys_changes_nothing(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    assert parse(f"--config={tmp_path}/c.yaml") == parse()


def test_a_key_left_blank_is_named(tmp_path):
    (tmp_path / "c.yaml").write_text("data:\n  path:\n")
    with pytest.raises(mocofast.UsageError, match=r"data\.path has no value"):
        parse(f"--config={tmp_path}/c.yaml")


@pytest.mark.parametrize("path", ["007", "1e3", "null", "a: b", "[x]", "no"])
def test_a_path_stays_text(path):
    config = parse("--data.path", path, "--out", path)
    assert config.data.path == config.out == path


@pytest.mark.parametrize(
    ("preset", "values"),
    [
        ("v1", ("resnet50", "linear", 65536, 0.999, 0.07, 256, 32, 0.03, 1e-4, 200, 0.2)),
        ("v2", ("resnet50", "mlp", 65536, 0.999, 0.2, 256, 32, 0.03, 1e-4, 200, 0.2)),
        ("cifar10", ("resnet18", "linear", 4096, 0.99, 0.1, 512, 64, 0.06, 5e-4, 200, 0.08)),
        ("cifar10-cpu", ("resnet18", "mlp", 4096, 0.99, 0.1, 256, 128, 0.06, 5e-4, 15, 0.2)),
    ],
)
def test_presets_are_the_published_recipes(preset, values):
    keys = (
        *("model.arch", "model.head", "moco.queue_size", "moco.momentum", "moco.temperature"),
        *("train.batch_size", "moco.bn_group_size", "optim.lr", "optim.weight_decay"),
        *("train.epochs", "augment.min_area"),
    )
    assert tuple(map(flatten(asdict(parse("--preset", preset))).get, keys)) == values


def test_help_imports_no_torch():
    code = (
        "import contextlib, sys; from mocofast.cli import COMMANDS, main; main(['--help'])\n"
        "for name in COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): main([*name.split(), '--help'])\n"
        "assert 'torch' not in sys.modules"
    )
    assert finish(start(sys.executable, "-c", code))[0].count("usage:") == 1 + len(COMMANDS)


@pytest.fixture
def toy_demo(monkeypatch):
    monkeypatch.setattr(demo, "_TRAIN_IMAGES", 64)
    monkeypatch.setattr(demo, "_VAL_IMAGES", 12)
    monkeypatch.setattr(demo, "_EPOCHS", 1)


@pytest.mark.slow
def test_the_demo_at_toy_size(toy_demo, tmp_path, capsys):
    result = cli("demo", "--out", tmp_path)
    sets = "--train", tmp_path / "images/train", "--val", tmp_path / "images/val"
    assert result["knn_after"] == cli("eval", "knn", tmp_path / "run", *sets)["top1"]
    assert "synthetic" in capsys.readouterr().err


@pytest.mark.usefixtures("whole_sample")
def test_a_signal_before_the_demo_trains_stops_it(toy_demo, tmp_path, monkeypatch):
    finish_saving = Loop.finish_saving

    def signalled_once(loop):
        monkeypatch.setattr(Loop, "finish_saving", finish_saving)
        signal.raise_signal(signal.SIGUSR1)
        finish_saving(loop)

    monkeypatch.setattr(demo, "_EPOCHS", 3)
    monkeypatch.setattr(Loop, "finish_saving", signalled_once)
    assert demo.run_demo(tmp_path) is None
    assert losses(tmp_path / "run") == [] and not (tmp_path / "run/finished").exists()


def test_the_manual_names_every_key_and_command():
    reference = (CHECKOUT / "docs/config.md").read_text()
    assert re.findall(r"^\| `(\w+\.\w+)`", reference, re.MULTILINE) == list(OPTIONS)
    assert [name for name in COMMANDS if f"`{name}" not in reference] == []


@pytest.mark.slow
def test_an_installed_wheel_runs_the_job_and_the_benchmarks(images, tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    source = shutil.copytree(CHECKOUT, tmp_path / "source", symlinks=True, ignore=ignored)
    site = tmp_path / "site"
    options = "--no-deps", "--no-build-isolation", "--no-index", "--target", site
    # From outside the checkout, whose `kernels` would hide a setuptools plug-in of that name.
    pip = "env", "-C", tmp_path, sys.executable, "-m", "pip"
    finish(start(*pip, "install", *options, source, PYTHONPATH=""))
    assert sorted(p.name for p in site.iterdir() if "dist-info" not in p.name) == [
        "bin",
        "mocofast",
    ]

    def installed(*words):
        return finish(start("env", "-C", site / "bin", "./mocofast", *words, PYTHONPATH=str(site)))

    _, errors = installed("pretrain", *flags(images, tmp_path / "run", {"train.stop_at_step": 1}))
    assert "C++ (batch_norm)" in errors
    installed("report", tmp_path / "run", "--out", tmp_path / "report.html")
    installed("bench", "shuffle", "--quick", "--out", tmp_path)
    assert len(losses(tmp_path / "run")) == 1 and (tmp_path / "bench.png").exists()


def test_the_version_is_the_installed_one(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"mocofast {mocofast.__version__}\n"
    assert mocofast.__version__ == metadata.version("mocofast")


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_fits_80_columns_and_shows_no_types(command, capsys):
    with suppress(SystemExit):
        main([*command.split(), "--help"])
    text = capsys.readouterr().out
    assert text.startswith("usage: mocofast") and "Literal" not in text
    assert max(map(len, text.splitlines())) <= 80
    if command == "pretrain":
        assert (
            text.index("--train.epochs") < text.index("Keys of `data`") < text.index("--moco.dim")
        )
        assert all(f"--{key}" in text for key in OPTIONS)


def test_a_benchmarks_times_line_up_under_a_long_name(monkeypatch, capsys):
    row = {"component": "BN block", "name": "small", "ms": 1.0, "iqr_ms": 0.1, "speedup": 2.0}
    row |= {"baseline_ms": 2.0, "baseline_iqr_ms": 0.1}
    rows = [row | {"baseline": name} for name in ("paper", "tuned, whole-batch BN, not compiled")]
    found = {"device": "a card", "kernels": "triton", "complete": True, "rows": rows}
    monkeypatch.setattr("mocofast.bench.run.run_benchmarks", lambda *arguments: found)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # The command would, for good.
    assert main(["bench"]) == 0
    lines = capsys.readouterr().out.splitlines()[-3:]
    assert len({line.index(" ms") for line in lines}) == 1


@pytest.mark.parametrize(
    ("flag", "key"), [("--lr", "optim.lr"), ("--batch-size", "train.batch_size")]
)
def test_a_bare_flag_gets_its_key(flag, key, capsys):
    assert main(["pretrain", flag, "1"]) == 2
    assert f"Did you mean --{key}?" in capsys.readouterr().err


def test_evaluation_takes_the_limit_that_its_message_names(trained, val_images, tmp_path, capsys):
    data = shutil.copytree(val_images, tmp_path / "data")
    for number in range(10):
        (data / f"{number}.jpg").write_text("no image")
    command = ["embed", str(trained), f"--data={data}", f"--out={tmp_path}/f.npz", "--workers=0"]
    assert main(command) == 2 and "data.max_unusable" in capsys.readouterr().err
    assert cli(*command, "--data.max_unusable=0.5")["images"] == 37
