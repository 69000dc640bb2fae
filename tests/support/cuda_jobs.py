"""A small model whose memory is like wav2vec2's: a few very large tensors, then many small ones."""

import torch
from builders import cut_set, heavy_tailed, shape_of, spoken

import preflight

GiB = 1 << 30
MEMORY = 4 * GiB
OFF = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}


def cuts():
    return cut_set(spoken(heavy_tailed(2500, longest=40)))


class Job:
    def __init__(self):
        layers = [torch.nn.Conv1d(1, 256, 10, 5), torch.nn.GELU()]
        for _ in range(5):
            layers += [torch.nn.Conv1d(256, 256, 3, 2), torch.nn.GELU()]
        for _ in range(4):
            layers += [torch.nn.Conv1d(256, 2048, 1), torch.nn.GELU(), torch.nn.Conv1d(2048, 256, 1)]
        self.model = torch.nn.Sequential(*layers).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.workload = preflight.Workload(self.step, state=[self.model, self.optimizer])

    def step(self, shape):
        self.model(torch.randn(shape.cuts, 1, round(shape.seconds * 16000), device="cuda")).mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


def make_plan(path):
    preflight.run(cuts(), Job().workload, "cuda:0", MEMORY, progress=False).to_file(path)
    return preflight.Plan.from_file(path)


def train(path, steps=120):
    """Raises on an OOM. Returns the batch sizes, and the highest share of the allocator's memory that was used."""
    from preflight.probing.prober import open_meter

    job, plan = Job(), preflight.Plan.from_file(path)
    sampler = plan.sampler(cuts())
    with open_meter("cuda:0", MEMORY).capped():
        for batch, _ in zip(sampler, range(steps)):
            job.step(shape_of(batch))
    return sampler.placement.sizes, torch.cuda.max_memory_allocated() / (MEMORY - plan.profile.device.context_bytes)


def is_expandable():
    """By what the allocator does, not by what it was told."""
    with torch.cuda.stream(torch.cuda.Stream()):
        held = torch.empty(64 << 20, dtype=torch.uint8, device="cuda")
    segments = torch.cuda.memory_snapshot()
    return next(s["is_expandable"] for s in segments if 0 <= held.data_ptr() - s["address"] < s["total_size"])
