"""`python -m ftswift_cli`, which is the same as `ftswift`."""

import sys

from ftswift_cli.main import main

if __name__ == "__main__":
    sys.exit(main())
