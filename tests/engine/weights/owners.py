"""Other libraries' models, as the oracle for the weights that they save."""

import torch

import mocofast

PROBE = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def varied(model):
    """New models start with zeros and ones that would hide a wrong layer."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1:
                is_scale = name.endswith(("weight", "var", "gamma"))
                tensor.uniform_(*((0.5, 1) if is_scale else (-0.1, 0.1)))
    return model.eval()


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


def assert_features(source, wanted, **options):
    torch.testing.assert_close(mocofast.load_backbone(source, **options)(PROBE), wanted)
