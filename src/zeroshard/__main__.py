"""`python -m zeroshard`, the same as the `zeroshard` command."""

import sys

from zeroshard.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
