import sys
from pathlib import Path

from localspec.server.background import login

login.start_saved(Path(sys.argv[1]))
