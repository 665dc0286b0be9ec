import sys

from pypto_ops.cli import main

sys.exit(main())
