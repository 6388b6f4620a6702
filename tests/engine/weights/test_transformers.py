import json
import os
import shutil
import sys
from importlib.util import find_spec

import huggingface_hub
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import mocofast
from mocofast.cli import main
from mocofast.engine.models.transformers_model import library
from tests.engine.weights.owners import PROBE, assert_features
from tests.support import cli, picture

if not find_spec("transformers"):
    pytest.skip("it needs transformers", allow_module_level=True)
transformers = library()

NARROW = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 8}
SMALL = {
    "dinov2": NARROW | {"image_size": 48},
    "vit": NARROW | {"image_size": 32, "intermediate_size": 16},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2, "drop_path_rate": 0.3},
}
MEAN = [0.5, 0.4, 0.3]


def saved_classifier(kind, folder, **saving):
    config = transformers.AutoConfig.for_model(kind, **SMALL[kind])
    model = transformers.AutoModelForImageClassification.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder, **saving)
    steps = {"size": {"height": 32, "width": 32}, "image_mean": MEAN, "image_std": [0.2] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(steps))
    return folder


def their_features(location, images):
    model = transformers.AutoModel.from_pretrained(location).eval()
    outputs = model(images)
    is_vit = model.config.model_type == "vit"
    return outputs.last_hidden_state[:, 0] if is_vit else outputs.pooler_output.flatten(1)


def start_and_export(images, init, tmp_path, x, *options):
    """Returns the run. Its start and its export give transformers' own features."""
    run = ["pretrain", "--model.init", init, "--data.path", images, "--out", tmp_path / "run"]
    run += ["--data.workers=0", "--train.precision=fp32", "--optim.head_only_epochs=0", *options]
    cli(*run, "--train.stop_at_step=0")
    wanted = their_features(str(init).removeprefix("hf-hub:"), x)
    torch.testing.assert_close(
        mocofast.load_backbone(tmp_path / "run")(x), wanted, atol=1e-4, rtol=0
    )
    cli(*run, "--train.stop_at_step=2")
    cli("export", tmp_path / "run", "--format=transformers", "--out", tmp_path / "out")
    trained = mocofast.load_backbone(tmp_path / "run")(x)
    assert not trained.allclose(wanted)
    torch.testing.assert_close(their_features(tmp_path / "out", x), trained, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        mocofast.load_backbone(tmp_path / "out")(x), trained, atol=1e-4, rtol=0
    )
    return tmp_path / "run"


@pytest.mark.parametrize("kind", SMALL)
def test_a_folder_starts_a_run_and_goes_back_out(images, val_images, tmp_path, kind):
    folder = saved_classifier(kind, tmp_path / "theirs")
    run = start_and_export(
        images, folder, tmp_path, torch.randn(2, 3, 32, 32), "--data.image_size=32"
    )
    assert mocofast.evaluate(run, images, val_images, workers=0)["images"] == 37
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    image = picture(0, 32, 32)
    steps = AutoImageProcessor.from_pretrained(tmp_path / "out")
    prepared = steps(Image.fromarray(image), return_tensors="pt").pixel_values[0].permute(1, 2, 0)
    torch.testing.assert_close(prepared, (torch.tensor(image) / 255 - torch.tensor(MEAN)) / 0.2)
    cli("export", run, "--format=transformers", "--out", tmp_path / "out")  # Its files are ours.


@pytest.mark.skipif(not os.environ.get("MOCOFAST_DOWNLOADS"), reason="it needs the hub")
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50"])
def test_so_do_the_hubs(images, tmp_path, name):
    x = torch.randn(2, 3, 224, 224)
    start_and_export(images, f"hf-hub:{name}", tmp_path, x, "--data.image_size=56")


def as_pickled_shards(folder):
    """As transformers 4 saved them."""
    index = folder / "model.safetensors.index.json"
    for shard in folder.glob("*.safetensors"):
        torch.save(load_file(shard), shard.with_suffix(".bin"))
        shard.unlink()
    (folder / "pytorch_model.bin.index.json").write_text(
        index.read_text().replace(".safetensors", ".bin")
    )
    index.unlink()


@pytest.mark.parametrize("form", ["folder", "index", "pickles", "hub"])
def test_sharded_weights_load(tmp_path, monkeypatch, form):
    folder, x = saved_classifier("vit", tmp_path / "theirs", max_shard_size="8KB"), PROBE
    assert len(list(folder.glob("*.safetensors"))) > 2
    wanted = their_features(folder, x)
    if form == "pickles":
        as_pickled_shards(folder)

    def download(repository, name, revision):
        if not (folder / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        return shutil.copy(folder / name, tmp_path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    sources = {"index": folder / "model.safetensors.index.json", "hub": "hf-hub:lab/model"}
    assert_features(sources.get(form, folder), wanted)


def test_a_missing_shard_or_a_damaged_index_is_named(tmp_path):
    shard = min(saved_classifier("vit", tmp_path, max_shard_size="8KB").glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(mocofast.UsageError, match=f"Cannot read .*{shard.name}"):
        mocofast.load_backbone(tmp_path)
    for damaged in "{", '{"weight_map": {}}', '{"weight_map": {"a": "../elsewhere.bin"}}':
        (tmp_path / "model.safetensors.index.json").write_text(damaged)
        with pytest.raises(mocofast.UsageError, match="no index of sharded weights"):
            mocofast.load_backbone(tmp_path)


def test_weights_that_do_not_fit_their_config_are_refused(tmp_path):
    file = saved_classifier("dinov2", tmp_path) / "config.json"
    described = json.loads(file.read_text())
    for changes in ({"num_hidden_layers": 2}, {"hidden_size": 48}):
        file.write_text(json.dumps(described | changes))
        with pytest.raises(mocofast.UsageError, match="missing or have another shape"):
            mocofast.load_backbone(tmp_path)


def test_no_config_names_code_to_run(tmp_path):
    file = saved_classifier("dinov2", tmp_path) / "config.json"
    (tmp_path / "theirs.py").write_text("raise SystemExit")
    code = {"auto_map": {"AutoModel": "theirs.Model"}, "attn_implementation": "theirs"}
    file.write_text(json.dumps(json.loads(file.read_text()) | code))
    assert mocofast.load_backbone(tmp_path)(torch.zeros(1, 3, 16, 16)).shape == (1, 24)
    arch = "transformers/dinov2(attn_implementation='theirs')"
    with pytest.raises(mocofast.UsageError, match="no part of that backbone"):
        mocofast.load_backbone(
            shutil.copy(tmp_path / "model.safetensors", tmp_path / "w.safetensors"), arch
        )


def test_the_extra_and_the_formats_are_named(trained, tmp_path, monkeypatch, capsys):
    folder = saved_classifier("resnet", tmp_path / "theirs")
    for source, format in (trained, "transformers"), (folder, "timm"):
        assert main(["export", str(source), f"--format={format}", f"--out={tmp_path}/o"]) == 2
        assert "Use --format" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(mocofast.UsageError, match=r"mocofast\[transformers\]"):
        mocofast.load_backbone(folder)
