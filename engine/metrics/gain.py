"""Whether a run helped: its rows of kNN accuracy on the same images, and the verdict in words."""

from collections.abc import Sequence

from mocofast.engine.hits import Hits
from mocofast.engine.metrics.json_lines import Row


def knn_row(step: int, hits: Hits, earlier: Sequence[Row] = ()) -> Row:
    """The change is since step 0, if one of the `earlier` rows measured it on the same images."""
    starts = [row for row in earlier if row["step"] == 0 and row.get("sample") == hits.checksum]
    change, change_margin = hits.change_since(starts[-1]["hits"]) if starts else (None, None)
    return {
        "step": step,
        "top1": hits.top1,
        "margin": hits.margin,
        "images": hits.images,
        "groups": hits.family_count,
        "change": change,
        "change_margin": change_margin,
        "hits": hits.marks,
        "sample": hits.checksum,
    }


def comparable(rows: Sequence[Row]) -> list[Row]:
    """Return the rows that were measured as the last one was: the newest for each step."""
    alike = (row for row in rows if row.get("sample") == rows[-1].get("sample"))
    return list({row["step"]: row for row in alike}.values())


def best_row(rows: Sequence[Row]) -> Row:
    """Step 0 is chosen only if there is no other. Of equal rows, the later one wins."""
    return max(rows, key=lambda row: (row["step"] > 0, row["top1"], row["step"]))


def describe_gain(rows: Sequence[Row], with_verdict: bool = True) -> str:
    """Set the first of the `comparable` rows against the last."""
    first, last = rows[0], rows[-1]
    subject = f"kNN accuracy on {_images(last)}"
    if last["change"] is None:
        return f"{subject}: {_figure(last)} at step {last['step']}."
    figures = f"{subject}: {_figure(first)} before, {_figure(last)} after."
    if not with_verdict:
        return figures
    change, margin = last["change"], last["change_margin"]
    verdict = "It helped" if change > 0 else "It made the features worse"
    if abs(change) <= margin:
        verdict = "No clear change"
    return f"{figures} {verdict}: {change:+.1f} ± {margin:.1f} points, with 95% confidence."


def describe_teacher(row: Row) -> str:
    return f"The teacher's kNN accuracy on {_images(row)}: {_figure(row)}."


def teacher_warning(rows: Sequence[Row]) -> str | None:
    """Judge by the last row, whose `change` is the teacher's lead over the student's start."""
    row = rows[-1]
    if row["change"] is None or row["change"] > row["change_margin"]:
        return None
    return (
        f"The teacher is no better than the student's start: its lead in kNN accuracy is "
        f"{row['change']:+.1f} ± {row['change_margin']:.1f} points. Distilling it is unlikely to "
        "help. Try a larger model.teacher_size, another teacher, or a preset that needs none."
    )


def _images(row: Row) -> str:
    """Only the monitor's rows have `held_out`."""
    kinds = {None: "of the run's images", True: "held-out images", False: "images of monitor.val"}
    images, groups = row["images"], row.get("groups", row["images"])
    in_groups = f", in {groups:,} groups of related ones" if groups < images else ""
    return f"{images:,} {kinds[row.get('held_out')]}{in_groups}"


def _figure(row: Row) -> str:
    return f"{row['top1']:.1f}% ± {row['margin']:.1f}"
