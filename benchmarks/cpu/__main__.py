"""python -m benchmarks.cpu [TOPIC...] [-k TEXT] [--record]: times our ops beside their peers."""

import argparse
import gc
import importlib
import pkgutil

import torch

import benchmarks.cpu
import pypto_ops  # noqa: F401
from benchmarks.cpu import records, report
from benchmarks.cpu.harness import THREADS, keep_freed_memory

TOOLS = {"harness", "records", "report"}


def main() -> None:
    modules = {module.name for module in pkgutil.iter_modules(benchmarks.cpu.__path__)}
    topics = sorted(name for name in modules - TOOLS if not name.startswith("_"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=f"of {', '.join(topics)}")
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases with this in their name")
    parser.add_argument("--warm", action="store_true", help="fill Inductor's cache; time nothing")
    parser.add_argument(
        "--record", action="store_true", help="store the results; rewrite the pages"
    )
    parser.add_argument("--pages", action="store_true", help="only rewrite the pages and chart")
    options = parser.parse_args()
    if unknown := set(options.topics) - set(topics):
        parser.error(f"no such topic: {', '.join(unknown)}")

    torch.set_num_threads(THREADS)
    keep_freed_memory()
    for topic in [] if options.pages else options.topics or topics:
        cases = list(importlib.import_module(f"benchmarks.cpu.{topic}").cases())
        for case in cases:
            if options.k not in case.name:
                continue
            torch.manual_seed(0)
            torch.compiler.reset()
            gc.collect()
            if options.warm:
                for run in case.setup().values():
                    run()
                continue
            record = records.Record.measure(case)
            print(report.row(record), flush=True)
            if options.record:
                records.store(topic, record, (case.name for case in cases))
    if options.record or options.pages:
        report.publish()


if __name__ == "__main__":
    main()
