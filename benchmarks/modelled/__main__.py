"""Model the kernels, record their counts, and rewrite the manual's tables and an NPU's defaults."""

import argparse

from benchmarks import pages
from benchmarks.modelled.harness import records, report


def record(topic: str, match: str) -> None:
    recorded = records.load(topic)
    for case in records.case_file(topic).CASES:
        if match in case.name:
            recorded[case.name] = records.measure(case)
            print(*report.rows(case, recorded[case.name]), sep="\n", flush=True)
            records.save(topic, recorded)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modelled", description=__doc__)
    parser.add_argument("topics", nargs="*", help=f"of {', '.join(records.topics())}; default: all")
    parser.add_argument("-k", default="", metavar="TEXT", help="only cases with TEXT in their name")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--sweep", action="store_true", help="try other constants; record nothing")
    mode.add_argument("--table", action="store_true", help="only rewrite the tables")
    options = parser.parse_args()
    if unknown := set(options.topics) - set(records.topics()):
        parser.error(f"no case file named {', '.join(sorted(unknown))}")

    for topic in [] if options.table else options.topics or records.topics():
        if options.sweep:
            for sweep in getattr(records.case_file(topic), "SWEEPS", ()):
                if any(options.k in case.name for case in sweep.cases):
                    sweep.run()
        else:
            record(topic, options.k)
    if not options.sweep:
        pages.write(report.pages())


if __name__ == "__main__":
    main()
