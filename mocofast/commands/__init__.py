"""The subcommands of the command line, each with its arguments and its output.

Heavy imports, such as torch, wait until a command runs.
"""

from mocofast.commands import (
    audit,
    bench,
    datasets,
    evaluation,
    export,
    profile,
    race,
    training,
    tuning,
)

COMMANDS = {
    command.name: command
    for group in (training, race, evaluation, export, datasets, tuning, bench, audit, profile)
    for command in group.COMMANDS
}
