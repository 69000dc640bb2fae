import shutil
import sys

import pytest
from builders import cut_dict, heavy_tailed, indexed, sentence, spoken, write
from places import SUPPORT


@pytest.fixture
def recipe(tmp_path, bpe_model, monkeypatch):
    """A copy of the miniature recipe, with its data where its defaults point."""
    home = tmp_path / "my recipes"
    shutil.copytree(SUPPORT / "recipe/egs/toy/ASR", home)
    for folder in ("data/lang", "data/fbank"):
        (home / folder).mkdir(parents=True)
    shutil.copy(bpe_model, home / "data/lang/bpe.model")
    odd = [cut_dict("lecture", 400.0, sentence(3000)), cut_dict("crammed", 1.0, sentence(150))]
    for name, cuts in (
        ("train", spoken(heavy_tailed(600, longest=19)) + odd),
        ("dev", spoken(heavy_tailed(40, 1, 15))),
    ):
        for cut in cuts:
            cut["features"] |= {"recording_id": cut["id"], "channels": 0}
        indexed(write(home / f"data/fbank/{name}.jsonl.gz", cuts))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("toy_model", "data_module"):
        sys.modules.pop(name, None)
    return home / "transducer"
