"""preflight and its peers side by side, as whole processes. Prints the speed table of docs/benchmarks.md.

    python -m benchmarks.speed [--quantiles corpus_quantiles.json] [--write docs/benchmarks.md] [ROW...]

Corpora are generated once into --cache. preflight's times are the best of three runs, a peer's those of one. CPU time,
of a process and its workers together, is given beside the time on the clock.
Memory is the peak proportional set size of the process and its workers together. Linux only.
"""

import argparse
import compileall
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import preflight
from benchmarks import corpora
from preflight.memory.curve import Measurement
from preflight.memory.fitting import fit_curve
from preflight.memory.profile import Device, Model

BIN = Path(sys.executable).parent
PREFLIGHT = sys.executable, "-m", "preflight"
PESSIMISTIC = """
import sys, lhotse
from lhotse.dataset import DynamicBucketingSampler, find_pessimistic_batches
cuts = lhotse.load_manifest_lazy(sys.argv[1])
find_pessimistic_batches(DynamicBucketingSampler(cuts, max_duration=600, num_buckets=30, shuffle=True, drop_last=True))
"""


class Time(NamedTuple):
    clock: float
    cpu: float

    def __str__(self):
        return f"{self.clock:.2f} s (CPU {self.cpu:.2f} s)"

    def times(self, other):
        return f"{self.clock / other.clock:.1f}× (CPU {self.cpu / other.cpu:.1f}×)"


def seconds(*command, runs=3, cores=None):
    def now():
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return np.array([time.perf_counter(), used.ru_utime + used.ru_stime])

    times = []
    for _ in range(runs):
        start = now()
        pin = None if cores is None else lambda: os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
        subprocess.run([*map(str, command)], check=True, capture_output=True, preexec_fn=pin)
        times.append(now() - start)
    return Time(*np.min(times, axis=0))


def peak_megabytes(*command):
    def own_and_children(pid):
        try:
            own = int(re.search(r"Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1])
            return own + sum(map(own_and_children, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
        except (OSError, TypeError):
            return 0

    peak = 0
    with subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, own_and_children(process.pid))
            time.sleep(0.005)
    return peak * 1024 / 1e6


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def made_up_profile(unit):
    """Only planning's speed is measured with it, and that does not depend on the coefficients."""
    shapes = [preflight.Shape(*sizes) for sizes in product((1, 30, 5000), (0.1, 5.0, 60.0, 500.0), (0, 100, 9000))]
    measured = [
        Measurement(s, int(8e8 + max(8e8, s.cuts * s.seconds * (1e7 + 1e5 * s.seconds + 2e3 * s.tokens))))
        for s in shapes
    ]
    device = Device(kind="cuda", name="a made-up card", total_bytes=40 << 30)
    return preflight.Profile(
        train=fit_curve(measured, 800_000_000), token_unit=unit, model=Model(name="made up"), device=device
    )


def tiled(corpus, times):
    """The same lengths many times over, each moved a little so that they are not all ties."""
    columns = {
        name: np.tile(getattr(corpus, name), times)
        for name in ("tokens", "repeats", "words", "flags", "largest_label", "format_index")
    }
    lengths = np.tile(corpus.seconds, times) + np.random.default_rng(0).uniform(0, 0.01, times * len(corpus))
    ids = type(corpus.ids)(list(corpus.ids.blocks()) * times)
    return replace(
        corpus, seconds=lengths, ids=ids, sources=(type(corpus.sources[0])("tiled", len(lengths)),), **columns
    )


class Rows:
    """Each method yields (work, preflight, peer, result, target)."""

    def __init__(self, cache, cuts, quantiles):
        self.cache, self.cuts, self.quantiles = Path(cache), cuts, quantiles
        self.main = self.corpus(cuts, "read")
        self.profile = self.cache / "profile.json"
        made_up_profile(preflight.scan("examples/cuts.jsonl.gz").token_unit).to_file(self.profile)

    def corpus(self, count, shape, style="plain", seed=0):
        return corpora.cached(
            self.cache, count, shape, style, seed, self.quantiles if shape not in ("read", "heavy") else None
        )

    def against_describe(self, work, path, target):
        ours, theirs = (
            seconds(*PREFLIGHT, "scan", path),
            seconds(BIN / "lhotse", "cut", "describe", path, runs=1),
        )
        return work, str(ours), f"`describe` {theirs}", theirs.times(ours), target

    def scan(self):
        yield self.against_describe(f"Scan with findings, {self.cuts:,} LibriSpeech-like cuts", self.main, "15×")
        script = "import sys, preflight; preflight.scan(sys.argv[1]).findings"
        yield "The same through Python", str(seconds(sys.executable, "-c", script, self.main)), "", "", ""
        if self.quantiles:
            yield self.against_describe(
                "The same with WenetSpeech's lengths", self.corpus(self.cuts, "wenetspeech"), "15×"
            )

    def styles(self):
        yield self.against_describe("The same with word alignments", self.corpus(self.cuts, "read", "aligned"), "12×")
        yield self.against_describe("The same with MixedCuts", self.corpus(self.cuts, "read", "mixed"), "12×")

    def plan(self):
        ours = seconds(*PREFLIGHT, "scan", self.main, "--profile", self.profile)
        theirs = seconds(sys.executable, "-c", PESSIMISTIC, self.main, runs=1)
        peer = f"`find_pessimistic_batches` {theirs}"
        yield "Scan and plan from a saved profile", str(ours), peer, theirs.times(ours), "30×"

    def tables(self):
        theirs = seconds(*PREFLIGHT, "scan", self.main)
        for style, work in corpora.TABLES.items():
            ours = seconds(*PREFLIGHT, "scan", corpora.cached_table(self.cache, self.cuts, style))
            yield f"The same clips as {work}", str(ours), f"lhotse's format {theirs}", theirs.times(ours), "1×"

    def shards(self):
        paths = [self.corpus(self.cuts // 50, "read", seed=seed) for seed in range(100)]
        one, two = (seconds(*PREFLIGHT, "scan", *paths, cores=cores) for cores in (1, 2))
        yield (
            f"100 shards of {self.cuts // 50:,} cuts, two cores",
            str(two),
            f"one core {one}",
            f"{one.clock / two.clock:.2f}×",
            "1.7×",
        )

    def memory(self):
        for count in (self.cuts, 10 * self.cuts):
            command = *PREFLIGHT, "scan", self.corpus(count, "read"), "--profile", self.profile
            used, allowed = peak_megabytes(*command), 150 + 32e-6 * count
            yield (
                f"Scan and plan, {count:,} cuts",
                str(seconds(*command, runs=2)),
                "",
                f"{used:.0f} MB",
                f"{allowed:.0f} MB",
            )

    def large(self):
        from preflight.report import figures
        from preflight.report.advice import Advice
        from preflight.report.html import write_html
        from preflight.report.scan_report import ScanReport

        base, profile = (
            preflight.scan(self.corpus(self.cuts, "heavy"), progress=False),
            preflight.Profile.from_file(self.profile),
        )
        corpus = tiled(base, 30)
        yield (
            f"Planning for {len(corpus):,} scanned cuts",
            f"{timed(lambda: preflight.plan(corpus, profile)):.1f} s",
            "",
            "",
            "10 s",
        )
        yield (
            f"Planning again for another card, {len(base):,} cuts",
            f"{timed(lambda: preflight.plan(base, profile, '24GiB')):.2f} s",
            "",
            "",
            "",
        )
        corpus = tiled(base, 10)
        plan, page = preflight.plan(corpus, profile), self.cache / "report.html"
        drawing = timed(lambda: [*figures.corpus_images(corpus, None, plan, None), *figures.plan_images(Advice(plan))])
        write_html(ScanReport(corpus, Advice(plan)), page)
        yield (
            f"All plots of the report, {len(corpus):,} cuts",
            f"{drawing:.2f} s",
            "",
            f"{page.stat().st_size / 1e6:.2f} MB",
            "2 s, 1 MB",
        )

    def sampler(self):
        from lhotse import CutSet
        from lhotse.dataset import DynamicBucketingSampler

        path = self.corpus(self.cuts // 5, "heavy", seed=1)
        plan = preflight.plan(preflight.scan(path), preflight.Profile.from_file(self.profile))
        ours = plan.sampler(CutSet.from_file(path))
        theirs = DynamicBucketingSampler(
            CutSet.from_file(path), max_duration=ours.equivalent_max_duration, num_buckets=30, shuffle=True
        )
        rates = [self.cuts // 5 / timed(lambda one=one: sum(map(len, one))) for one in (ours, theirs)]
        peer = f"DynamicBucketingSampler {rates[1]:,.0f}"
        yield "`plan.sampler`, cuts a second", f"{rates[0]:,.0f}", peer, f"{rates[0] / rates[1]:.0%}", "80%"

    def start(self):
        yield "`--help`", str(seconds(*PREFLIGHT, "--help")), "", "", "0.2 s"
        yield (
            "Scanning the example",
            str(seconds(*PREFLIGHT, "scan", "examples/cuts.jsonl.gz")),
            "",
            "",
            "0.5 s",
        )


ROWS = ["scan", "styles", "plan", "tables", "shards", "memory", "large", "sampler", "start"]


def update_table(page, marker, lines):
    """Rows are matched by their first cell, so that a run of a few leaves the others."""
    before, table, after = re.split(rf"(?<=<!-- {marker} -->)\n|\n(?=<!-- /{marker} -->)", page.read_text("utf-8"))
    rows = {line.split("|")[1]: line for line in [*table.splitlines(), *lines]}
    page.write_text("\n".join([before, *rows.values(), after]), "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=ROWS, help=" ".join(ROWS))
    parser.add_argument("--cuts", type=int, default=1_000_000)
    parser.add_argument("--quantiles", help="a JSON file of published duration tables; see benchmarks/corpora.py")
    parser.add_argument("--cache", default=Path(tempfile.gettempdir()) / "preflight-corpora")
    parser.add_argument("--write", type=Path, help="update the table between this page's speed markers")
    given = parser.parse_args()
    compileall.compile_dir(Path(preflight.__file__).parent, quiet=2)  # as pip does for it and for its peers
    rows, lines = Rows(given.cache, given.cuts, given.quantiles), []
    for name in given.rows:
        for row in getattr(rows, name)():
            lines.append(f"| {' | '.join(row)} |")
            print(lines[-1], flush=True)
    if given.write:
        update_table(given.write, "speed", lines)


if __name__ == "__main__":
    main()
