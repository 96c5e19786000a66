"""The scripts as an installed package: `from cleanpod.sac import Args, main, load_policy`."""

import cleanpod_utils as utils

__all__ = ["utils"]
