#!/usr/bin/env python3
"""The preprocessing script: `partition_graph.py DATA --parts N --out PARTS` is `dgcnhn partition`."""

import sys

from dgl_dgcnhn.cli import main

if __name__ == "__main__":
    sys.exit(main(["partition", *sys.argv[1:]]))
