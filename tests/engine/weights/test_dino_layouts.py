"""DINO's own checkpoints. transformers' separate implementations give the right features."""

import re

import pytest
import torch

import mocofast
from mocofast import UsageError
from tests.engine.weights.owners import PROBE, prefixed, varied
from tests.engine.weights.test_transformers import transformers
from tests.support import newest, tiny

VIT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 16}
VIT |= {"image_size": 32, "num_register_tokens": 4, "initializer_range": 0.2}
SMALL = "depth=2, embed_dim=48, num_heads=3"


def their_model(family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = varied(transformers.AutoModel.from_config(config))
    for name, tensor in model.state_dict().items():
        if name.endswith(("lambda1", "register_tokens")):
            tensor.uniform_(0.5, 1)
    return model


def renamed(state, *rules):
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def as_the_authors_vit(model, *rules):
    state = renamed(
        model.state_dict(),
        (r"^embeddings\.patch_embeddings(\.projection)?", "patch_embed.proj"),
        (r"^embeddings\.", ""),
        (r"^(\w+\.)?layers?\.", "blocks."),
        (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
        (r"attention\.(o_proj|output\.dense)", "attn.proj"),
        (r"attention\.(?:attention\.)?([qkv])\w+", r"attn.\1"),
        *rules,
    )
    for name in [name for name in state if ".attn.q." in name]:
        zeros = torch.zeros_like(state[name])
        parts = [state.pop(name.replace(".q.", f".{each}."), zeros) for each in "qkv"]
        state[name.replace(".q.", ".qkv.")] = torch.cat(parts)
    return state


def dinov3(has_bias=True, **settings):
    """Return the authors' state dict, and the features that it should give."""
    biases = {"query_bias": has_bias, "value_bias": has_bias}
    model = their_model("dinov3_vit", **VIT, **biases, **{"intermediate_size": 192} | settings)
    layers = {"up": "fc1", "down": "fc2"}
    layers = {"gate": "w1", "up": "w2", "down": "w3"} if model.config.use_gated_mlp else layers
    rules = [(f"{old}_proj", new) for old, new in layers.items()]
    state = as_the_authors_vit(model, ("register_tokens", "storage_tokens"), *rules)
    state["rope_embed.periods"] = (100 ** (torch.arange(4) / 4)).bfloat16()
    for block in "01":
        bias = state.setdefault(f"blocks.{block}.attn.qkv.bias", torch.zeros(144))
        state[f"blocks.{block}.attn.qkv.bias_mask"] = torch.tensor([1, 0, 1]).repeat_interleave(48)
        bias[48:96] = 1  # The mask hides it.
    return state, model(PROBE).pooler_output.detach()


def assert_close_features(source, wanted, arch):
    ours = mocofast.load_backbone(source, arch)(PROBE)
    torch.testing.assert_close(ours, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("vit_small_patch16_dinov3", {"has_bias": False}),
        ("vit_small_patch16_dinov3_qkvb", {}),
        (
            "vit_small_plus_patch16_dinov3_qkvb",
            {"use_gated_mlp": True, "hidden_act": "silu", "intermediate_size": 192},
        ),
    ],
)
def test_dinov3s_vits_give_the_class_token(name, settings, tmp_path, capsys):
    state, wanted = dinov3(**settings)
    torch.save(state, file := tmp_path / "w.pth")
    assert_close_features(file, wanted, f"timm/{name}({SMALL})")
    assert capsys.readouterr().out == ""  # timm prints there when it drops a bias.


def test_a_dinov3_teacher_starts_a_run_that_continues(images, tmp_path):
    state, wanted = dinov3()
    heads = {"dino_head.mlp.0.weight": torch.ones(2, 2)}
    student = {name: 2 * t if "norm" in name else t for name, t in state.items()}
    pair = prefixed(student, "student.backbone.") | prefixed(state, "teacher.backbone.")
    torch.save({"model": pair | prefixed(heads, "teacher.")}, file := tmp_path / "w.pth")
    arch, run = f"timm/vit_small_patch16_dinov3_qkvb({SMALL})", tmp_path / "run"
    with pytest.raises(UsageError, match="several networks"):
        mocofast.load_backbone(file, arch)
    keys = {"model.arch": arch, "model.init": f"{file}:teacher"}
    mocofast.pretrain(tiny(images, run, keys | {"train.stop_at_step": 0}))
    assert_close_features(run, wanted, None)
    mocofast.pretrain(tiny(images, run, keys | {"train.stop_at_step": 1}))
    assert newest(run)["step"] == 1


def test_what_timm_would_drop_from_dinov3_is_refused(tmp_path):
    (state, _), file = dinov3(), tmp_path / "w.pth"
    unmasked = {name: tensor for name, tensor in state.items() if "bias_mask" not in name}
    for weights, arch, cause in [
        (state, f"vit_small_patch16_dinov3({SMALL})", "_qkvb"),
        (unmasked, f"vit_small_patch16_dinov3_qkvb({SMALL})", "attention's keys"),
        (state, f"vit_small_patch16_dinov3_qkvb({SMALL}, rope_temperature=10)", "periods"),
        (state, "vit_small_patch16_dinov3_qkvb(depth=2, embed_dim=48, num_heads=2)", "periods"),
        (state, f"vit_small_patch16_dinov3_qkvb({SMALL}, patch_size=8)", "lacks"),
    ]:
        torch.save(weights, file)
        with pytest.raises(UsageError, match=cause):
            mocofast.load_backbone(file, f"timm/{arch}")


def test_dinov3s_convnext(tmp_path):
    sizes = {"hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 2, 1], "initializer_range": 0.2}
    model = their_model("dinov3_convnext", **sizes)
    state = renamed(
        model.state_dict(),
        (r"^(\w+\.)?stages\.(\d)\.downsample_layers", r"downsample_layers.\2"),
        (r"^(\w+\.)?stages\.(\d)\.layers", r"stages.\2"),
        ("depthwise_conv", "dwconv"),
        ("pointwise_conv", "pwconv"),
        ("layer_norm", "norm"),
    )
    state |= {f"norms.3.{kind}": state[f"norm.{kind}"] for kind in ("weight", "bias")}
    torch.save(state, file := tmp_path / "w.pth")
    arch = "timm/convnext_tiny(depths=(1, 1, 2, 1), dims=(8, 8, 16, 16))"
    assert_close_features(file, model(PROBE).pooler_output, arch)
    with pytest.raises(UsageError, match="Name the model"):
        mocofast.load_backbone(file, arch.replace("1, 1, 2", "1, 1, 1"))


@pytest.mark.parametrize("chunks", [1, 2])
def test_dinov2s_training_checkpoints_have_their_blocks_in_chunks(chunks, tmp_path):
    model = their_model("dinov2_with_registers", **VIT)
    state = as_the_authors_vit(
        model,
        ("position_embeddings", "pos_embed"),
        ("^layernorm", "norm"),
        (r"^blocks\.(\d)", lambda block: f"blocks.{int(block[1]) * chunks // 2}.{block[1]}"),
    )
    teacher = prefixed(state, "backbone.") | {"dino_head.last_layer.weight_g": torch.ones(2, 1)}
    torch.save({"teacher": teacher}, file := tmp_path / "teacher_checkpoint.pth")
    arch = f"timm/vit_small_patch14_reg4_dinov2({SMALL}, patch_size=16)"
    assert_close_features(file, model(PROBE).pooler_output, arch)
