"""Every flag that an error or a note names exists on the command that prints it."""

import re

import pytest

from mocofast.arguments import Parser
from mocofast.commands import COMMANDS
from tests.reachable import reachable_texts

# Ours have no hyphen inside, unlike those of tar and srun.
FLAG = re.compile(r"(?<![\w-])--[a-z](?:[\w.]*\w)?(?![\w-])")
TRAINING = {"pretrain", "ablate", "ablate race"}
CLASSIFIERS = {"eval linear", "eval finetune"}
SCORING = {"eval knn", *CLASSIFIERS}
# The search of the source cannot see which branch a command takes. So here is, for some flags of
# some modules, the whole list of commands that the flag is meant for.
MEANT_FOR = {
    # Pieces of the `data pack` command that `profile` suggests, and its settings' own check.
    "bench.profile.remedies": dict.fromkeys(("--channels", "--jpeg", "--max_side"), ("data pack",)),
    "data.pack.convert": dict.fromkeys(
        ("--channels", "--jpeg", "--max_side", "--value_range"), ("data pack",)
    ),
    # Only a run keeps an index whose shards have changed. Other commands list them again.
    "data.index.changes": {"--out": TRAINING},
    # These complain of a value that only a user of that flag can have set.
    "engine.evaluation.classifier": dict.fromkeys(
        ("--epochs", "--lr", "--batch_size"), CLASSIFIERS
    ),
    "engine.evaluation.jobs": {
        "--batch_size": {*SCORING, "embed", "similar"},
        "--k": {"eval knn"},
        "--label_fraction": SCORING,
        "--out": {*CLASSIFIERS, "similar", "eval segment"},
    },
    "engine.models.backbones": {"--train.growth": TRAINING},
    "engine.runtime.plan": dict.fromkeys(("--train.kernels", "--optim.impl"), TRAINING),
}
NEVER_REACHED = {
    "eval knn": {
        "engine.evaluation.jobs:Evaluation._classify",
        "engine.evaluation.jobs:Evaluation.segment",
    },
    # It decodes each image itself, with no loader.
    "eval segment": {"engine.inputs:make_loader"},
    # It asks whether each fast path works with the default config, and shows what fails.
    "doctor": {"engine.runtime.plan:choose_dtype", "engine.runtime.plan:_choose_cuda_graph"},
    # Its suites run in another process, on a folder.
    "bench": {"data.index.cache:open_index"},
    # It has no settings. Its runs and their scores are those of `pretrain` and `eval knn`.
    "demo": {
        "engine.training.trainer:pretrain_until_signalled",
        "engine.evaluation.jobs:Evaluation",
    },
}


def flags_of(name):
    parser = Parser(name)
    COMMANDS[name].declare(parser)
    return {"--json", *parser._option_string_actions}


FLAGS = {name: flags_of(name) for name in COMMANDS}


def named_flags(words, printing):
    """Yield each flag with its command: one that the sentence names before it, or the printer."""
    for flag in FLAG.finditer(words):
        clause = re.split(r"\. |` ", words[: flag.start()])[-1]
        named = (
            name
            for name in sorted(COMMANDS, key=len, reverse=True)
            if re.search(rf"mocofast {name} |`{name.split()[-1]} |{name}'s $", clause)
        )
        yield flag[0], next(named, printing)


def missing_flags(name):
    run = getattr(COMMANDS[name].run, "func", COMMANDS[name].run)
    missing = []
    for place, words in reachable_texts(run.__module__, run.__name__, NEVER_REACHED.get(name, ())):
        for flag, command in named_flags(words, name) if " " in words else ():
            commands = MEANT_FOR.get(place.partition(":")[0], {}).get(flag, [command])
            missing += [(each, flag, place) for each in commands if flag not in FLAGS[each]]
    return sorted(missing)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_in_a_commands_messages_is_one_that_it_takes(name):
    assert missing_flags(name) == []


@pytest.mark.parametrize("flag", ["--data.channels", "--data.value_range", "--data.root", "--arch"])
def test_a_flag_that_a_command_lost_would_be_noticed(flag, monkeypatch):
    monkeypatch.setitem(FLAGS, "embed", FLAGS["embed"] - {flag})
    assert {each for _, each, _ in missing_flags("embed")} == {flag}
