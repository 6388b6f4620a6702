"""A program that was written against a release keeps working."""

import json
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import pytest

import mocofast
import mocofast.kernels
from tests.release.record import describe_command, help_text, parameters_of

SURFACE = json.loads(Path(__file__).with_name("e002587").joinpath("surface.json").read_text())


@pytest.mark.parametrize("command", SURFACE["commands"])
def test_a_command_keeps_its_arguments_defaults_and_choices(command):
    released = SURFACE["commands"][command]
    if command in SURFACE["take_config_keys"]:
        released = released | SURFACE["config_keys"]
    today = describe_command(command)
    assert "--json" in help_text(command)
    for name, then in released.items():
        assert today[name]["default"] == then["default"], name
        if name == "--model.arch":  # The parser takes any text, and the config checks it.
            for arch in then["choices"]:
                assert mocofast.Config().override({"model.arch": arch}).model.resnet == arch
            continue
        takes_anything = not today[name]["choices"]
        assert takes_anything or set(then["choices"]) <= set(today[name]["choices"]), name


@pytest.mark.parametrize("name", SURFACE["presets"])
def test_a_preset_keeps_its_values(name):
    preset = mocofast.Config.preset(name)
    assert asdict(preset.override(SURFACE["presets"][name])) == asdict(preset)


def test_the_python_names_and_their_parameters_stay():
    public = {
        name: getattr(import_module(module), name)
        for module, names in SURFACE["names"].items()
        for name in names
    }
    for name, released in SURFACE["parameters"].items():
        owner, _, method = name.partition(".")
        function = getattr(public[owner], method) if method else public[owner]
        assert parameters_of(function)[: len(released)] == released, name
