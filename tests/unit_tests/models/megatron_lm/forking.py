"""Imports the pretraining example once, and runs it in a fork for each line of [log, *flags] on standard input."""

import json
import os
import runpy
import sys
import traceback
from pathlib import Path

main = runpy.run_path(str(Path(__file__).parents[4] / "examples" / "pretrain_gdp.py"))["main"]
for line in sys.stdin:
    log, *sys.argv[1:] = json.loads(line)
    if os.fork() == 0:
        status = 0
        with open(log, "w") as file:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(file.fileno(), stream.fileno())
        try:
            main()
        except BaseException:
            traceback.print_exc()
            status = 1
        os._exit(status)
    print("status", os.wait()[1])
