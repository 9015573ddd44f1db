import sys

from nemo_like.cli import main

if __name__ == "__main__":
    sys.exit(main())
