"""`--help` is the reference for the command line."""

import argparse
import dataclasses

import pytest

from pypto_ops.cli import check, doctor, main, preflight, run, selftest
from pypto_ops.preflight.results import Findings


@pytest.mark.parametrize("command", [check, doctor, preflight, run, selftest])
def test_gives_every_default_and_the_exit_status(command, capsys):
    parser = argparse.ArgumentParser(add_help=False)
    command.add_arguments(parser)
    for action in parser._actions:
        assert action.help
        assert not action.option_strings or "(default: " in action.help
    with pytest.raises(SystemExit, match="0"):
        main([command.__name__.rpartition(".")[2], "--help"])
    assert "exit status:" in capsys.readouterr().out


def test_names_every_key_of_preflights_report():
    keys = preflight.DETAILS.partition("keys of the JSON report")[2].replace(",", " ").split()
    assert {field.name for field in dataclasses.fields(Findings)} <= set(keys)
