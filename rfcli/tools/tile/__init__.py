"""`rfcli tile`: how to run a network in pieces. `plan.py` computes the tiles, and `check.py` runs a model in them."""

from rfcli.tools.tile.plan import Tiling, exact_tilings, needs_masks, tiling
from rfcli.tools.tile.record import tiles_record
from rfcli.tools.tile.text import print_tiles
