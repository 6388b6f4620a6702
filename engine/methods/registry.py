"""Looking up the class of the pretraining method that `moco.mechanism` names.

This module imports no torch until a class is asked for.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from mocofast.base import own_code
from mocofast.base.errors import UsageError

if TYPE_CHECKING:
    from mocofast.engine.methods.method import Method

BUILT_IN = {
    "moco": "moco:Moco",
    "v3": "moco_v3:MocoV3",
    "v3_shuffled": "moco_v3:ShuffledMocoV3",
    "fast_moco": "fast_moco:FastMoco",
    "end_to_end": "end_to_end:EndToEnd",
    "memory_bank": "memory_bank:MemoryBank",
    "distill": "distill:Distill",
    "distill_live": "distill:LiveDistill",
    "distill_dense": "distill:DenseDistill",
}


def method_named(name: str) -> type["Method"]:
    """Return the class of the named method, or the placeholder `Unavailable`.

    The placeholder stands for a user's method whose code has not been trusted for import, so that a
    stored run's backbone can still be loaded.
    """
    if own_code.is_own(name) and not own_code.is_trusted(name):
        from mocofast.engine.methods.method import Unavailable

        return Unavailable
    return required_method(name)


def required_method(name: str) -> type["Method"]:
    """Return the named method's class, never a placeholder, or raise `UsageError` with a remedy."""
    from mocofast.engine.methods.method import Method

    if name in BUILT_IN:
        ours: type[Method] = resolve_name(f"{__package__}.{BUILT_IN[name]}")
        return ours
    if not own_code.is_own(name):
        choices = ", ".join(BUILT_IN)
        raise UsageError(
            f"moco.mechanism is {name!r}. Choose import:MODULE:CLASS, or one of: {choices}."
        )
    found = own_code.trusted(name, "--moco.mechanism", "method")
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise UsageError(f"{name} is no subclass of mocofast.Method. Give the class itself.")
    if problem := found.problem_of_declaration():
        raise UsageError(f"{found.__name__} cannot run: {problem}.")
    return found
