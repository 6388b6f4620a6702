import tracemalloc
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mocofast.base.errors import UsageError
from mocofast.data.config import AugmentConfig, DataConfig
from mocofast.data.index import stored
from mocofast.data.index.cache import open_index
from mocofast.data.labels import groups as groups_module
from mocofast.data.labels.groups import Groups
from mocofast.data.sampling.sampler import Sampler
from tests.support import cli, two_views


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.sampled_from([-1, 0, 1, 255, 256, 2**61]), min_size=1, max_size=12))
def test_each_other_member_is_an_equally_likely_partner(keys):
    keys, samples = np.array(keys), np.arange(len(keys))
    groups = Groups(len(keys), keys.__getitem__, "keys")
    sizes = Counter(keys[keys >= 0].tolist())
    for sample, key in enumerate(keys):
        members = samples[keys == key] if key >= 0 else [sample]
        others = [each for each in members if each != sample] or [sample]
        draws = (np.arange(len(others)) + 0.5) / len(others)
        assert sorted(groups.partners(np.full(len(draws), sample), draws)) == others
        assert groups.ids(samples)[sample] == (members[0] if len(members) > 1 else -1)
    for size in range(1, len(keys) + 2):
        assert groups.has_a_group_of(size) == (max(sizes.values(), default=0) >= size)
    real = [size for size in sizes.values() if size > 1]
    assert groups.describe() == f"{len(real)} from keys, and {len(keys) - sum(real)} images alone"


def test_memory_does_not_grow_with_the_dataset(monkeypatch):
    monkeypatch.setattr(groups_module, "_AT_ONCE", 1 << 12)
    tracemalloc.start()
    groups = Groups(400_000, lambda samples: samples * 7919 % 100_000, "clips")
    found, (_, peak) = groups.describe(), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found.startswith("100,000 ") and peak < 1_000_000  # Its table has 6.4 MB.


@pytest.fixture
def clips(tmp_path):
    """Image n is the grey 10 n. The list puts n and n + 6 in one clip, but 5 and 11 in none."""
    lines = ["path,clip,label"]
    for number in range(12):
        file = tmp_path / f"in/{'ab'[number // 6]}/take{number // 3 % 2}/{number:02}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (20, 20), 10 * number).save(file)
        lines.append(f"{file},{'' if number % 6 == 5 else f'clip é{number % 6}'},{number % 2}")
    (tmp_path / "list.csv").write_text("\n".join(lines), "utf-8")
    return tmp_path


def ids_of(path, column):
    return open_index(path, DataConfig(group_column=column)).groups.ids(np.arange(12)).tolist()


LISTED = [0, 1, 2, 3, 4, -1] * 2


def test_a_field_or_a_level_of_folders_makes_the_groups(clips):
    assert ids_of(clips / "list.csv", "clip") == LISTED
    assert ids_of(clips / "in", "1") == [0] * 6 + [6] * 6
    takes = [0, 0, 0, 3, 3, 3, 6, 6, 6, 9, 9, 9]
    assert ids_of(clips / "in", "2") == ids_of(clips / "in", "folder") == takes
    with pytest.raises(UsageError, match=r"no group column 'patient'.*clip"):
        ids_of(clips / "list.csv", "patient")


def test_a_field_with_too_many_values_to_keep_still_makes_groups_and_packs(clips, monkeypatch):
    monkeypatch.setattr(stored, "MOST_OTHER_VALUES", 2)
    assert ids_of(clips / "list.csv", "clip") == LISTED
    cli("data", "pack", clips / "list.csv", "--out", clips / "kept", "--group_column=clip")
    assert ids_of(clips / "kept", "clip") == LISTED
    cli("data", "pack", clips / "list.csv", "--out", clips / "lost")
    with pytest.raises(UsageError, match="pack --group_column"):
        ids_of(clips / "lost", "clip")


def test_an_unusable_file_never_makes_a_pair_of_unrelated_images(open_loader, clips):
    index = open_index(clips / "list.csv", DataConfig(group_column="clip"))
    for sample in 0, 1, 7:  # One of a pair, and a whole pair.
        Path(index.path(sample)).write_bytes(b"")
    sampler = Sampler(count=12, batch_size=12, groups=two_views(AugmentConfig(jitter_p=0)))
    views = open_loader(clips / "list.csv").load(replace(sampler, partners=index.groups).plan(0))
    shown = dict(
        zip(views.ids, views.pixels.float().mean((2, 3, 4)).div(10).round().tolist(), strict=True)
    )
    assert shown[0] == shown[6] == [6, 6] and len({*shown[1], *shown[7]}) == 1


@pytest.mark.parametrize("most_values", [2, 100], ids=["hashed", "named"])
def test_the_usual_spellings_of_a_missing_value_are_no_group(clips, monkeypatch, most_values):
    monkeypatch.setattr(stored, "MOST_OTHER_VALUES", most_values)
    values = ["NA", "None", "Unknown", "-", "<NA>", "Nadia"] * 2
    files = sorted(clips.glob("in/**/*.png"))
    rows = (f"{file},{value}" for file, value in zip(files, values, strict=True))
    (clips / "gaps.csv").write_text("\n".join(["path,patient", *rows]))
    cli("data", "pack", clips / "gaps.csv", "--out", clips / "pack", "--group_column=patient")
    for form in "gaps.csv", "pack":
        assert ids_of(clips / form, "patient") == [-1, -1, -1, -1, -1, 5] * 2


def test_a_folder_called_unknown_is_no_group(clips):
    (clips / "in/a/take0").rename(clips / "in/a/UNKNOWN")
    assert ids_of(clips / "in", "2").count(-1) == 3


def test_the_second_view_is_of_the_partner_on_every_backend_and_rank(open_loader, clips):
    loader, plain = open_loader(clips / "list.csv"), AugmentConfig(jitter_p=0, vflip_p=0.5)
    partners = open_index(clips / "list.csv", DataConfig(group_column="clip")).groups
    for rank in range(2):
        keys = {"count": 12, "batch_size": 12, "rank": rank, "ranks": 2, "groups": two_views(plain)}
        views = loader.load(Sampler(**keys, partners=partners).plan(3))
        assert np.array_equal(views.ids, Sampler(**keys).plan(3).ids)
        shown = views.pixels.float().mean((2, 3, 4)).div(10).round().tolist()
        assert shown == [[n, n if n % 6 == 5 else (n + 6) % 12] for n in views.ids]
        assert views.group_ids.tolist() == [LISTED[n] for n in views.ids]


@pytest.mark.parametrize("most_values", [2, 100], ids=["hashed", "kept"])
def test_the_group_column_is_found_whatever_its_case(tmp_path, monkeypatch, most_values):
    monkeypatch.setattr("mocofast.data.index.stored.MOST_OTHER_VALUES", most_values)
    rows = [f"{n}.jpg,p{n // 2}" for n in range(8)]
    (file := tmp_path / "visits.csv").write_text("\n".join(["PATH,PATIENT", *rows]))
    index = open_index(file, DataConfig(group_column="patient"))
    assert index.groups.ids(np.arange(8)).tolist() == [0, 0, 2, 2, 4, 4, 6, 6]
    assert index.labels.classes == []
