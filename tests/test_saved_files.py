import errno
import json
import random
from pathlib import Path

import pytest
from builders import Cost, cut_set, heavy_tailed, spoken

import preflight
from preflight import Plan, Profile

CUTS = cut_set(spoken(heavy_tailed(60)))
CORPUS = preflight.scan(CUTS)
PLAN = preflight.plan(CORPUS, Cost().profile(), "40MiB", dev=CORPUS)
RELEASED = Path(__file__).parent / "saved"


@pytest.mark.parametrize("value", [PLAN, PLAN.profile], ids=["plan", "profile"])
def test_round_trip_also_after_an_editor_saved_it(tmp_path, value):
    path = tmp_path / "mon fichier é.json"
    value.to_file(path)
    assert type(value).from_file(path) == value
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert type(value).from_file(path) == value


@pytest.mark.parametrize(("name", "kind"), [("plan-v1.json", Plan), ("profile-v1.json", Profile)])
def test_files_of_every_released_version_open_whole(tmp_path, name, kind):
    """Never regenerate these files: a new format version adds its own, and a migration for these."""

    def contains(new, old):
        if isinstance(old, dict):
            return all(key in new and contains(new[key], value) for key, value in old.items())
        return len(new) == len(old) and all(map(contains, new, old)) if isinstance(old, list) else new == old

    value = kind.from_file(RELEASED / name)
    value.to_file(tmp_path / name)
    assert contains(json.loads((tmp_path / name).read_text()), json.loads((RELEASED / name).read_text()))
    plan = value if kind is Plan else preflight.plan(CORPUS, value)
    assert sum(map(len, plan.sampler(CUTS))) > 50


def test_the_wrong_file_is_named(tmp_path):
    path = tmp_path / "file.json"
    PLAN.to_file(path)
    with pytest.raises(preflight.InputError, match="a saved plan, not a preflight profile"):
        Profile.from_file(path)
    path.write_text(path.read_text().replace('"version": 1', '"version": 99'))
    with pytest.raises(preflight.InputError, match="version 99.*Upgrade"):
        Plan.from_file(path)
    path.write_text("[" * 100_000)
    with pytest.raises(preflight.InputError, match="damaged plan"):
        Plan.from_file(path)


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "plan.json").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(preflight.InputError, match="No space left"):
        PLAN.to_file(tmp_path / "plan.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_buckets_edited_to_be_larger_are_sized_back(tmp_path):
    PLAN.to_file(tmp_path / "plan.json")
    document = json.loads((tmp_path / "plan.json").read_text())
    document["plan"]["buckets"][0]["batch_size"] *= 100
    (tmp_path / "plan.json").write_text(json.dumps(document))
    assert Plan.from_file(tmp_path / "plan.json").sampler(CUTS).placement.sizes == PLAN.sampler(CUTS).placement.sizes


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [PLAN, PLAN.profile], ids=["plan", "profile"])
def test_fuzzed_files_work_or_are_refused(tmp_path, value):
    path, generator, outcomes = tmp_path / "file.json", random.Random(0), set()
    value.to_file(path)
    text = path.read_text()
    for _ in range(300):
        parent = document = json.loads(text)
        while True:
            key = generator.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not parent[key] or not isinstance(parent[key], dict | list) or generator.random() < 0.1:
                break
            parent = parent[key]
        parent[key] = generator.choice([None, -1, 0, 1e-300, 1e300, 10**40, 7, 0.5, "x", [], {}, True])
        path.write_text(json.dumps(document))
        try:
            loaded = type(value).from_file(path)
            list((loaded if value is PLAN else preflight.plan(CORPUS, loaded)).sampler(CUTS))
            outcomes.add("worked")
        except preflight.PreflightError:
            outcomes.add("refused")
    assert outcomes == {"worked", "refused"}
