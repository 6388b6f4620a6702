"""The Kubernetes example's own command, as far as it runs with no cluster."""

import pytest
import yaml

from mocofast.arguments import Parser
from mocofast.engine.optim.schedule import learning_rate
from mocofast.engine.runtime.plan import require_divisible
from tests.data.servers import web_server
from tests.data.writing import pack
from tests.support import CHECKOUT, TORCHRUN, finish, flags, free_port, losses, start

_, JOB = yaml.safe_load_all((CHECKOUT / "examples/pretrain-job.yaml").read_text())
COMMAND = JOB["spec"]["template"]["spec"]["containers"][0]["command"]
OURS = COMMAND.index("pretrain") + 1


def test_on_imagenet_its_keys_follow_as_the_manual_says():
    (parser := Parser("pretrain")).add_pretrain_options()
    config = parser.parse_config(COMMAND[OURS:], parser.parse_args(COMMAND[OURS:]))
    config = config.fitted(1_281_167, is_remote_shards=True)
    require_divisible(config, ranks=8 * JOB["spec"]["completions"])
    assert (config.data.order, config.data.streams) == ("shards", 1024)
    assert (config.moco.bn_group_size, config.optim.warmup_epochs) == (32, 5)
    assert learning_rate(config, 5 * 1251, 1251) == pytest.approx(0.12, rel=0.01)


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
            nodes.append(start(*TORCHRUN, *theirs[:-3], *here, *theirs[-3:], *ours))
        assert "gloo, 2 ranks" in "".join(finish(node)[1] for node in nodes)
    assert len(losses(tmp_path / "run")) == 2
