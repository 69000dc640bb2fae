"""These tests run on any CUDA device, real or paper (tests/paper_gpu), and skip where there is none.

The allocator is a setting of the whole process, so each test makes a process of its own.
"""

import multiprocessing
import os
import traceback

import pytest

from preflight.memory.allocator import VARIABLES


def _call(function, arguments, variables, pipe):
    os.environ.update(variables)
    try:
        import torch

        settings = variables.get(VARIABLES[0])
        if settings is not None:  # torch read the variable when it was imported
            setter = getattr(torch._C, "_accelerator_setAllocatorSettings", None)
            (setter or torch.cuda.memory._set_allocator_settings)(settings)
        pipe.send((function(*arguments), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


@pytest.fixture(scope="session")
def processes():
    """``processes((function, *arguments, variables), ...)`` runs the calls side by side, and returns their results."""
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device; tests/paper_gpu/setup.sh makes an emulated one")
    for name in VARIABLES:
        os.environ.pop(name, None)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "lhotse", "preflight.probing.stages"])

    def run(*calls):
        started = []
        for function, *arguments, variables in calls:
            ours, theirs = context.Pipe(duplex=False)
            started.append((context.Process(target=_call, args=(function, arguments, variables, theirs)), ours))
            started[-1][0].start()
            theirs.close()
        try:
            results = []
            for _, pipe in started:
                result, failure = pipe.recv()
                assert failure is None, failure
                results.append(result)
            return results
        finally:
            for process, _ in started:
                process.kill()
                process.join()

    return run


@pytest.fixture(scope="session")
def fresh(processes):
    """``fresh(function, *arguments, VARIABLE=value)`` in a process that has not started CUDA."""
    return lambda function, *arguments, **variables: processes((function, *arguments, variables))[0]


@pytest.fixture(scope="session")
def paper(processes):
    import torch

    if "Paper GPU" not in torch.cuda.get_device_name():
        pytest.skip("only the paper GPU can be given another driver or size")
