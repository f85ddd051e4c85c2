"""Rewrites the table of options in a page of the manual: `python -m flip.config PAGE`."""

import re
import sys
from pathlib import Path

from flip.config import RunConfig
from flip.config.options import options_table

page = Path(sys.argv[1])
table = f"\n{options_table(RunConfig)}\n"
page.write_text(re.sub(r"(?s)(?<=<!-- options -->).*(?=<!-- /options -->)", lambda _: table, page.read_text()))
