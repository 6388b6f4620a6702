"""A metric's history for plotting, averaged down to a bounded number of points."""

_MOST_POINTS = 600


class Curve:
    """One metric's values over a run, as at most 600 points that each average a window of values.

    Whenever there would be more points, neighbouring windows merge, which doubles their width.
    """

    def __init__(self) -> None:
        self.last: float | None = None
        self._windows: list[tuple[int, float, int]] = []  # The last step, the sum, and the count.
        self._width = 1

    def add(self, step: int, value: float) -> None:
        self.last = value
        total, count = 0.0, 0
        if self._windows and self._windows[-1][2] < self._width:
            _, total, count = self._windows.pop()
        elif len(self._windows) == _MOST_POINTS:
            pairs = zip(self._windows[::2], self._windows[1::2], strict=True)
            self._windows = [(b[0], a[1] + b[1], a[2] + b[2]) for a, b in pairs]
            self._width *= 2
        self._windows.append((step, total + value, count + 1))

    def points(self) -> list[tuple[int, float]]:
        return [(step, total / count) for step, total, count in self._windows]
