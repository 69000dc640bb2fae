"""1,000 training steps under a confirmed plan, at caps of 16 and 40 GiB. Needs a GPU of 40 GiB."""

from checks.gpu import _runs


def plan_and_train(arguments, model, gibibytes):
    plan = _runs.in_fresh_process(_runs.make_plan, arguments, model, _runs.card_bytes(arguments, model, gibibytes))
    if "error" in plan:
        return plan
    return plan | _runs.in_fresh_process(_runs.train_under, arguments, model, plan["path"], arguments.steps or 1000)


def check(arguments):
    return {
        f"{model[0]} {size} GiB": plan_and_train(arguments, model, size)
        for model in _runs.models(arguments, "conformer-small")
        for size in (16, 40)
    }
