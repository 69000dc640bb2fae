"""The CUDA paths that need a real GPU, and so are not in tests/cuda: a kernel's index ceiling, and NCCL."""

import tempfile

import torch
import torch.distributed as dist

import preflight
from checks.gpu import _runs
from preflight.probing import ranks
from preflight.probing.conformer import ConformerTrainer


def finds_index_ceiling(corpus):
    """Reflection padding indexes with 32 bits."""

    def step(shape):
        audio = torch.empty(shape.cuts, 1, int(shape.seconds * 2**20), dtype=torch.uint8, device="cuda")
        torch.nn.functional.pad(audio.view(-1, 1, 1, audio.shape[-1]), (1, 1, 0, 0), mode="reflect")

    plan = preflight.run(corpus, preflight.Workload(step), "cuda:0", "10GiB", progress=False)
    largest = max(shape.cuts * shape.seconds for shape in plan.corners)
    return {"confirmed": plan.confirmed, "largest": largest, "steps": plan.profile.steps, "notes": plan.profile.notes}


def works_under_nccl(corpus):
    """One card allows a group of one rank only, so this measures that group's memory and not a larger one's."""
    before = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    backend = "gloo" if _runs.is_emulated() else "nccl"
    dist.init_process_group(backend, f"file://{tempfile.mkdtemp()}/store", world_size=1, rank=0)
    trainer = ConformerTrainer("conformer-tiny", "cuda:0")
    model = torch.nn.parallel.DistributedDataParallel(trainer.model, find_unused_parameters=True)

    def step(shape):
        model(*trainer.made_up_batch(shape)).backward()
        trainer.optimizer.step()
        trainer.optimizer.zero_grad()

    workload = preflight.Workload(step, limits=trainer.workload().limits, state=[model, trainer.optimizer])
    plan = preflight.run(corpus, workload, "cuda:0", "3GiB", progress=False)
    step(preflight.Shape(2, 3.0, 10))
    gathered = [None]
    dist.all_gather_object(gathered, ranks.world_size())
    taken = before - torch.cuda.mem_get_info()[0] - torch.cuda.memory_reserved()
    dist.destroy_process_group()
    assert plan.profile.model.buckets_measured
    return {"backend": backend, "confirmed": plan.confirmed, "outside_allocator_mib": taken >> 20}


def check(arguments):
    corpus = preflight.scan(arguments.manifest)
    results = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
    for guard in (finds_index_ceiling, works_under_nccl):
        try:
            results[guard.__name__] = guard(corpus)
        except Exception as error:
            results[guard.__name__] = {"error": repr(error)[:600]}
    return results
