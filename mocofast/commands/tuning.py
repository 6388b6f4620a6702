"""The `tune` command, which finds and stores the fastest way to run a training step here."""

from jsonargparse import Namespace

from mocofast.arguments import Parser
from mocofast.commands.command import Command, Result, figure, interpret_if_asked, table


def _declare_tune(parser: Parser) -> None:
    parser.add_argument(
        "--quick",
        action="store_true",
        help="try only the choices that matter most, and skip tile shapes and torch.compile",
    )
    parser.add_pretrain_options()


def _tune(arguments: Namespace) -> Result:
    interpret_if_asked(arguments.config)
    from mocofast.engine.distributed.ranks import join_ranks
    from mocofast.engine.training.tuning.decoder import tune_decoder
    from mocofast.engine.training.tuning.tuner import tune

    config = arguments.config
    with join_ranks(config.train.timeout_s):  # Both searches share one process group.
        found = tune(config, wide=not arguments.quick)
        found["decoder"] = tune_decoder(config) if config.data.path else None
    rows = [
        (
            f"{each['choice']} = {each['value']}",
            figure(each["ms"], "{:,.2f}"),
            figure(each["speedup"], "{:.3f}x"),
            each["outcome"],
        )
        for each in found["candidates"] + (found["decoder"] or {}).get("candidates", [])
    ]
    before, after = found["untuned_ms"], found["ms"]
    summary = (
        f"{found['device']}: a step takes {after:,.2f} ms, from {before:,.2f} "
        f"({before / after:.3f}x).\nNew runs of this shape take these choices from {found['file']}."
    )
    header = "candidate", "ms a step", "against the best so far", ""
    listing = table([header, *rows]) if rows else "There was nothing to choose."
    return Result(found, f"{listing}\n\n{summary}")


COMMANDS = [
    Command("tune", "time the ways to run a step here, and store the best", _declare_tune, _tune)
]
