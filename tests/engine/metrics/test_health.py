import pytest

import mocofast
from mocofast.engine.metrics.health import HealthCheck, config_warnings


@pytest.mark.parametrize(
    ("changes", "samples", "remedy"),
    [
        ({}, 5000, "exceeds the 5000 images"),
        ({"optim.head_only_epochs": 2, "train.epochs": 2}, 10**6, "never trains"),
        ({"moco.bn_group_size": 256}, 10**6, "single BN group"),
        ({}, 10**6, None),
    ],
)
def test_warnings_about_the_config(changes, samples, remedy):
    warnings = list(config_warnings(mocofast.Config().override(changes), samples))
    assert [remedy in warning for warning in warnings] == ([True] if remedy else [])


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({}, None),
        ({"top1": 99.95}, "moco.shuffle_bn"),
        ({"top1": 100, "step": 3}, None),
        ({"loss": 11.08}, "collapse"),
        ({"spread": 3e-4, "step": 30}, None),
        ({"spread": 3e-4}, "collapse"),
        ({"data_wait": 0.5}, "mocofast profile"),
    ],
)
def test_warnings_about_the_metrics_come_once(changes, remedy):
    healthy = {
        "step": 5000,
        "loss": 8,
        "chance_loss": 11.09,
        "top1": 50,
        "spread": 0.9,
        "data_wait": 0,
    }
    health = HealthCheck(mocofast.Config(), 10_000, on_gpu=True)
    row = {**healthy, "skipped_steps": 0, **changes}
    warnings = [text for _ in range(3) for text in health.review(row)]
    assert [remedy in warning for warning in warnings] == ([True] if remedy else [])


@pytest.mark.parametrize(
    ("mechanism", "scores"), [("memory_bank", {"loss": 11.5}), ("v3", {"top1": 99.5})]
)
def test_what_is_healthy_for_one_mechanism_gives_no_warning(mechanism, scores):
    row = {
        "step": 5000,
        "loss": 1,
        "chance_loss": 8.3,
        "top1": 1,
        "spread": 0.9,
        "skipped_steps": 0,
    }
    for name, warnings in (mechanism, 0), ("moco", 1):
        config = mocofast.Config().override({"moco.mechanism": name})
        assert len(HealthCheck(config, 10_000, on_gpu=False).review(row | scores)) == warnings
