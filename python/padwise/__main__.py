import sys

from padwise._cli import main

if __name__ == "__main__":
    sys.exit(main())
