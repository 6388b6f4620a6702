from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mocofast.kernels import cpp
from mocofast.kernels.batch_norm.cpu import library
from mocofast.kernels.self_check import why_cpp_cannot_run


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    library.load_library.cache_clear()
    yield tmp_path / "mocofast"
    library.load_library.cache_clear()


def use_source(text, folder, monkeypatch):
    monkeypatch.setattr(library, "SOURCE", folder / "passes.cpp")
    library.SOURCE.write_text(text)


def load_afresh(_=None):
    return library.load_library.__wrapped__(torch.float32)


def test_builds_at_the_same_time_leave_one_file_that_is_then_reused(cache, tmp_path, monkeypatch):
    use_source('extern "C" int answer() { return 7; }', tmp_path, monkeypatch)
    with ThreadPoolExecutor(4) as ranks:
        assert [each.answer() for each in ranks.map(load_afresh, range(4))] == [7] * 4
    assert len(list(cache.iterdir())) == 1
    monkeypatch.delattr(cpp, "_build")
    assert load_afresh().answer() == 7


def test_another_source_or_processor_gets_its_own_build(tmp_path, monkeypatch):
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\nexec c++ -DPROCESSOR=$PROCESSOR "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    for processor, version in (1, 10), (2, 10), (2, 20):
        monkeypatch.setenv("PROCESSOR", str(processor))
        source = f'extern "C" int answer() {{ return PROCESSOR + {version}; }}'
        use_source(source, tmp_path, monkeypatch)
        assert load_afresh().answer() == processor + version


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("CXX", "no-such-compiler", "Install g++, or set CXX"),
        ("CXX", "c++ -fno-such-option", "-fno-such-option"),
        ("XDG_CACHE_HOME", "/dev/null", "set XDG_CACHE_HOME"),
    ],
)
def test_what_stops_a_build_is_named(variable, value, reason, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert reason in why_cpp_cannot_run(torch.float32)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("offset[c] + (", "("),
        ("other_moments + group * 2 * channels", "other_moments"),
        ("second_grad ? gate_and_sum(both) : ", ""),
    ],
    ids=["a dropped term", "a wrong group's mean", "a lost gradient"],
)
def test_the_self_check_finds_a_wrong_build(right, wrong, tmp_path, monkeypatch):
    monkeypatch.setattr(cpp, "_FLAGS", [*cpp._FLAGS, "-O0"])  # It builds sooner.
    use_source(library.SOURCE.read_text().replace(right, wrong), tmp_path, monkeypatch)
    assert "is off by" in why_cpp_cannot_run(torch.bfloat16)
