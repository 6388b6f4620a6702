"""A trial against the plain torch step: correct steps stay, and one wrong tensor is enough."""

import pytest
import torch

from mocofast.engine.models.grouped_norm import GroupedNorm
from mocofast.engine.runtime.choices import STAGES, Choices
from mocofast.engine.runtime.plan import DTYPES, Runtime
from mocofast.engine.training.tuning import trial
from mocofast.engine.training.tuning.comparison import Results, WrongResult, require_agreement
from tests.engine.steps import ALONE
from tests.engine.training.tuning.handicaps import SMALL
from tests.support import V3, shallow_resnet50, tiny

UNFOLDED, FOLDED = Choices(), Choices().with_folded_stages(STAGES)


@pytest.fixture(autouse=True)
def small_and_untimed(monkeypatch):
    shallow_resnet50(monkeypatch, width=0.25)
    monkeypatch.setattr(trial, "_median_seconds", lambda *args: 1.0)


def zero_a_gradient_in_the_fold(monkeypatch):
    """That of the first stage's last convolution."""
    fold = GroupedNorm.fold

    def faulty(self, x, skip, block, next_conv):
        if block.downsample is None and block.conv3.weight.requires_grad:
            block.conv3.weight.register_hook(torch.zeros_like)
        return fold(self, x, skip, block, next_conv)

    monkeypatch.setattr(GroupedNorm, "fold", faulty)


@pytest.mark.parametrize("precision", DTYPES)
def test_correct_steps_pass_and_none_with_a_wrong_tensor_would(monkeypatch, precision):
    def keep(found, plain, dtype):
        require_agreement(found, plain, dtype)
        compared.append((found, plain))

    compared, dtype = [], DTYPES[precision]
    monkeypatch.setattr(trial, "require_agreement", keep)
    trials = trial.Trials(tiny(changes=SMALL), Runtime(ALONE, dtype))
    assert trials.seconds(UNFOLDED) == trials.seconds(FOLDED) == 1.0
    (_, first_plain), (found, plain) = compared
    assert first_plain is plain

    # With the other vectors, which set a vector's scale. Large matrices would only take time.
    vectors = {name: grad for name, grad in plain.gradients.items() if grad.ndim == 1}
    faults = {
        "norm": [torch.zeros_like, lambda grad: 2 * grad, lambda grad: grad * torch.nan],
        "direction": [torch.neg, lambda grad: grad.roll(1, 0)],
    }
    for name, grad in found.gradients.items():
        wanted = plain._replace(gradients={name: plain.gradients[name]} | vectors)
        for measure, spoilers in faults.items():
            for spoil in spoilers:
                spoiled = found._replace(gradients=found.gradients | {name: spoil(grad)})
                with pytest.raises(WrongResult, match=f"of {name} is off by .* in {measure}"):
                    require_agreement(spoiled, wanted, dtype)


@pytest.mark.parametrize("optimizer", ["sgd", "lars"])
def test_a_wrong_default_is_dropped_and_not_the_right_candidate(monkeypatch, optimizer):
    zero_a_gradient_in_the_fold(monkeypatch)
    config = tiny(changes=SMALL | {"optim.name": optimizer, "optim.weight_decay": 0.1})
    trials = trial.Trials(config, Runtime(ALONE, choices=FOLDED))
    with pytest.raises(WrongResult, match=r"layer1\.1\.conv3\.weight is off by 1\.0e\+00 in norm"):
        trials.seconds(FOLDED)
    assert trials.seconds(UNFOLDED) == 1.0


@pytest.mark.parametrize("mechanism", ["moco", "memory_bank", "end_to_end"])
def test_the_plain_step_takes_half_the_images_where_it_can_and_no_search(monkeypatch, mechanism):
    def record(self, x, *args, **options):
        passes.append((len(x), torch.backends.cudnn.benchmark))
        return norm(self, x, *args, **options)

    passes, norm = [], GroupedNorm.__call__
    monkeypatch.setattr(GroupedNorm, "__call__", record)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    trial.Trials(tiny(changes={"moco.mechanism": mechanism}), Runtime(ALONE)).seconds(UNFOLDED)
    plain, timed = (32, 32) if mechanism == "end_to_end" else (8, 16)
    assert list(dict.fromkeys(passes)) == [(plain, False), (timed, True)]


def test_gradients_that_a_later_batch_norm_cancels_raise_no_false_alarm():
    """Each block of this network ends in a shift, with no activation before the next BatchNorm."""

    def results(dtype):
        return trial.Trials(config, Runtime(ALONE, dtype))._plain_results()

    config = tiny(changes=V3 | {"model.arch": "timm/test_efficientnet", "data.image_size": 64})
    rounded, exact = results(torch.bfloat16), results(torch.float32)
    name = "backbone.blocks.3.0.bn3.bias"
    assert rounded.gradients[name].norm() > 100 * exact.gradients[name].norm()
    require_agreement(rounded, exact, torch.bfloat16)
    require_agreement(exact, rounded, torch.bfloat16)


def test_a_wrong_loss_is_named():
    found, plain = (Results({"loss": torch.tensor(loss)}, {}) for loss in (6.0, 7.0))
    with pytest.raises(WrongResult, match="its loss is off by"):
        require_agreement(found, plain, torch.bfloat16)
