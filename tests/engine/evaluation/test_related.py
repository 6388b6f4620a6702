"""No accuracy rests on an image's relatives: its own group, and its copies."""

import json
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.sparse.csgraph import connected_components
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score

import mocofast
from mocofast.engine.evaluation.related import Relations
from mocofast.engine.evaluation.splits import stratified_folds
from tests.data.writing import refusal
from tests.engine.evaluation.test_knn import scikit_learn
from tests.engine.evaluation.test_probe import embedded
from tests.support import cli, flags, picture, rows, run_ranks, tiny

PATIENTS, SCANS = 16, 4
PATIENT = np.arange(PATIENTS * SCANS) // SCANS


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    """A patient's scans are near-copies, and the patient's label says nothing about them."""
    folder = tmp_path_factory.mktemp("scans")
    for patient, scan in np.ndindex(PATIENTS, SCANS):
        pixels = picture(patient, 32, 40)[:, scan : scan + 32]
        Image.fromarray(pixels).save(folder / f"{patient}-{scan}.png")
    return folder


def listed(scans, file, patients=range(PATIENTS), of_each=range(SCANS), header="patient"):
    lines = (f"{scans}/{p}-{scan}.png,{p % 2},p{p}" for p in patients for scan in of_each)
    file.write_text("\n".join([f"path,label,{header}", *lines]))
    return file


def left_out_by_patient(checkpoint, data, k, tmp_path):
    features, labels = embedded(checkpoint, data, tmp_path)
    folds = {"groups": PATIENT, "cv": LeaveOneGroupOut()}
    return pytest.approx(100 * cross_val_score(scikit_learn(k), features, labels, **folds).mean())


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(-3, 9)), min_size=1, max_size=16))
def test_a_family_is_all_that_groups_and_copies_connect_but_for_placeholders(images):
    contents, groups = np.array(images).T
    same_content, same_group = contents[:, None] == contents, groups[:, None] == groups
    same_group &= groups >= 0
    joins = np.array([len(set(groups[row & (groups >= 0)])) <= 3 for row in same_content])
    wanted = connected_components(same_content | (same_group & joins & joins[:, None]))[1]
    relations = Relations.of(contents, groups)
    same_family = wanted[:, None] == wanted
    assert np.array_equal(relations.family[:, None] == relations.family, same_family)
    assert np.array_equal(relations.pairs_with(relations), same_family | same_group)


def test_every_knn_figure_leaves_the_patient_out(scans, tmp_path, whole_sample):
    data, run = listed(scans, tmp_path / "all.csv"), tmp_path / "run"
    keys = {"data.group_column": "patient", "train.stop_at_step": 1}
    keys |= {"monitor.train": data, "monitor.val": data}
    output, _ = run_ranks(2, "-m", "mocofast", "pretrain", *flags(data, run, keys), "--json")
    outcome, wanted = json.loads(output), left_out_by_patient(run, data, 8, tmp_path)
    sample = rows(run, "knn.jsonl")[-1]
    assert outcome["knn_after"] == wanted and sample["top1"] == wanted
    assert sample["groups"] == PATIENTS and sample["margin"] > 25
    assert "64 images of monitor.val, in 16 groups" in outcome["verdict"][0]

    words = "eval", "knn", run, "--train", data, "--val", data, "--workers=0"
    assert cli(*words)["top1"] == wanted  # It takes the run's column.
    assert cli(*words, "--group_column=")["top1"] > 90


@pytest.mark.parametrize("form", ["listed again", "copied"])
def test_copies_never_vote_for_each_other(scans, tmp_path, whole_sample, form):
    files = [scans / f"{patient}-0.png" for patient in PATIENT]
    if form == "copied":
        files = [shutil.copy(file, tmp_path / f"{n}.png") for n, file in enumerate(files)]
    # The last copy of each image has the other label.
    lines = (f"{file},{(PATIENT[n] + (n % SCANS == 3)) % 2}" for n, file in enumerate(files))
    (data := tmp_path / "list.csv").write_text("\n".join(["path,label", *lines]))
    outcome = mocofast.pretrain(tiny(data, run := tmp_path / "run", {"train.stop_at_step": 0}))
    wanted = left_out_by_patient(run, data, 8, tmp_path)
    assert outcome.knn_after == wanted and "in 16 groups" in outcome.verdict[0]
    assert mocofast.evaluate(run, data, data, workers=0)["top1"] == wanted


def test_a_patient_is_recognised_by_name_in_both_sets(untrained, scans, tmp_path, capsys):
    """The lists number the patients differently, and have no file in common."""
    train = listed(scans, tmp_path / "train.csv", of_each=[0, 1])
    val = listed(scans, tmp_path / "val.csv", [15, 14, 3, 2], of_each=[2, 3])
    apart = listed(scans, tmp_path / "apart.csv", [0, 1, *range(4, 14)], of_each=[0, 1])

    def score(protocol, train, *options):
        return cli("eval", protocol, untrained, "--train", train, "--val", val, *options)

    assert score("knn", train, "--k=1")["top1"] == 100
    assert score("knn", train, "--k=1", "--group_column=patient")["top1"] < 80
    for protocol in "linear", "finetune":
        options = "--epochs=1", "--workers=0", "--group_column=patient"
        found = score(protocol, train, *options)
        assert found == score(protocol, apart, *options) and found["train_images"] == 24
    sets = "--train", train, "--val", listed(scans, tmp_path / "other.csv", header="visit")
    errors = refusal(capsys, "eval", "knn", untrained, *sets, "--group_column=patient")
    assert "other.csv has no group column" in errors


def test_the_probes_folds_keep_a_patient_together(untrained, scans, tmp_path, capsys):
    patient = torch.from_numpy(PATIENT)
    folds = stratified_folds(patient % 2, patient, 4, seed=0)
    assert folds.view(-1, SCANS).diff().eq(0).all()
    assert (2 * folds + patient % 2).bincount().tolist() == [8] * 8

    train = listed(scans, tmp_path / "train.csv", range(14))
    val, best = listed(scans, tmp_path / "val.csv", [14, 15]), []
    for column in "", "patient":
        mocofast.evaluate(untrained, train, val, "linear", cached=True, group_column=column)
        best.append(max(map(float, re.findall(r": ([\d.]+)%", capsys.readouterr().err))))
    assert best[0] > 90 and best[1] < 75


def test_groups_that_are_the_classes_score_only_held_out_images(
    images, val_images, tmp_path, capsys
):
    keys = {"data.group_column": "folder", "train.stop_at_step": 1}
    outcome = mocofast.pretrain(tiny(images, run := tmp_path / "run", keys))
    assert outcome.knn_after is None and "two unrelated images" in outcome.verdict[0]
    words = "eval", "knn", run, "--train", images, "--val", val_images, "--workers=0"
    assert cli(*words) == cli(*words, "--group_column=")
    assert "unrelated training images" in refusal(capsys, *words, "--group_column", "1")


def test_one_image_of_each_class_listed_often_gives_no_figure(scans, tmp_path):
    (data := tmp_path / "list.csv").write_text("path,label\n" + "0-0.png,a\n1-0.png,b\n" * 8)
    keys = {"data.root": str(scans), "train.stop_at_step": 0}
    outcome = mocofast.pretrain(tiny(data, tmp_path / "run", keys))
    assert outcome.knn_after is None and "two unrelated images" in outcome.verdict[0]
    assert cli(*shlex.split(outcome.verdict[1])[1:])["rows"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "near-copies", "repeated"])
def test_labels_that_mean_nothing_seldom_get_a_verdict(scans, tmp_path, whole_sample, kind):
    files, outcomes = sorted(scans.iterdir()), []  # A patient's scans are neighbours.
    if kind == "plain":
        files = [tmp_path / f"{number}.png" for number in range(len(PATIENT))]
        for number, file in enumerate(files):
            Image.fromarray(picture(number, 32, 32)).save(file)
    files = [files[SCANS * patient] for patient in PATIENT] if kind == "repeated" else files
    for seed in range(40):
        flips = np.random.default_rng(seed).permutation(len(files) if kind == "plain" else PATIENTS)
        labels = (flips if kind == "plain" else flips[PATIENT]) % 2
        lines = (",".join(map(str, row)) for row in zip(files, labels, PATIENT, strict=True))
        (data := tmp_path / f"{seed}.csv").write_text("\n".join(["path,label,patient", *lines]))
        keys = {"train.seed": seed, "train.epochs": 1, "optim.lr": 0.02, "log.to": ()}
        keys |= {"data.group_column": "patient"} if kind == "near-copies" else {}
        outcomes.append(mocofast.pretrain(tiny(data, tmp_path / str(seed), keys)))
    assert sum("It helped" in outcome.verdict[0] for outcome in outcomes) <= 4
    assert np.mean([outcome.knn_after for outcome in outcomes]) < 55


def test_similar_passes_over_the_patient_and_embed_names_it(untrained, scans, tmp_path):
    options = untrained, "--data", listed(scans, tmp_path / "l.csv"), "--group_column=patient"
    for row in cli("similar", *options, "--rows=4", "--out", tmp_path / "s.png")["rows"]:
        patient, *others = (path.rpartition("-")[0] for path in row)
        assert len(others) == 7 and patient not in others
    cli("embed", *options, "--out", tmp_path / "f.npz")
    assert np.array_equal(np.load(tmp_path / "f.npz")["groups"], SCANS * PATIENT)
