"""How full each allocator can run: training at rising fill, each run in a fresh process under an 8 GiB cap."""

from concurrent.futures import ThreadPoolExecutor

from checks.gpu import _runs

FILLS = {"default": (0.75, 0.8, 0.85, 0.9, 0.95), "expandable_segments": (0.92, 0.96, 1.0)}


def check(arguments):
    results = {}
    for model in _runs.models(arguments, "conformer-small"):
        plan = _runs.in_fresh_process(_runs.make_plan, arguments, model, _runs.card_bytes(arguments, model, 8))
        results[model[0]] = runs = {"plan": plan}
        if "error" in plan:
            continue
        with ThreadPoolExecutor(8) as pool:
            started = {
                f"{allocator} {fill}": pool.submit(
                    _runs.in_fresh_process,
                    *(_runs.train_under, arguments, model, plan["path"], arguments.steps or 200, fill),
                    allocator=allocator,
                )
                for allocator, fills in FILLS.items()
                for fill in fills
            }
        runs.update({name: future.result() for name, future in started.items()})
    return results
