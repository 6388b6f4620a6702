"""Runs several commands in one `torchrun` job, which saves starting it for each."""

import json
import sys

from mocofast.cli import main
from mocofast.engine.ranks import join_ranks

if __name__ == "__main__":
    with join_ranks():
        for command in json.loads(sys.argv[1]):
            assert main(command) == 0
