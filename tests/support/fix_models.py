"""CTC models saved to a folder, for aligning without a network."""

import json
import string


def save_random_model(folder, blank_bias=0.0, **sizes):
    """A seeded wav2vec2 with untrained weights; as large as wav2vec2-base unless ``sizes`` say otherwise."""
    import torch
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    torch.manual_seed(0)
    model = Wav2Vec2ForCTC(Wav2Vec2Config(vocab_size=len(tokens), **sizes))
    model.lm_head.bias.data[0] = blank_bias
    return save_model(folder, model, tokens)


def save_model(folder, model, tokens):
    from transformers import Wav2Vec2CTCTokenizer, Wav2Vec2FeatureExtractor

    model.save_pretrained(folder)
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return str(folder)
