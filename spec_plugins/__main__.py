import sys

from spec_plugins.cli import main

if __name__ == "__main__":
    sys.exit(main())
