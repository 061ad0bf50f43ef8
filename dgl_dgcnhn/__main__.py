import sys

from dgl_dgcnhn.cli import main

if __name__ == "__main__":
    sys.exit(main())
