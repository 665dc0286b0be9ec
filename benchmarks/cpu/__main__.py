"""python -m benchmarks.cpu [TOPIC...] [-k TEXT] [--publish]: times our ops beside their peers."""

import argparse
import gc
import importlib
import pkgutil

import torch

import benchmarks.cpu
import pypto_ops  # noqa: F401
from benchmarks.cpu import report
from benchmarks.cpu.harness import measure


def main() -> None:
    modules = {module.name for module in pkgutil.iter_modules(benchmarks.cpu.__path__)}
    topics = sorted(name for name in modules - {"harness", "report"} if not name.startswith("_"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topics", nargs="*", metavar="TOPIC", help=f"of {', '.join(topics)}")
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases with this in their name")
    parser.add_argument("--warm", action="store_true", help="fill Inductor's cache; time nothing")
    parser.add_argument("--publish", action="store_true", help="update docs/performance.md")
    options = parser.parse_args()
    if unknown := set(options.topics) - set(topics):
        parser.error(f"no such topic: {', '.join(unknown)}")

    torch.set_num_threads(2)
    for topic in options.topics or topics:
        rows = []
        for case in importlib.import_module(f"benchmarks.cpu.{topic}").cases():
            if options.k not in case.name:
                continue
            torch.manual_seed(0)
            torch.compiler.reset()
            gc.collect()
            if options.warm:
                for run in case.setup().values():
                    run()
            else:
                rows.append(report.Row.of(case, measure(case.setup(), case.rounds)))
                print(rows[-1], flush=True)
        if options.publish and rows:
            report.publish(topic, rows, whole=not options.k)


if __name__ == "__main__":
    main()
