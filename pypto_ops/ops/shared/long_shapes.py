"""Shapes for the long samples of ops whose NPU kernels share their loops.

Each gives one loop a first, a middle and a last step, with as few elements as it can.
"""

# A row so wide that every kernel's tile holds only one.
WIDE_ROW = 6160
# Counts of such rows. `Tiling` (kernels/norms/_rows.py) uses its largest groups of tiles for the
# first count and pairs for the second, each with single tiles left over.
GROUPED_ROWS = (195, 51)
# A count of narrow rows that makes three tiles: one takes up to 248.
NARROW_ROWS = 510
NORM_SHAPES = (*((rows, WIDE_ROW) for rows in GROUPED_ROWS), (NARROW_ROWS, 40))

# Operands that broadcast: small tiles in groups with three left over, and ragged single tiles.
GROUPED_TILES = (99, 2, 70)
SINGLE_TILES = (2, 45, 1030)
# Elements of operands that do not broadcast, for the same groups with a ragged last tile.
FLAT_ELEMENTS = 98 * 11264 + 77
