import errno
import json
import pickle
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from builders import Cost, cut_set, heavy_tailed, spoken, write

import preflight
from preflight import Plan, Profile
from preflight.files import write_atomically
from preflight.integrations import advice_for
from preflight.samplers.matching import require_workload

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


def leaves(value):
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif value is not None:
        yield value.lower().replace("_", " ") if isinstance(value, str) else value


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.json")), ids=lambda path: path.name)
def test_files_of_every_released_version_open_whole(tmp_path, path):
    """Never regenerate these files: a new format version adds its own, and a migration for these."""
    kind = path.name.partition("-")[0]
    value = {"plan": Plan, "profile": Profile}[kind].from_file(path)
    value.to_file(tmp_path / path.name)
    old, new = (Counter(leaves(json.loads(file.read_text())[kind])) for file in (path, tmp_path / path.name))
    assert not old - new
    assert type(value).from_file(tmp_path / path.name) == value
    assert value._repr_html_()


@pytest.mark.parametrize("name", ["plan-v1.json", "profile-v1.json"])
def test_version_1_still_samples(name):
    plan = (
        Plan.from_file(RELEASED / name)
        if "plan" in name
        else preflight.plan(CORPUS, Profile.from_file(RELEASED / name))
    )
    assert sum(map(len, plan.sampler(CUTS))) > 50


def test_version_1_keeps_each_frameworks_advice():
    recipe, trainer = (Plan.from_file(RELEASED / f"plan-v1-{name}.json") for name in ("icefall", "trainer"))
    assert "transducer/train.py --world-size 2" in advice_for(recipe).paste()["flags"]
    assert recipe.profile.model.loaders.world_size == 2
    assert trainer.profile.setup.values["effective_batch_size"] == 16 and len(trainer.profile.remedies) > 2
    arguments = Plan.from_file(RELEASED / "plan-v1-trainer-fits.json").for_trainer().arguments
    assert (arguments["per_device_train_batch_size"], arguments["gradient_accumulation_steps"]) == (
        4,
        2,
    )  # as 0.1.0 gave


def test_a_version_1_profile_still_matches_its_model():
    profile = Plan.from_file(RELEASED / "plan-v1-gpu.json").profile
    require_workload(profile, preflight.load_workload("conformer-small"))
    with pytest.raises(preflight.ProfileMismatch):
        require_workload(profile, preflight.load_workload("conformer-small", options={"precision": "bf16"}))


def test_a_plan_is_pickled_without_its_corpus():
    copy = pickle.loads(pickle.dumps(PLAN))
    assert copy == PLAN and copy.corpus is None and PLAN.corpus is CORPUS


def test_the_wrong_file_is_named(tmp_path):
    path = tmp_path / "file.json"
    PLAN.to_file(path)
    with pytest.raises(preflight.InputError, match="a saved plan, not a preflight profile"):
        Profile.from_file(path)
    path.write_text(path.read_text().replace('"version": 2', '"version": 99'))
    with pytest.raises(preflight.InputError, match="version 99.*Upgrade"):
        Plan.from_file(path)
    path.write_text("[" * 100_000)
    with pytest.raises(preflight.InputError, match="damaged plan"):
        Plan.from_file(path)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_saving_over_a_file_keeps_who_may_read_it(tmp_path, mode):
    path = tmp_path / "plan.json"
    path.touch()
    path.chmod(mode)
    with write_atomically(path):
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {mode}
    PLAN.to_file(path)
    assert path.stat().st_mode & 0o777 == mode


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_full_disk_on_stdout_is_a_plain_error(tmp_path, options):
    manifest = write(tmp_path / "cuts.jsonl", spoken([2.0, 3.0]))
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "preflight", "scan", manifest, *options]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 2 and done.stderr.startswith("Error: cannot write") and done.stderr.count("\n") == 1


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
