"""Whether pretraining helped: comparing kNN accuracy before and after, and saying so in words."""

from collections.abc import Sequence

from mocofast.engine.hits import Hits
from mocofast.engine.metrics.json_lines import Row


def knn_row(step: int, hits: Hits, earlier: Sequence[Row] = ()) -> Row:
    """Return the log row for a kNN measurement at `step`: its accuracy, margin and change.

    The change is since step 0. It is None unless one of the `earlier` rows measured step 0 on the
    same images.
    """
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
    """Return the kNN rows measured on the same images as the last row: the newest for each step."""
    alike = (row for row in rows if row.get("sample") == rows[-1].get("sample"))
    return list({row["step"]: row for row in alike}.values())


def best_row(rows: Sequence[Row]) -> Row:
    """Return the row with the highest kNN accuracy. In a tie, the later step wins.

    The row of step 0 is chosen only if there is no other.
    """
    return max(rows, key=lambda row: (row["step"] > 0, row["top1"], row["step"]))


def describe_gain(rows: Sequence[Row], with_verdict: bool = True) -> str:
    """Return a message that compares the kNN accuracy of the first row and the last.

    `rows` must come from `comparable`. The verdict says whether the change exceeds its 95% margin.
    """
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
    """Return a warning if the teacher's kNN accuracy is not clearly above the student's at step 0.

    Only the last of the teacher's `rows` counts. Its `change` is the teacher's lead.
    """
    row = rows[-1]
    if row["change"] is None or row["change"] > row["change_margin"]:
        return None
    return (
        f"The teacher is no better than the student's start: its lead in kNN accuracy is "
        f"{row['change']:+.1f} ± {row['change_margin']:.1f} points. Distilling it is unlikely to "
        "help. Try a larger model.teacher_size, another teacher, or a preset that needs none."
    )


def _images(row: Row) -> str:
    """Return a phrase for the images that a kNN row was measured on, such as "500 held-out images".

    Only rows that were measured on `monitor.val` have the key `held_out`.
    """
    kinds = {None: "of the run's images", True: "held-out images", False: "images of monitor.val"}
    images, groups = row["images"], row.get("groups", row["images"])
    in_groups = f", in {groups:,} groups of related ones" if groups < images else ""
    return f"{images:,} {kinds[row.get('held_out')]}{in_groups}"


def _figure(row: Row) -> str:
    return f"{row['top1']:.1f}% ± {row['margin']:.1f}"
