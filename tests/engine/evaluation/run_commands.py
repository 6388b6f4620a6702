"""Runs several commands in one job of ranks, which saves starting it for each."""

import json
import sys
from unittest.mock import patch

from mocofast.cli import main
from mocofast.engine.distributed.ranks import join_ranks
from mocofast.engine.evaluation import classifier


def fine_tuning_in_float64():
    """In fp32, the order of a batch alone can change two steps' update by over 1%."""
    fit = classifier._Fit

    def widened(model, recipe, *rest):
        if recipe.finetune:
            for part in model.backbone, model.fc:
                part.double().register_forward_pre_hook(lambda _, inputs: inputs[0].double())
        return fit(model, recipe, *rest)

    return patch.object(classifier, "_Fit", widened)


if __name__ == "__main__":
    with join_ranks(), fine_tuning_in_float64():
        for command in json.loads(sys.argv[1]):
            assert main(command) == 0
