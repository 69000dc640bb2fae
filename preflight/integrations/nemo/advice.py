"""What to do with a plan for a NeMo model."""

from preflight.integrations.nemo import export
from preflight.report.advice import Advice
from preflight.report.recommendation import Option, Step

DEFAULT_PATH = "buckets.yaml"


class NemoAdvice(Advice):
    noun = "utterance"
    draws_prices = False

    @property
    def reads_cuts(self) -> bool:
        return False

    def options(self) -> list[Option]:
        callback = Step("Before trainer.fit, add:", _CALLBACK, "callback")
        summary = "To have the batches planned at each start, with no file, use preflight's Lightning callback."
        return [
            Option("nemo", "NeMo's buckets", self._merging(), self.plan.forecast),
            Option("callback", "preflight's callback", (callback,), self.plan.forecast, summary),
        ]

    def notes(self) -> list[str]:
        return [*export.caveats(self.plan), *super().notes()]

    def price_sentence(self) -> None:
        return None

    def paste(self) -> dict[str, str]:
        return {"nemo": export.nemo_yaml(self.plan), "callback": _CALLBACK}

    def _merging(self) -> tuple[Step, ...]:
        if not self.invocation:
            code = f"buckets = plan.for_nemo()\n{_MERGE}"
            return (Step("In your training script, before it builds the Trainer:", code),)
        path = self.invocation.value("--save-nemo")
        code = f"buckets = OmegaConf.load({path or DEFAULT_PATH!r})\n{_MERGE}"
        merge = Step("In your training script, before it builds the Trainer:", code)
        if path:
            return (merge,)
        return Step("Save the settings:", self.invocation.changed({"--save-nemo": DEFAULT_PATH}), language="sh"), merge


_MERGE = "cfg = OmegaConf.merge(OmegaConf.to_container(cfg), buckets)"  # Hydra's own cfg takes no new keys
_CALLBACK = "import preflight.lightning\ntrainer.callbacks.append(preflight.lightning.Preflight())"
