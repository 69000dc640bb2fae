"""``hf:`` models: limits and token counts, against what the models and tokenizers really do."""

import random

import hf_models as hf
import pytest
import torch
import yaml
from hf_models import transformers
from places import ROOT

import preflight
from preflight import InputError, Shape
from preflight.corpus.tokenizers import as_tokenizer, tokenizer_for
from preflight.models import load_workload

FAMILIES = [("Wav2Vec2", {}), ("Hubert", {}), ("WavLM", {}), ("Wav2Vec2Bert", {"add_adapter": True})]
TEXTS = ["", "hello  world ", " a <unk> b|c | d", "Mixed CASE, ñandú 你好", "<s>all</s> good\tbooks"]


@pytest.fixture(scope="module")
def wav2vec2(tmp_path_factory):
    return hf.save_ctc(tmp_path_factory.mktemp("wav2vec2"))


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return hf.save_small_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.mark.parametrize(("family", "settings"), FAMILIES)
def test_the_frame_rule_is_where_the_real_loss_turns_infinite(tmp_path, family, settings):
    workload = load_workload(f"hf:{hf.save_ctc(tmp_path, family, **settings)}")
    architecture, generator = workload.parts.architecture, random.Random(0)
    model = architecture.model.eval()
    for samples in [generator.randrange(4000, 30_000) for _ in range(6)]:
        seconds = samples / hf.RATE
        inputs = {key: torch.tensor(row)[None] for key, row in architecture.features(seconds).items()}
        frames = int(workload.limits.frames.frames(seconds))
        for labels in ([7, 7, *architecture.labels(frames - 3)], [7, 7, *architecture.labels(frames - 2)]):
            finite = bool(model(**inputs, labels=torch.tensor([labels])).loss.isfinite())
            assert workload.limits.frames.allows(seconds, len(labels), 1) == finite == (len(labels) < frames)
    workload.train_step(Shape(2, workload.limits.min_cut_seconds, 1))
    workload.eval_step(Shape(2, 1.0, 5))


def test_time_masking_sets_the_shortest_clip_of_training_only(wav2vec2, tmp_path):
    workload = load_workload(f"hf:{wav2vec2}")
    assert (workload.limits.min_cut_seconds, workload.limits.min_eval_seconds) == (0.205, 0.025)
    with pytest.raises(ValueError, match="mask_length"):
        workload.train_step(Shape(1, 3279 / hf.RATE, 1))
    assert load_workload(f"hf:{hf.save_ctc(tmp_path, mask_time_prob=0.0)}").limits.min_cut_seconds == 0.025


def test_whisper_takes_448_labels_with_its_prefix_and_30_seconds(whisper, tmp_path, cli):
    pairs = [(29.0, "a" + " a" * 442), (29.0, "a" + " a" * 443), (30.0, "a b c " * 20), (30.01, "a b c " * 20)]
    assert [len(hf.processor_of(whisper)[1](text).input_ids) for _, text in pairs[:2]] == [448, 449]
    result = cli("scan", hf.write_manifest(tmp_path / "cuts.jsonl", pairs), "--model", f"hf:{whisper}")
    assert "more than the 448 tokens that the model takes. clip-1 " in result.words
    assert "1 cut: longer than the 30.0 s that the model takes. clip-3 " in result.words
    workload = load_workload(f"hf:{whisper}")
    workload.eval_step(Shape(1, 30.0, 448))
    with pytest.raises(ValueError, match="448"):
        workload.eval_step(Shape(1, 30.0, 449))


@pytest.mark.parametrize("name", ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"])
def test_a_name_a_folder_and_an_object_count_as_the_real_tokenizer(name):
    folder = hf.hub_folder(name)
    real = hf.processor_of(folder)[1]
    counters = [as_tokenizer(source) for source in (name, folder, real)]
    for counter in counters:
        assert [list(counter.encode(text)) for text in TEXTS] == [real(text).input_ids for text in TEXTS]
        assert counter.unit.fingerprint == counters[0].unit.fingerprint
        assert tokenizer_for(counter.unit, None, "The plan").unit.fingerprint == counter.unit.fingerprint
    assert counters[0].unit.path == name


def test_a_ctc_vocabulary_counts_as_the_real_tokenizer_on_random_text(wav2vec2):
    real, generator = hf.processor_of(wav2vec2)[1], random.Random(0)
    pieces = ["a", "b", "bb", " ", "  ", "|", "<unk>", "<s>", "É", "'"]
    texts = ["".join(generator.choices(pieces, k=generator.randrange(12))) for _ in range(300)]
    for source in (wav2vec2, f"{wav2vec2}/vocab.json"):
        counter = as_tokenizer(source)
        assert [list(counter.encode(text)) for text in texts] == [real(text).input_ids for text in texts]
        assert counter.vocabulary_size == len(real)


def test_text_in_the_wrong_case_is_a_finding(wav2vec2, tmp_path):
    corpus = preflight.scan(hf.write_manifest(tmp_path / "cuts.jsonl", [(2.0, "HELLO THERE")]), tokenizer=wav2vec2)
    assert [found.kind for found in corpus.findings] == ["unknown_pieces"]


def test_options_change_the_model_and_its_memory(wav2vec2, tmp_path):
    corpus = preflight.scan(hf.write_manifest(tmp_path / "cuts.jsonl", [(1.0, "a fox")] * 4), tokenizer=wav2vec2)

    def measured(**options):
        profile = preflight.calibrate(load_workload(f"hf:{wav2vec2}", options=options), corpus, "cpu", "64MiB")
        return profile.model, profile.train.mean_bytes(4, 1.0, 5)

    plain, peak = measured()
    changes = [{"precision": "bf16"}, {"gradient_checkpointing": True}, {"freeze_feature_encoder": True}]
    others = [measured(**options) for options in changes]
    assert all(other_peak < 0.95 * peak for _, other_peak in others)
    assert len({plain.fingerprint, *(model.fingerprint for model, _ in others)}) == 4
    assert measured(optimizer="adafactor")[0].optimizer_bytes < plain.optimizer_bytes / 2
    assert measured(vocabulary=1032)[0].parameters == plain.parameters + 1000 * 33


def test_a_model_without_a_tokenizer_counts_characters(tmp_path):
    hf.save_ctc(tmp_path)
    for file in tmp_path.iterdir():
        if file.name not in ("config.json", "preprocessor_config.json"):
            file.unlink()
    assert load_workload(f"hf:{tmp_path}").tokenizer.unit.name == "characters"


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("precision=int8", "precision is 'int8', expected one of fp32, fp16, bf16"),
        ("optimizer=adam", "optimizer is 'adam', expected one that the Trainer names: "),
        ("optimizer=lomo", "updates weights during the backward pass"),
        ("optimizer=grokadamw", "The Trainer cannot make the optimizer grokadamw: "),
        ("freeze_encoder=true", "has no freeze_encoder. Leave that option out. It has freeze_feature_encoder."),
        ("gradient_checkpointing=maybe", "expected true or false"),
        ("vocabulary=many", "expected a whole number"),
        ("beams=2", "is a CTC model"),
        ("layers=2", "are: precision, gradient_checkpointing, optimizer,"),
    ],
)
def test_bad_options_are_named(wav2vec2, tmp_path, cli, option, message):
    manifest = hf.write_manifest(tmp_path / "cuts.jsonl", [(1.0, "a")])
    result = cli("scan", manifest, "--model", f"hf:{wav2vec2}", "--option", option)
    assert result.exit_code == 2 and message in result.words


def test_bad_folders_are_named(tmp_path):
    with pytest.raises(InputError, match="no such folder"):
        load_workload(f"hf:{tmp_path}/missing")
    with pytest.raises(InputError, match="cannot read its configuration and feature extractor"):
        load_workload(f"hf:{tmp_path}")
    with pytest.raises(InputError, match="holds no Hugging Face tokenizer"):
        as_tokenizer(tmp_path)
    transformers.BertConfig().save_pretrained(tmp_path)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="a bert model, neither CTC nor"):
        load_workload(f"hf:{tmp_path}")


@pytest.mark.parametrize("name", ["whisper-small", "xlsr-300m", "hubert-large", "wav2vec2-base"])
def test_the_ready_configs_load(name, wav2vec2, whisper, tmp_path, cli):
    config = ROOT / "configs" / f"{name}.yaml"
    assert yaml.safe_load(config.read_text())["model"].startswith("hf:")
    manifest = hf.write_manifest(tmp_path / "cuts.jsonl", [(1.0, "a fox")])
    result = cli("scan", manifest, "--config", config, "--model", f"hf:{whisper if 'whisper' in name else wav2vec2}")
    assert result.exit_code == 0 and "tokens are labels of" in result.words
