import os
import sys

# `python -m` puts the current folder first, where an agent's own files could pass for modules.
if sys.path[0] == os.getcwd():
    del sys.path[0]

from treadle.cli import main

main()
