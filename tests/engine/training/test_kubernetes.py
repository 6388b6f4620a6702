"""The Kubernetes example's own command, as far as it runs with no cluster."""

import os
import signal
import sys

import pytest
import yaml

from mocofast.arguments import Parser
from mocofast.engine.optim.schedule import learning_rate
from mocofast.engine.runtime.plan import require_divisible
from tests.data.servers import web_server
from tests.data.writing import pack
from tests.support import CHECKOUT, finish, flags, free_port, losses, start, start_warm

_, JOB = yaml.safe_load_all((CHECKOUT / "examples/pretrain-job.yaml").read_text())
POD = JOB["spec"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
COMMAND = CONTAINER["command"]
LAUNCHER = CHECKOUT / COMMAND[0].removeprefix("/opt/mocofast/")
OURS = COMMAND.index("pretrain") + 1


def test_on_imagenet_its_keys_follow_as_the_manual_says():
    (parser := Parser("pretrain")).add_pretrain_options()
    config = parser.parse_config(COMMAND[OURS:], parser.parse_args(COMMAND[OURS:]))
    config = config.fitted(1_281_167, is_remote_shards=True)
    require_divisible(config, ranks=8 * JOB["spec"]["completions"])
    assert (config.data.order, config.data.streams) == ("shards", 1024)
    assert (config.moco.bn_group_size, config.optim.warmup_epochs) == (32, 5)
    assert learning_rate(config, 5 * 1251, 1251) == pytest.approx(0.12, rel=0.01)


def action_for(status):
    rules = JOB["spec"]["podFailurePolicy"]["rules"]
    matching = (rule for rule in rules if status in rule.get("onExitCodes", {}).get("values", ()))
    return next(matching, {"action": "Count"})["action"]


def launch(*words, start=start_warm):
    here = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return start(sys.executable, "-m", f"examples.{LAUNCHER.stem}", *here, *words)


@pytest.mark.parametrize(
    ("rank_0", "rank_1", "status", "action"),
    [
        ("sleep 600", "exit 2", 2, "FailJob"),
        ("exit 75", "sleep 600", 75, "Ignore"),
        ("exit 1", "sleep 600", 1, "Count"),
    ],
)
def test_the_job_is_restarted_or_failed_by_the_status_of_its_ranks(rank_0, rank_1, status, action):
    script = f'if [ "$RANK" = 0 ]; then {rank_0}; else {rank_1}; fi'
    finish(launch("--no-python", "sh", "-c", script), status)
    assert action_for(status) == action and os.access(LAUNCHER, os.X_OK)


@pytest.mark.slow
def test_a_typo_fails_the_job_and_a_signal_restarts_it():
    typo = launch(*COMMAND[OURS - 3 : OURS], "--train.batchsize=1024", start=start)
    assert "train.batchsize" in finish(typo, 2)[1]
    # torchrun leaves its ranks behind if the signal comes while it starts them, so they wait a bit.
    waiting = launch("--no-python", "sh", "-c", "sleep 2; echo ready; sleep 30", start=start)
    assert waiting.stdout.readline() == "ready\n"
    waiting.send_signal(signal.SIGTERM)
    finish(waiting, 75)


def test_the_ranks_may_use_the_pods_grace_period_and_what_it_requests():
    variables = {each["name"]: each.get("value") for each in CONTAINER["env"]}
    spare = POD["terminationGracePeriodSeconds"] - int(variables["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"])
    assert 0 < spare <= 10
    assert {"cpu", "memory", "ephemeral-storage"} <= set(CONTAINER["resources"]["requests"])


@pytest.mark.slow
def test_two_small_nodes_run_it_from_a_server(images, tmp_path):
    pack(images, tmp_path / "shards")
    here = ["--nnodes=2", "--nproc-per-node=1", "--master-addr=127.0.0.1"]
    here += [f"--master-port={free_port()}"]
    with web_server(tmp_path) as web:
        ours = [word for word in COMMAND[OURS:] if not word.startswith("--data.path")]
        ours += flags(f"{web.url}/shards", tmp_path / "run", {"train.stop_at_step": 2})
        nodes = []
        for node in "01":
            theirs = [word.replace("$(NODE)", node) for word in COMMAND[1:OURS]]
            nodes.append(start(sys.executable, LAUNCHER, *theirs[:-3], *here, *theirs[-3:], *ours))
        assert "gloo, 2 ranks" in "".join(finish(node)[1] for node in nodes)
    assert len(losses(tmp_path / "run")) == 2
