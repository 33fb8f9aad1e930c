"""Turns a terminal's screen into the README's picture.

While `make demo-live` runs in tmux: tmux capture-pane -ep | python -m tools.screen_picture > docs/status.svg
"""

import io
import re
import sys

from rich.console import Console
from rich.text import Text

_WIDTH = 88


def main() -> None:
    console = Console(record=True, width=_WIDTH, file=io.StringIO())
    console.print(Text.from_ansi(sys.stdin.read().rstrip()), no_wrap=True, crop=True)
    picture = console.export_svg(title="rtdw-status -f")
    # The picture must fetch nothing, so it does without rich's web font.
    print(re.sub(r"@font-face \{.*?\}|<!--.*?-->", "", picture, flags=re.S))


if __name__ == "__main__":
    main()
