import os

import pytest
from hypothesis import HealthCheck, settings
from places import ROOT, SHARED, SUPPORT

DAY = 86_400

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the models are tiny, and several tests start processes
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > DAY:  # the Hub's client overflows on a wait of many weeks
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(DAY)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), str(SUPPORT), os.environ.get("PYTHONPATH")]))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the folder of real manifests and traces, ../shared, is absent")
    return SHARED


@pytest.fixture(scope="session")
def bpe_model(tmp_path_factory):
    """A SentencePiece model in icefall's layout, trained on the words that the builders write."""
    import sentencepiece
    from builders import sentence

    prefix = tmp_path_factory.mktemp("lang") / "bpe"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(sentence(200, start) for start in range(300)),
        model_prefix=str(prefix),
        vocab_size=60,
        user_defined_symbols=["<blk>", "<sos/eos>"],
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    return f"{prefix}.model"


@pytest.fixture
def cli():
    """Runs the command in this process, and returns click's result with ``words``: its output on one line."""
    from click.testing import CliRunner

    from preflight.cli import main

    def run(*arguments, **options):
        result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False, **options)
        result.words = " ".join(result.output.split())
        return result

    return run
