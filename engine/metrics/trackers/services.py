"""Clients that send a run's metrics to Weights & Biases and to MLflow.

Neither service can delete a logged step, so each is sent only the steps that it lacks.
"""

import os
import shutil
import time
import uuid
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from mocofast.base.files import atomic_write
from mocofast.base.urls import public_form
from mocofast.engine.metrics.json_lines import Row
from mocofast.engine.metrics.trackers.tracker import Ending, scalars

_WANDB_EXIT_CODES: dict[Ending, int] = {"finished": 0, "interrupted": 255, "failed": 1}
_MLFLOW_STATUSES: dict[Ending, str] = {
    "finished": "FINISHED",
    "interrupted": "KILLED",
    "failed": "FAILED",
}


def _remember(file: Path, text: str) -> None:
    with atomic_write(file) as stream:
        stream.write(os.fsencode(text))


def _recall(file: Path) -> str:
    return os.fsdecode(file.read_bytes()) if file.exists() else ""


class Wandb:
    def __init__(self, run: Path, config: dict[str, Any]) -> None:
        import wandb

        id_file, folder_file = run / "wandb-run-id", run / "wandb-folder"
        run_id = os.environ.get("WANDB_RUN_ID") or _recall(id_file) or uuid.uuid4().hex[:16]
        _remember(id_file, run_id)
        # An offline W&B run cannot be reopened, so it is deleted and written anew under the same
        # ID. WANDB_DIR may also hold other programs' parts of that run, so there only the folder
        # that we wrote is deleted.
        for earlier in (*run.glob("wandb/*"), Path(_recall(folder_file))):
            if earlier.match(f"wandb/offline-run-*-{run_id}"):
                shutil.rmtree(earlier, ignore_errors=True)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "mocofast"),
            name=os.environ.get("WANDB_NAME", run.name),
            id=run_id,
            resume="allow",
            dir=os.environ.get("WANDB_DIR") or run,
        )
        _remember(folder_file, os.path.abspath(self._run.settings.sync_dir))
        self._run.config.update(config, allow_val_change=True)  # A run may have been extended.
        self._first_missing = self._run.step

    def send(self, row: Row) -> None:
        if row["step"] >= self._first_missing:
            self._run.log(scalars(row), step=row["step"], commit=True)

    def close(self, ending: Ending) -> None:
        self._run.finish(_WANDB_EXIT_CODES[ending])


class Mlflow:
    def __init__(self, run: Path, config: dict[str, Any]) -> None:
        import mlflow

        store_file = run / "mlflow-store"
        store = _mlflow_store(mlflow.get_tracking_uri(), earlier=_recall(store_file))
        mlflow.set_tracking_uri(store)
        self._client = mlflow.MlflowClient()
        self._id = self._find_or_create(run)
        _remember(store_file, store if _local_path(store) else public_form(store))
        self._client.update_run(self._id, status="RUNNING")
        stored = self._client.get_run(self._id).data
        # MLflow cannot change a logged parameter, so each keeps its first value.
        new = [
            mlflow.entities.Param(k, str(v)) for k, v in config.items() if k not in stored.params
        ]
        self._client.log_batch(self._id, params=new)
        # The logged steps are kept for each metric, since a kill may have come between two metrics
        # of one row.
        self._steps = {
            name: {metric.step for metric in self._client.get_metric_history(self._id, name)}
            for name in stored.metrics
        }

    def _find_or_create(self, run: Path) -> str:
        """Return the ID of the MLflow run that belongs to this run folder, creating one if needed.

        The folder remembers one ID for each MLflow store that its metrics were sent to.
        """
        import mlflow

        id_file = run / "mlflow-run-id"
        ids = _recall(id_file).split()
        run_id = os.environ.get("MLFLOW_RUN_ID") or next(filter(self._has, ids), "")
        if not run_id:
            experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "mocofast"
            experiment = experiment or mlflow.set_experiment(name).experiment_id
            run_id = self._client.create_run(experiment, run_name=run.name).info.run_id
        _remember(id_file, "\n".join(dict.fromkeys([run_id, *ids])))
        return run_id

    def _has(self, run_id: str) -> bool:
        from mlflow import MlflowException

        try:
            return bool(self._client.get_run(run_id).info.lifecycle_stage == "active")
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    def send(self, row: Row) -> None:
        from mlflow.entities import Metric

        step, now = row["step"], round(1000 * time.time())
        missing = [
            Metric(name, value, now, step)
            for name, value in scalars(row).items()
            if step not in self._steps.get(name, ())
        ]
        if missing:
            self._client.log_batch(self._id, metrics=missing)

    def close(self, ending: Ending) -> None:
        self._client.set_terminated(self._id, _MLFLOW_STATUSES[ending])


def _mlflow_store(asked: str, earlier: str) -> str:
    """Return the MLflow tracking URI to use, in a form independent of the working directory.

    The run's `earlier` URI is kept, unless its local store is gone or MLFLOW_TRACKING_URI names
    another. In those cases `asked` is used, with a relative path made absolute.
    """
    path, earlier_path = _local_path(asked), _local_path(earlier)
    if earlier and (earlier_path is None or earlier_path.exists()):
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            return earlier
        if path and earlier_path and earlier_path.parts[-len(path.parts) :] == path.parts:
            return earlier
    if path is None or path.is_absolute():
        return asked
    scheme = "sqlite:///" if asked.startswith("sqlite:") else "file://"
    return scheme + quote(os.path.abspath(path))


def _local_path(uri: str) -> Path | None:
    parts = urlsplit(uri)
    if parts.scheme == "sqlite":
        return Path(unquote(parts.path[1:]))
    is_local = parts.scheme in ("", "file") and uri != "databricks"
    return Path(os.path.normpath(unquote(parts.path))) if is_local else None


SERVICES: dict[str, type[Wandb | Mlflow]] = {"wandb": Wandb, "mlflow": Mlflow}
