"""Weights & Biases and MLflow. Neither can forget a step, so each gets only those that it lacks."""

import os
import shutil
import time
import uuid
from pathlib import Path
from typing import Any

from mocofast.engine.metrics.json_lines import Row
from mocofast.engine.metrics.trackers.tracker import scalars
from mocofast.files import atomic_write


def _remember(file: Path, run_id: str) -> None:
    with atomic_write(file) as stream:
        stream.write(run_id.encode())


class Wandb:
    def __init__(self, run: Path, config: dict[str, Any]) -> None:
        import wandb

        id_file = run / "wandb-run-id"
        if not id_file.exists():
            _remember(id_file, uuid.uuid4().hex[:16])
        run_id = id_file.read_text()
        # An offline run cannot be reopened. It is written anew, under the same id.
        for earlier in run.glob(f"wandb/offline-run-*-{run_id}"):
            shutil.rmtree(earlier)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "mocofast"),
            name=os.environ.get("WANDB_NAME", run.name),
            id=run_id,
            resume="allow",
            dir=run,
        )
        self._run.config.update(config, allow_val_change=True)  # A run may have been extended.
        self._first_missing = self._run.step

    def send(self, row: Row) -> None:
        if row["step"] >= self._first_missing:
            self._run.log(scalars(row), step=row["step"], commit=True)

    def close(self) -> None:
        self._run.finish()


class Mlflow:
    def __init__(self, run: Path, config: dict[str, Any]) -> None:
        import mlflow

        self._client, id_file = mlflow.MlflowClient(), run / "mlflow-run-id"
        if not id_file.exists():
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "mocofast")
            experiment = mlflow.set_experiment(name).experiment_id
            _remember(id_file, self._client.create_run(experiment, run_name=run.name).info.run_id)
        self._id = id_file.read_text()
        self._client.update_run(self._id, status="RUNNING")
        stored = self._client.get_run(self._id).data
        # A parameter cannot be changed, so each keeps its first value.
        new = [
            mlflow.entities.Param(k, str(v)) for k, v in config.items() if k not in stored.params
        ]
        self._client.log_batch(self._id, params=new)
        # By name, since a kill may have come between two metrics of one row.
        self._steps = {
            name: {metric.step for metric in self._client.get_metric_history(self._id, name)}
            for name in stored.metrics
        }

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

    def close(self) -> None:
        self._client.set_terminated(self._id)


SERVICES: dict[str, type[Wandb | Mlflow]] = {"wandb": Wandb, "mlflow": Mlflow}
