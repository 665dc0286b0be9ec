"""Cycle counts from PyPTO's cost model: a file of cases per op. See ./README.md."""

from pypto_ops._extras import require

# Case files import pypto, which left to itself turns on debug logging.
require("pypto")
