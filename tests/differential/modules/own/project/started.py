import os
import sys

ARGUMENTS = sys.argv[1:]
FOLDER = os.path.basename(os.getcwd())
