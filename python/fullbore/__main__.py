import sys

from fullbore.cli import main

sys.exit(main())
