import random

import pytest
from builders import WORDS

from preflight.corpus import word_table
from preflight.corpus.tokenizers import as_tokenizer

ODD = ["", "a\0", "a", "é", "你好", "தமிழ்", "quickbro", "quickbrow", "quickbrownfoxes", "quickbrownfoxesa", "x\ty"]


@pytest.mark.parametrize("slot_bits", [2, 18])
def test_blocks_get_the_pieces_that_sentencepiece_gives(bpe_model, monkeypatch, slot_bits):
    monkeypatch.setattr(word_table, "SLOT_BITS", slot_bits)
    tokenizer, draw = as_tokenizer(bpe_model), random.Random(0)
    for count in (300, 0, 1, 300):
        texts = [" ".join(draw.choices(WORDS + ODD, k=draw.randrange(9))) for _ in range(count)]
        ids, counts = tokenizer.encode_all(texts)
        expected = [tokenizer.processor.encode(text) for text in texts]
        assert counts.tolist() == list(map(len, expected)) and ids.tolist() == sum(expected, [])
    assert tokenizer._table.encode_all(texts) is not None
