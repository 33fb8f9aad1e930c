"""The whole chain through random kills. A run that fails leaves its folder, with each job's messages."""

import argparse
import dataclasses
import functools
import shutil
import signal
import tempfile
from pathlib import Path

from tests.soak.running import Knobs, soak
from tests.toolkit import Toolkit

parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
for knob in dataclasses.fields(Knobs):
    parser.add_argument(f"--{knob.name.replace('_', '-')}", type=knob.type, default=knob.default)
knobs = Knobs(**vars(parser.parse_args()))
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the jobs and the server are stopped
folder = Path(tempfile.mkdtemp(prefix="rtdw-soak-"))
say = functools.partial(print, flush=True)
say(f"{knobs} in {folder}")
say(f"Kills: {dict(soak(Toolkit(folder), knobs, say))}")
shutil.rmtree(folder)
