"""How full each allocator can run: training at rising fill, each run in a fresh process under a 24 GiB cap."""

from checks.gpu import _runs

FILLS = {"default": (0.6, 0.7, 0.8, 0.9), "expandable_segments": (0.91, 0.93, 0.95, 0.97, 0.99)}


def check(arguments):
    results = {}
    for model in _runs.models(arguments, "conformer-small"):
        plan = _runs.in_fresh_process(_runs.make_plan, arguments, model, _runs.card_bytes(arguments, model, 24))
        results[model[0]] = runs = {"plan": plan}
        if "error" in plan:
            continue
        for allocator, fills in FILLS.items():
            for fill in fills:
                runs[f"{allocator} {fill}"] = _runs.in_fresh_process(
                    _runs.train_under, arguments, model, plan["path"], arguments.steps or 200, fill, allocator=allocator
                )
    return results
