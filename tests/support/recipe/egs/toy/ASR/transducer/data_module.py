from pathlib import Path

import torch
from lhotse import CutSet
from lhotse.dataset import (
    DynamicBucketingSampler,
    K2SpeechRecognitionDataset,
    SimpleCutSampler,
    WeightedSimpleCutSampler,
)
from lhotse.dataset.input_strategies import PrecomputedFeatures


class RandomFeatures(PrecomputedFeatures):
    def __call__(self, cuts):
        frames = torch.tensor([cut.num_frames for cut in cuts])
        return torch.randn(len(frames), int(frames.max()), 80), frames


class ToyAsrDataModule:
    def __init__(self, args):
        self.args = args

    @classmethod
    def add_arguments(cls, parser):
        parser.add_argument("--manifest-dir", type=Path, default=Path("data/fbank"))
        parser.add_argument("--max-duration", type=int, default=200)
        parser.add_argument("--num-buckets", type=int, default=5)
        parser.add_argument("--bucketing-sampler", type=int, default=1)
        parser.add_argument("--num-samples", type=int)

    def cuts(self, name):
        return CutSet.from_file(self.args.manifest_dir / f"{name}.jsonl.gz")

    def sampling_weights(self):
        return [float(line) for line in (self.args.manifest_dir / "weights.txt").read_text().split()]

    def train_dataloaders(self, cuts, sampler_state_dict=None):
        dataset = K2SpeechRecognitionDataset(input_strategy=RandomFeatures(), return_cuts=True)
        options = {"max_duration": self.args.max_duration, "shuffle": True}
        if self.args.num_samples:
            sampler = WeightedSimpleCutSampler(
                cuts.to_eager(), self.sampling_weights(), self.args.num_samples, **options
            )
        elif self.args.bucketing_sampler:
            sampler = DynamicBucketingSampler(cuts, num_buckets=self.args.num_buckets, **options)
        else:
            sampler = SimpleCutSampler(cuts, **options)
        if sampler_state_dict is not None:
            sampler.load_state_dict(sampler_state_dict)
        return torch.utils.data.DataLoader(dataset, sampler=sampler, batch_size=None)

    def valid_dataloaders(self, cuts):
        dataset = K2SpeechRecognitionDataset(input_strategy=RandomFeatures(), return_cuts=True)
        sampler = DynamicBucketingSampler(cuts, max_duration=self.args.max_duration, num_buckets=self.args.num_buckets)
        return torch.utils.data.DataLoader(dataset, sampler=sampler, batch_size=None)
