import sys

from tokenmixers.cli import main

sys.exit(main())
