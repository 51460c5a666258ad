"""Two ranks run with a /dev/shm of 1 MiB, as in a small container. It needs root."""

import os
import sys
from pathlib import Path

ranks = Path(__file__).with_name("ddp_two_ranks.py")
script = 'mount -t tmpfs -o size=1m shm /dev/shm && exec "$@"'
os.execvp("unshare", ["unshare", "--mount", "sh", "-c", script, "sh", sys.executable, str(ranks)])
