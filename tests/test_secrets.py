"""A URL's password and signed query reach its server, and no output or file."""

import json
import zipfile
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest

import mocofast
from mocofast.arguments import Parser
from mocofast.base.urls import without_secrets
from mocofast.cli import main
from mocofast.commands import COMMANDS
from mocofast.engine.config import OPTIONS
from tests.data.servers import Server, serving
from tests.data.writing import by_class, photos, tar_of, write_files
from tests.forked import Forked
from tests.support import flags, tiny

PASSWORD, SIGNATURE = "hunter2", "c0ffee42"
LOGIN = b64encode(f"me:{PASSWORD}".encode()).decode()
ONE_STEP = {"train.stop_at_step": 1}


@pytest.fixture
def work(tmp_path, monkeypatch):
    """All that a command may write to."""
    (folder := tmp_path / "work").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    monkeypatch.setattr("mocofast.base.outages.LISTING_S", 0.1)
    return folder


@pytest.fixture
def server(tmp_path, monkeypatch):
    """It serves only those who have the password, and files only with the signature."""

    class Handler(SimpleHTTPRequestHandler):
        def send_head(self):
            is_signed = self.path.endswith(("/", f"?sig={SIGNATURE}"))
            if self.headers["Authorization"] != f"Basic {LOGIN}" or not is_signed:
                return self.send_error(403)
            if "down" in self.path and self.headers["Range"] != "bytes=0-0":
                return self.send_error(503)
            return super().send_head()

        def log_message(self, *args):
            pass

    shard = tar_of(photos(12) | {"bad.jpg": b"no image"})
    files = {"a.tar": shard, "down.tar": shard, "cut.tar": shard[:1000]}
    files |= {
        f"loose/{name}": data for name, data in (by_class(12) | {"cat/bad.jpg": b"x"}).items()
    }
    files["list.txt"] = "\n".join(name for name in files if "loose" in name).encode()
    files["many.tar"] = tar_of(by_class(20) | {"cat/bad.jpg": b"x"})
    handler = partial(Handler, directory=write_files(tmp_path / "served", files))
    with serving(Server(("127.0.0.1", 0), handler)) as url:
        host = url.removeprefix("http://")
        yield lambda path, password=PASSWORD: f"http://me:{password}@{host}/{path}?sig={SIGNATURE}"


def assert_discreet(printed, folder):
    texts = {"the output": printed.encode()}
    for path in folder.rglob("*"):
        texts[path] = bytes(path) + (path.read_bytes() if path.is_file() else b"")
        if zipfile.is_zipfile(path) and path.suffix != ".pt":
            with zipfile.ZipFile(path) as archive:
                texts[path] += b"".join(map(archive.read, archive.namelist()))
    for secret in (PASSWORD, SIGNATURE, LOGIN):
        assert [name for name, text in texts.items() if secret.encode() in text] == [], printed


def test_every_argument_of_every_command(work, server, trained, val_images, capfd):
    """The config's keys are tried on `pretrain`. Each command stops at the URL, and says so."""
    url, pretraining = server("none.tar"), flags(val_images, "out.png", ONE_STEP)
    given = {"checkpoint": trained, "runs": trained, "path": val_images, "set": "momentum"}
    given |= {"a": work, "b": work, "--format": "torchvision", "--out": "out.png"}
    given |= dict.fromkeys(("--train", "--val", "--data"), val_images)
    tried = set()
    for name, command in COMMANDS.items():
        command.declare(parser := Parser(name))
        actions = {(each.option_strings or [each.dest])[0]: each for each in parser._actions}
        needed = {key: given[key] for key, each in actions.items() if each.required}
        for key, action in actions.items():
            is_foreign_key = action.dest in OPTIONS and name != "pretrain" and key != "--data.path"
            is_unread = key in ("--select", "--data.path") and name.startswith("bench ")
            if action.nargs == 0 or is_foreign_key or is_unread or key == "--select":
                continue
            if key.endswith(("root", "label_column")) or (name, key) == ("tune", "--data.path"):
                continue  # Only a list has a root, as below. `tune` may go on without a dataset.
            values = (needed | {key: url}).items()
            words = [f"{flag}={value}" if flag[0] == "-" else str(value) for flag, value in values]
            base = pretraining if "--preset" in actions else []
            assert main([*name.split(), *base, *words, "--json"]) == 2, (name, key)
            assert_discreet("".join(capfd.readouterr()), work)
            tried.add(key)
    assert {"--out", "--data.path", "--model.init", "--config", "checkpoint", "--val"} <= tried


def test_a_list_a_config_file_and_python(work, server, val_images, tmp_path, capfd):
    url = server("a.jpg")
    (tmp_path / "list.txt").write_text(f"{url} cat\n")
    (tmp_path / "config.yaml").write_text(f"data: {{path: '{url}'}}\nout: run")
    (tmp_path / "broken.yaml").write_text(f"data:\n  path: {url} : :\n")
    assert main(["data", "scan", str(tmp_path / "list.txt")]) == 2
    for name in ("config.yaml", "broken.yaml"):
        assert main(["pretrain", "--config", str(tmp_path / name)]) == 2
    calls = [partial(mocofast.load_backbone, url)]
    monitored = {"monitor.train": val_images, "monitor.val": val_images}
    for key in ("out", "data.path", "model.init", *monitored):
        calls.append(partial(mocofast.pretrain, tiny(val_images, "run", monitored | {key: url})))
    for call in calls:
        with pytest.raises(mocofast.UsageError) as raised:
            call()
        assert_discreet(f"{raised.value} {raised.value!r}", work)
    assert_discreet("".join(capfd.readouterr()), work)


@pytest.mark.parametrize("form", ["shard", "list", "root"])
def test_a_run_and_its_evaluation_give_them_to_the_server_alone(
    work, server, tmp_path, capfd, form
):
    url = server("many.tar" if form == "shard" else "list.txt")
    data = (
        [str(tmp_path / "served/list.txt"), f"--data.root={server('')}"]
        if form == "root"
        else [url]
    )
    small = ONE_STEP | {"train.batch_size": 8, "moco.bn_group_size": 4, "train.kernels": "torch"}
    monitor = {"monitor.train": data[0], "monitor.val": data[0]}
    for words in (
        ["pretrain", *flags(data[0], "run", small | monitor)],
        ["embed", "run", "--data", data[0], "--out=features.npz"],
        ["data", "scan", data[0], "--workers=0"],
    ):
        assert main([*words, *data[1:], "--json"]) == 0
    assert main(["report", "run", "--out=report.html"]) == 0
    assert_discreet("".join(capfd.readouterr()), work)


@pytest.mark.parametrize("path", ["a.tar", "list.txt"])
def test_pack_gives_them_to_the_server_alone(work, server, capfd, path):
    assert main(["data", "pack", server(path), "--out=pack", "--workers=0", "--json"]) == 0
    output, errors = capfd.readouterr()
    (unusable,) = json.loads(output)["unusable"]
    assert unusable["path"].startswith("http://127.0.0.1:") and unusable["path"].endswith("bad.jpg")
    assert_discreet(output + errors, work)


def test_nor_does_a_pack_that_fails_leave_them_behind(work, server, capfd, monkeypatch):
    monkeypatch.setattr("mocofast.data.pack.parts.PART_BYTES", 1)
    monkeypatch.setattr("mocofast.data.spill.BATCH", 1)  # Each part goes to the scratch folder.
    for url, cause in {
        server("{a,down}.tar"): "503",
        server("cut.tar"): "not a whole",
        server("none.tar"): "404",
        server("a.tar", f"{PASSWORD} x@y"): "403",
        server("a.tar", f"{PASSWORD}/#?"): "%2F",
        f"s3://me:{PASSWORD}@bucket/a.tar": "takes no password",
        f"nosuch://me:{PASSWORD}@host/a.tar?sig={SIGNATURE}": "nosuch",
    }.items():
        assert main(["data", "pack", url, "--out=pack", "--workers=2"]) == 2
        printed = "".join(capfd.readouterr())
        assert cause in printed
        assert_discreet(printed, work)
    assert list(work.glob("pack.partial/*/*/*.json"))


@pytest.mark.slow
def test_a_trackers_address(work, server, val_images):
    pytest.importorskip("mlflow")
    words = "pretrain", *flags(val_images, work / "run", ONE_STEP), "--log.to=[mlflow]"
    quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    process = Forked(words, MLFLOW_TRACKING_URI=server(""), **quiet)
    assert process.status() == 0 and "mlflow" in process.output
    assert_discreet(process.output, work)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Cannot read https://u:p@w@h/a.tar?x=1&y=2: 403.", "Cannot read https://h/a.tar: 403."),
        ("url='https://token@h/a?sig=a%2B'", "url='https://h/a'"),
        ("/home/https:/u:p@h/a?token is gone", "/home/https:/h/a is gone"),
        ("zip::ftp://u:a/b#c@h/a", "zip::ftp://h/a"),
        ("https://me:123/abc@host/a.tar is gone", "https://host/a.tar is gone"),
        ("https://jo.doe:8/b64==@example.com", "https://example.com"),
        ("http://me:1234567/x@mlflow", "http://mlflow"),
        ("http://me:123/x@mlflow", "http://mlflow"),
        ("ftp://me:21?x@[::1]:2121", "ftp://[::1]:2121"),
        ("http://h:81/a.tar?by=me@example.com", "http://h:81/a.tar"),
        ("abfs://box:key@account/a?sig=1", "abfs://account/a"),
        *((text, text) for text in ("hf://a/b@main/c", "me@home/what?.jpg")),
        *((text, text) for text in ("http://h:81/logo@2x.png", "http://10.0.0.1:81/set@v1/a")),
        *((text, text) for text in ("abfss://box@account.dfs.core.windows.net/a", "az://$web@a/b")),
    ],
)
def test_the_rest_of_a_text_stays(text, shown):
    assert without_secrets(text) == shown
