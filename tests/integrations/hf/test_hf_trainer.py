"""Real ``Trainer`` runs against the bounds that were predicted for them."""

import os
import random
import re
import socket
import subprocess
import sys
from dataclasses import replace

import hf_models as hf
import numpy as np
import pytest
import torch
from hf_models import transformers
from places import ROOT, SUPPORT

import preflight
import preflight.hf
from preflight.units import parse_bytes

datasets = pytest.importorskip("datasets")
PAIRS = hf.clips(48, 0.4, 3)


@pytest.fixture(scope="module")
def wav2vec2(tmp_path_factory):
    return hf.save_ctc(tmp_path_factory.mktemp("wav2vec2"), layerdrop=0.0)


@pytest.fixture(scope="module")
def rows(wav2vec2):
    return hf.prepared_rows(wav2vec2, PAIRS)


def assert_tight(peak, bound):
    print(f"peak {peak} is {peak / bound:.3f} of the bound")
    assert 0.9 * bound <= peak <= bound


@pytest.mark.parametrize(
    ("options", "effective"),
    [({}, None), ({"precision": "bf16", "gradient_checkpointing": True, "freeze_feature_encoder": True}, 40)],
)
def test_wav2vec2_trains_and_evaluates_just_under_the_bound(wav2vec2, rows, tmp_path, options, effective):
    workload = preflight.hf.workload(wav2vec2, **options)
    corpus = preflight.scan(hf.write_manifest(tmp_path / "cuts.jsonl", PAIRS), workload=workload)
    answer = preflight.run(
        corpus, replace(workload, effective_batch_size=effective), "cpu", "48MiB", dev=corpus
    ).for_trainer()
    model = hf.build_model(wav2vec2)
    if options:
        model.freeze_feature_encoder()
        assert answer.arguments["gradient_accumulation_steps"] > 1 and answer.effective_batch_size == 40
    # Nearly every clip is the longest, so that a short run meets the worst batch, with others waiting behind it.
    worst = [rows[0]] * 88 + rows[1:3]
    trainer = hf.make_trainer(wav2vec2, worst, worst, tmp_path, model, max_steps=2, **answer.arguments)
    training, evaluation, metrics = hf.peaks_of(trainer, "48MiB")
    assert metrics["eval_clips"] == 90
    assert_tight(training, answer.peak_bytes)
    print(f"evaluation is {evaluation / answer.eval_peak_bytes:.3f} of the bound")
    assert evaluation <= answer.eval_peak_bytes
    # In the middle of training, the batches of an update are alive during evaluation too.
    during = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 1}
    trainer = hf.make_trainer(wav2vec2, worst, worst, tmp_path, model, **during, **answer.arguments)
    assert_tight(hf.peaks_of(trainer, "48MiB")[0], max(answer.peak_bytes, answer.eval_peak_bytes))


def test_a_clip_that_cannot_fit_does_not_loosen_the_bound(wav2vec2, rows, tmp_path):
    workload = preflight.hf.workload(wav2vec2)
    corpus = preflight.scan(hf.write_manifest(tmp_path / "cuts.jsonl", [*PAIRS, (40.0, "a fox")]), workload=workload)
    plan = preflight.run(corpus, replace(workload, measure_remedies=False), "cpu", "32MiB")
    answer = plan.for_trainer()
    trainer = hf.make_trainer(wav2vec2, [rows[0]] * 20, rows[:1], tmp_path, max_steps=2, **answer.arguments)
    assert plan.dropped[0].kind == "cannot_fit"
    assert_tight(hf.peaks_of(trainer, "32MiB")[0], answer.peak_bytes)


def test_whisper_is_predicted_for_its_own_labels_in_training_and_for_448_in_evaluation(tmp_path):
    folder, pairs = hf.save_small_whisper(tmp_path / "whisper"), hf.clips(4, 2, 20, words_a_second=1)
    workload = preflight.hf.workload(folder)
    corpus = preflight.scan(hf.write_manifest(tmp_path / "cuts.jsonl", pairs), workload=workload)
    answer = preflight.run(corpus, replace(workload, measure_remedies=False), "cpu", "220MiB").for_trainer()
    rows, wordy = hf.prepared_rows(folder, pairs), hf.prepared_rows(folder, [(29.0, "a" + " a" * 442)])
    more = {"max_steps": 2, "generation_max_length": 8}
    trainer = hf.make_trainer(folder, rows[:1] * 12, wordy * 2, tmp_path, **more, **answer.arguments)
    training, evaluation, metrics = hf.peaks_of(trainer, "220MiB")
    assert metrics["eval_clips"] == 2 and answer.eval_keep.max_cut_tokens == 448
    assert_tight(training, answer.peak_bytes)
    assert_tight(evaluation, answer.eval_peak_bytes)


def test_a_live_trainer_trains_exactly_as_if_never_measured(wav2vec2, rows, tmp_path):
    def train(measure):
        transformers.set_seed(0)
        model = hf.build_model(wav2vec2)
        model.config.layerdrop = 0.3
        table = datasets.Dataset.from_list(rows[:12]).with_format("numpy")
        trainer = hf.make_trainer(wav2vec2, table, None, tmp_path, model, max_steps=2, per_device_train_batch_size=4)
        for _ in range(2):  # the second time, the Trainer has an optimizer with state
            before = dict(vars(trainer)), trainer.args.to_dict(), model.config.to_dict(), model.training
            generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
            if measure:
                plan = preflight.hf.run(trainer, "14MiB", progress=False)
                assert plan.profile.remedies[0].batch_size > plan.for_trainer().largest_batch_size
                assert not any(remedy.failure for remedy in plan.profile.remedies)
            assert before == (vars(trainer), trainer.args.to_dict(), model.config.to_dict(), model.training)
            assert generators == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
            assert all(tensor.requires_grad and tensor.grad is None for tensor in model.parameters())
            assert not any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
            trainer.train()
        return model.state_dict()

    measured = train(measure=True)
    if torch.__version__ < "2.1":
        pytest.skip("with torch 2.0 and transformers 4.46, two unmeasured runs often differ too")
    torch.testing.assert_close(measured, train(measure=False), rtol=0, atol=0)


def test_a_live_trainers_collator_and_loss_are_what_is_measured(wav2vec2, rows, tmp_path):
    class HungryTrainer(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **more):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **more)
            loss = loss + outputs.logits.repeat(1, 100, 1).square().mean()
            return (loss, outputs) if return_outputs else loss

    def make(**arguments):
        collator = hf.Collator(hf.processor_of(wav2vec2)[0], pad_to_multiple_of=4 * hf.RATE)
        return hf.make_trainer(wav2vec2, rows, rows[:4], tmp_path, kind=HungryTrainer, collator=collator, **arguments)

    answer = preflight.hf.run(make(per_device_train_batch_size=3), "120MiB", progress=False).for_trainer()
    assert answer.arguments["per_device_train_batch_size"] == 3 < answer.largest_batch_size
    assert_tight(hf.peaks_of(make(max_steps=2, **answer.arguments), "120MiB")[0], answer.peak_bytes)


def test_the_batch_sampler_trains_every_clip_in_fewer_steps(wav2vec2, rows, tmp_path):
    short = hf.prepared_rows(wav2vec2, [(0.1, "a"), (0.3, "aaaaaaaaaaaa")])
    table = datasets.Dataset.from_list([*short, *rows])

    def make(**arguments):
        return hf.make_trainer(wav2vec2, table, rows[:2], tmp_path, **arguments)

    plan = preflight.hf.run(make(per_device_train_batch_size=1), "32MiB", measure_remedies=False, progress=False)
    assert list(preflight.hf.filter_dataset(table, plan)["duration"]) == [seconds for seconds, _ in PAIRS]
    assert len(preflight.hf.filter_dataset([*short, *rows], plan, evaluation=True)) == 50
    plan.to_file(tmp_path / "plan.json")
    trainer = make(num_train_epochs=2, **plan.for_trainer().arguments)
    sampler = preflight.hf.use_batch_sampler(trainer, preflight.Plan.from_file(tmp_path / "plan.json"))
    peak = hf.peaks_of(trainer, "32MiB")[0]
    sizes = trainer.data_collator.sizes[: trainer.state.global_step]
    assert sum(sizes) == 2 * len(rows) and len(set(sizes)) > 1 and sampler.skipped_rows.tolist() == [0, 1]
    assert sampler.epoch == 1 and len(sizes) == 2 * len(sampler)
    assert len(sampler) < len(rows) / plan.for_trainer().largest_batch_size
    assert 0.8 * parse_bytes("32MiB") < peak <= plan.forecast.peak_bytes


def test_the_batch_sampler_resumes_where_it_stopped(wav2vec2, rows, tmp_path):
    plan = preflight.hf.run(hf.make_trainer(wav2vec2, rows, None, tmp_path), "24MiB", measure_remedies=False)

    def sizes(checkpoint=None):
        saving = {"save_strategy": "steps", "save_steps": 1, "num_train_epochs": 2}
        trainer = hf.make_trainer(wav2vec2, rows, None, tmp_path, **saving)
        steps = len(preflight.hf.use_batch_sampler(trainer, plan))
        trainer.train(checkpoint and str(tmp_path / f"checkpoint-{steps + 2}"))
        return trainer.data_collator.sizes[steps + 2 if checkpoint is None else 0 :]

    assert sizes() == sizes(checkpoint=True) != []


TWO_RANKS = """
import sys, hf_models as hf, preflight.hf
folder, out = sys.argv[1:]
rows = hf.prepared_rows(folder, hf.clips(21, 0.4, 2))
arguments = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "ddp_backend": "gloo"}
trainer = hf.make_trainer(folder, rows, None, out, **arguments)
plan = preflight.hf.run(trainer, "16MiB", measure_remedies=False, progress=False)
preflight.hf.use_batch_sampler(trainer, plan)
trainer.data_collator.sizes.clear()
trainer.train()
with open(f"{out}/rank{trainer.args.process_index}", "w") as file:
    sizes = trainer.data_collator.sizes
    print(plan.budget.world_size, plan.for_trainer().effective_batch_size, len(sizes), sum(sizes), file=file)
"""


@pytest.mark.skipif(not hasattr(torch.cpu, "device_count"), reason="accelerate needs a newer torch for CPU ranks")
def test_two_ranks_plan_together_and_share_the_clips(wav2vec2, tmp_path):
    (tmp_path / "train.py").write_text(TWO_RANKS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    paths = os.pathsep.join([str(SUPPORT), os.environ.get("PYTHONPATH", "")])
    subprocess.run(
        [*launch, tmp_path / "train.py", wav2vec2, tmp_path],
        check=True,
        timeout=300,
        env=os.environ | {"PYTHONPATH": paths},
    )
    first, second = (list(map(int, (tmp_path / f"rank{rank}").read_text().split())) for rank in range(2))
    assert first[:2] == [2, 4] and first[:3] == second[:3] and first[3] + second[3] == 21


def test_batch_rebalance_is_turned_off(wav2vec2, rows, tmp_path):
    if not hasattr(transformers.trainer_pt_utils, "BatchRebalanceSampler"):
        pytest.skip("this transformers cannot change the batch size by itself")
    trainer = hf.make_trainer(wav2vec2, rows[1:4], None, tmp_path, train_sampling_strategy="batch_rebalance")
    trainer.processing_class = None
    plan = preflight.hf.run(trainer, "32MiB", effective_batch_size=1, progress=False)
    assert plan.for_trainer().arguments["train_sampling_strategy"] == "random"


def test_what_cannot_be_measured_is_refused(wav2vec2, rows, tmp_path):
    with pytest.raises(preflight.InputError, match="Expected a transformers.Trainer"):
        preflight.hf.run(rows)
    with pytest.raises(preflight.InputError, match="no train_dataset"):
        preflight.hf.run(hf.make_trainer(wav2vec2, None, None, tmp_path))
    trainer = hf.make_trainer(wav2vec2, rows, None, tmp_path)
    trainer.args._n_gpu = 2
    with pytest.raises(preflight.InputError, match="DataParallel"):
        preflight.hf.run(trainer)


def test_the_code_in_the_docs_runs(wav2vec2, rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs" / "trainer.md").read_text()
    extractor, table = hf.processor_of(wav2vec2)[0], datasets.Dataset.from_list(rows[1:13])
    names = {"model": hf.build_model(wav2vec2), "feature_extractor": extractor, "collator": hf.Collator(extractor)}
    names |= {"train_dataset": table, "eval_dataset": table.select(range(4))}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    for block in blocks:
        exec(block, names)
    assert len(blocks) >= 3 and names["trainer"].state.global_step > 0 and len(names["loader"]) > 0
