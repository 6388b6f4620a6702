"""A user's method, from Python and by `import:`."""

import ast
import copy
import inspect
import os
import re
import signal

import pytest
import torch
import torch.nn.functional as F

import mocofast
from examples import byol
from mocofast import UsageError
from mocofast.base.own_code import trusting
from mocofast.bench.audit.step_audit import trace_step
from mocofast.cli import main
from mocofast.data.loader import Views
from mocofast.engine.distributed.shuffle import key_permutation
from mocofast.engine.models.encoder import Encoder
from mocofast.engine.runtime.plan import Runtime
from mocofast.engine.training.batch import BatchMaker
from mocofast.engine.training.step import TrainStep
from tests.engine.methods import own_methods
from tests.engine.steps import ALONE, build
from tests.forked import Forked
from tests.simulated_gpu.device import simulated_gpu
from tests.support import (
    assert_same_tensors,
    cli,
    flags,
    losses,
    newest,
    rows,
    run_ranks,
    stored_steps,
    tiny,
)

BYOL = "import:examples.byol:Byol"
MULTI_CROP, DECORRELATED = (
    f"import:{own_methods.__name__}:{name}" for name in ("MultiCrop", "Decorrelated")
)
SMALL = {"model.head_width": 32, "moco.dim": 16}
each_method = pytest.mark.parametrize(
    "name", [BYOL, MULTI_CROP, DECORRELATED], ids=lambda n: n.split(":")[-1]
)


def test_the_example_is_short_and_uses_only_public_names():
    source = inspect.getsource(byol)
    nodes = list(ast.walk(ast.parse(source)))
    modules = {n.module for n in nodes if isinstance(n, ast.ImportFrom)}
    modules |= {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    assert modules == {"torch", "mocofast"} and len(source.splitlines()) <= 60
    assert set(re.findall(r"mocofast\.(\w+)", source)) <= set(mocofast.__all__)


def test_byol_agrees_with_a_float64_transcription_of_the_paper():
    """Algorithm 1 of Grill et al., in plain modules. The batch is one BatchNorm group."""
    sizes = {"train.batch_size": 8, "moco.bn_group_size": 8, "optim.lr": 0.01}
    with trusting(BYOL):
        config = tiny(changes=SMALL | sizes | {"moco.mechanism": BYOL})
        online = Encoder(config).double()
        step = TrainStep(config, Runtime(ALONE, torch.float64), 20, copy.deepcopy(online))
        make_batch, target = BatchMaker(config, ALONE, 100), copy.deepcopy(online)
        optimizer = torch.optim.SGD(online.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
        mean, std = torch.tensor(config.normalisation, dtype=torch.float64)[..., None, None]
        for number in range(3):
            pixels = torch.randint(256, (8, 2, 32, 32, 3), dtype=torch.uint8)
            step.meters.reset()
            step(make_batch(Views({"whole": pixels}, key_permutation(8, 0, 0), []), number))

            v1, v2 = (pixels.permute(1, 0, 4, 2, 3).double() / 255 - mean) / std
            loss = 0
            for view, other in (v1, v2), (v2, v1):
                prediction = online.predictor(online.head(online.backbone(view)))
                projection = target.head(target.backbone(other)).detach()
                loss += (2 - 2 * F.cosine_similarity(prediction, projection)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            for follower, leader in zip(target.parameters(), online.parameters(), strict=True):
                follower.data = 0.9 * follower.data + 0.1 * leader.data
            assert step.meters.read().loss == pytest.approx(loss.item(), abs=1e-7)
    ours = step.tensors()
    for role, network in ("query", online), ("key", target):
        for name, wanted in network.named_parameters():
            if role == "query" or not name.startswith("predictor"):
                torch.testing.assert_close(ours[f"{role}.{name}"], wanted, atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("name", [BYOL, MULTI_CROP], ids=["byol", "multi-crop"])
def test_a_killed_run_ends_with_the_same_weights_and_named_losses(images, tmp_path, name):
    keys = SMALL | {"moco.mechanism": name, "train.checkpoint_every": 1, "train.log_every": 4}
    whole, killed = (
        ["pretrain", *flags(images, tmp_path / out, keys | {"train.stop_at_step": 8})]
        for out in ("whole", "killed")
    )
    job = Forked([*killed, "--train.stop_at_step=1000"])
    job.wait_for(lambda: stored_steps(tmp_path / "killed"))
    os.killpg(job.pid, signal.SIGKILL)
    assert job.status() == -signal.SIGKILL
    last = f"--train.stop_at_step={4 * (max(stored_steps(tmp_path / 'killed')) // 4 + 1)}"
    assert main([*killed, last]) == main([*whole, last]) == 0
    assert_same_tensors(*(newest(tmp_path / out)["tensors"] for out in ("whole", "killed")))
    first, second = (rows(tmp_path / out)[-1] for out in ("whole", "killed"))
    named = {key: value for key, value in first.items() if key.startswith("loss/")}
    assert named.items() <= second.items() and sum(named.values()) == pytest.approx(first["loss"])
    assert len(named) == (1 if name == BYOL else 3) and (first["top1"] is None) == (name == BYOL)


def test_two_ranks_train_as_one():
    output, _ = run_ranks(
        2, "-m", "tests.engine.methods.on_two_ranks", BYOL, MULTI_CROP, DECORRELATED
    )
    assert output.count("agrees") == 2 * 3


def test_small_crops_in_micro_batches_give_the_whole_batchs_step():
    def results(micro_batch_size):
        keys = SMALL | {"moco.mechanism": MULTI_CROP, "train.micro_batch_size": micro_batch_size}
        step, make_batch, views = build(keys, torch.float64)
        assert [tuple(each.shape[1:3]) for each in views.groups.values()] == [(2, 32), (3, 20)]
        for number in range(2):
            step(make_batch(views, number))
        return step.tensors()

    with trusting(MULTI_CROP):
        whole, parts = results(None), results(8)
    assert whole["centre"].any() and whole["queue_oldest"] == 64 % 40
    for name, wanted in whole.items():
        torch.testing.assert_close(parts[name], wanted, atol=1e-10, rtol=1e-9, msg=name)


@each_method
def test_the_audit_finds_no_wait_for_the_host(name):
    with trusting(name):
        shuffle, step = trace_step(tiny(changes=SMALL | {"moco.mechanism": name}), world_size=2)
    assert step.launches and not step.host_waits and not shuffle.host_waits


@pytest.mark.slow
def test_a_graph_of_growing_small_crops_gives_the_eager_run(images, tmp_path):
    keys = SMALL | {"train.kernels": "torch", "train.growth": [[0.75, 0.4]], "train.epochs": 1}
    with simulated_gpu():
        for out, graph in ("graph", True), ("eager", False):
            config = tiny(images, tmp_path / out, keys | {"train.cuda_graph": graph})
            mocofast.pretrain(config, method=own_methods.MultiCrop)
    assert {row["image_size"] for row in rows(tmp_path / "graph")} == {24, 32}
    assert_same_tensors(*(newest(tmp_path / out)["tensors"] for out in ("graph", "eager")))


def test_a_run_opens_without_its_method_and_continues_only_with_it(images, tmp_path, capsys):
    keys = SMALL | {"train.stop_at_step": 1}
    mocofast.pretrain(tiny(images, run := tmp_path / "run", keys), method=byol.Byol)
    assert newest(run)["config"]["moco"]["mechanism"] == "python:Byol"
    assert mocofast.evaluate(run, images, images, workers=0)["images"] == 100
    assert cli("export", run, "--format=state_dict", "--out", tmp_path / "backbone.pt")["files"]
    assert cli("report", run, "--out", tmp_path / "report.html")["runs"][str(run)]["loss"]
    again = mocofast.Config().override({"out": run, "train.stop_at_step": 2})
    with pytest.raises(UsageError, match="method="):
        mocofast.pretrain(again)
    assert mocofast.pretrain(again, method=byol.Byol).step == len(losses(run)) == 2

    cli("pretrain", *flags(images, typed := tmp_path / "typed", keys | {"moco.mechanism": BYOL}))
    assert main(["pretrain", f"--out={typed}"]) == 2
    assert f"repeat it: --moco.mechanism {BYOL}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        *((fault, "reads a tensor on the host") for fault in ("item", "branch")),
        ("mask", "shape depend"),
        ("upload", "copies numbers"),
        *((f"{library} draw", "random numbers") for library in ("torch", "python", "numpy")),
        *((fault, "changes the method's state") for fault in ("counter", "in place")),
        ("no keys", "keys_from"),
        ("shapes", "RuntimeError"),
    ],
)
def test_a_broken_rule_is_named_with_its_line_before_any_training(
    images, tmp_path, monkeypatch, fault, words
):
    lines = inspect.getsource(own_methods).splitlines()
    line = next(n for n, text in enumerate(lines, start=1) if text.endswith(f"  # {fault}"))
    monkeypatch.setattr(own_methods.RuleBreaker, "fault", fault)
    with pytest.raises(UsageError, match=rf"(?s)own_methods\.py, line {line},.*{words}"):
        mocofast.pretrain(tiny(images, tmp_path), method=own_methods.RuleBreaker)
    assert not losses(tmp_path) and not stored_steps(tmp_path)


def test_a_logged_value_is_in_the_metrics_and_not_in_the_loss(images, tmp_path):
    config = tiny(images, tmp_path, {"train.stop_at_step": 1})
    mocofast.pretrain(config, method=own_methods.Decorrelated)
    (row,) = rows(tmp_path)
    assert row["loss"] == pytest.approx(row["loss/twins"] + row["loss/swapped"])
    assert (
        row["metric/length"] > 0 and newest(tmp_path)["tensors"]["velocity.head.prototypes"].any()
    )


def unused_queue(self, images):
    self.queue = mocofast.Queue(8, 8)


@pytest.mark.parametrize(
    ("attributes", "words"),
    [
        ({"views": [mocofast.Crops()]}, "dict of names"),
        ({"views": {"small": mocofast.Crops(size=0.5)}}, "the full size"),
        ({"views": {"all": mocofast.Crops(size=16)}}, "'all' need .* a share"),
        ({"unit_lenght": False}, "looks for `unit_length`"),
        (
            {"losses": byol.Byol.losses, "keys_from": "momentum encoder", "setup": unused_queue},
            "never fills `queue`",
        ),
        (
            {"losses": lambda self, step: {"each": step.queries().sum(-1)}},
            "loss/each must be a scalar",
        ),
        ({"views": {"all": mocofast.Crops(area=(0.9, 0.2))}}, "the smaller one first"),
        ({"keys_from": "momentum"}, "keys_from"),
        ({}, "needs a method `losses"),
        ({"losses": lambda self, step: step.queries().mean()}, "must return a dict"),
        ({"losses": lambda self, step: {"only": step.features().mean()}}, "got no gradient"),
    ],
)
def test_a_wrong_declaration_is_refused(images, tmp_path, attributes, words):
    with pytest.raises(UsageError, match=words):
        mocofast.pretrain(
            tiny(images, tmp_path), method=type("Odd", (mocofast.Method,), attributes)
        )
