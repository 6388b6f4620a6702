import pytest
import torch

import mocofast
from mocofast.bench import timing


def test_rounds_are_interleaved_and_each_call_finds_a_cold_cache(monkeypatch):
    now, calls = [0.0], []
    monkeypatch.setattr(timing, "clock", lambda: now[0])

    def taking(name, *seconds):
        remaining = iter(seconds)

        def work(*_):
            calls.append(name)
            now[0] += next(remaining)

        return work

    monkeypatch.setattr(timing, "flush_cache", taking("-", *[100] * 6))
    works = {"a": taking("a", 50, 1, 2, 9), "b": taking("b", 50, 4, 4, 4)}
    assert mocofast.benchmark(works, rounds=3, warm_up=1) == [
        {"name": "a", "ms": 2000, "iqr_ms": 4000, "speedup": 1},
        {"name": "b", "ms": 4000, "iqr_ms": 0, "speedup": 0.5},
    ]
    assert "".join(calls) == "ab" + "-a-b" + "-b-a" + "-a-b"


def test_results_that_differ_are_refused_even_in_one_buffer():
    out = torch.empty(3)
    works = {"stock": lambda: out.fill_(1), "mine": lambda: out.fill_(1.01)}
    with pytest.raises(mocofast.UsageError, match=r"mine disagrees with stock\.\nTensor-likes"):
        mocofast.benchmark(works, check=True)
    assert len(mocofast.benchmark(works, rounds=2, check=True, rtol=0.1, atol=0)) == 2


@pytest.mark.parametrize(
    ("callables", "options", "message"),
    [
        ({}, {}, "by name"),
        ({"a": torch.ones(1)}, {}, "by name"),
        ({"a": int}, {"rounds": 1}, "at least 2"),
        ({"a": print, "b": print}, {"check": True}, "nothing to check"),
    ],
)
def test_a_mistake_is_named(callables, options, message):
    with pytest.raises(mocofast.UsageError, match=message):
        mocofast.benchmark(callables, **options)
