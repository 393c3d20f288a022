"""`python -m tokenmixers.integrations.timm SCRIPT [ARGUMENTS]` runs a script with `tokenmixers_swap` registered.

timm's `validate.py`, `inference.py` and `benchmark.py` have no option that imports a module.
"""

import runpy
import sys
from pathlib import Path

from tokenmixers.integrations.timm import models  # noqa: F401

if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
    sys.exit(f"usage: python -m {__package__} SCRIPT [ARGUMENTS]. SCRIPT must be a file, got {sys.argv[1:2]}.")
del sys.argv[0]
sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
runpy.run_path(sys.argv[0], run_name="__main__")
