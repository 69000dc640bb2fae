"""benchmarks/batches.py on the GPU, under a 16 GiB cap. It times steps, so it needs the card to itself."""

import tempfile

from benchmarks import batches, corpora
from checks.gpu import _runs


def check(arguments):
    manifest = corpora.cached(
        tempfile.mkdtemp(), 2000 if arguments.device == "cpu" or _runs.is_emulated() else 200_000, seed=1
    )
    return {
        model[0]: _runs.in_fresh_process(
            batches.compare,
            *(manifest, model[0], arguments.device, _runs.card_bytes(arguments, model, 16), arguments.steps or 60),
            *(arguments.tokenizer, model[1], arguments.seconds),
        )
        for model in _runs.models(arguments, "conformer-small")
    }
