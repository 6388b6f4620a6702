"""Hiding the passwords and tokens of a tracking service's URL in what its client library prints."""

import os
from typing import Any, TextIO
from urllib.parse import unquote

from mocofast.base.urls import login_of, without_secrets

_ADDRESSES = ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "WANDB_BASE_URL")


class DiscreetStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        found = [secret for name in _ADDRESSES for secret in _secrets(os.environ.get(name, ""))]
        self._secrets = sorted({*found, *map(unquote, found)} - {""}, key=len, reverse=True)

    def write(self, text: str) -> int:
        # HTTP clients also quote an address in parts, which no longer look like a URL.
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return self._stream.write(without_secrets(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _secrets(address: str) -> list[str]:
    password, query = login_of(address).partition(":")[2], address.rpartition("?")[2]
    return [password, *(query.split("&") if "?" in address else ())]
