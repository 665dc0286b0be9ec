"""``python -m pypto_ops``.

Each command is a module with ``add_arguments`` and ``run``. Its ``--help`` starts with the module's
docstring and ends with its ``DETAILS``.
"""

import argparse
from collections.abc import Sequence

from pypto_ops.cli import check, doctor, preflight, run, selftest


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m pypto_ops", epilog="Each command has its own --help."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, check, preflight, selftest, doctor):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            epilog=module.DETAILS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    status: int = arguments.run(arguments)
    return status
