"""Plans, trains for an epoch and checkpoints; or resumes. Run by test_distributed.py under torchrun."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from lhotse import CutSet

import preflight

folder, resuming = Path(sys.argv[1]), len(sys.argv) > 2
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(80, 256), torch.nn.Tanh()))
optimizer = torch.optim.Adam(model.parameters())
ballast = torch.zeros(rank << 20)  # 4 MiB that only rank 1 holds


def step(shape):
    ballast.view(-1)
    loss = model(torch.ones(shape.cuts, round(shape.seconds * 100), 80) * shape.seconds).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def counted(cut):
    counted.calls += 1
    return True


counted.calls = 0
cuts = CutSet.from_file(folder / "cuts.jsonl").shuffle().filter(counted)
if resuming:
    plan = preflight.Plan.from_file(folder / "plan.json")
else:
    plan = preflight.run(cuts, preflight.Workload(step, state=[model, optimizer]), "cpu", "32MiB")
    assert (counted.calls > 301) == (rank == 0)  # the other rank looks at the first cuts only
sampler = plan.sampler(cuts)
if resuming:
    checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True)
    for name, part in {"model": model, "optimizer": optimizer, "sampler": sampler}.items():
        part.load_state_dict(checkpoint[name])

steps = []
for batch in sampler:
    steps.append([step(preflight.Shape(len(batch), max(cut.duration for cut in batch))), *batch.ids])
    if rank == 0 and len(steps) == 3 and not resuming:
        parts = {"model": model, "optimizer": optimizer, "sampler": sampler}
        torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "checkpoint.pt")
        plan.to_file(folder / "plan.json")
(folder / f"{'resumed' if resuming else 'first'}-{rank}.json").write_text(json.dumps(steps))
dist.destroy_process_group()
