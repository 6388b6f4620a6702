"""Each command's arguments and output. Heavy imports wait until a command runs."""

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
