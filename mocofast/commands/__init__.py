"""Each command's arguments and output. Heavy imports wait until a command runs."""

from mocofast.commands import datasets, evaluation, export, race, speed, training, tuning

COMMANDS = {
    command.name: command
    for group in (training, race, evaluation, export, datasets, tuning, speed)
    for command in group.COMMANDS
}
