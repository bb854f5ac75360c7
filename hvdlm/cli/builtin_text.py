"""Write the built-in corpus as DIR/train.txt and DIR/dev.txt, to try the commands on."""

import sys
from collections.abc import Sequence
from pathlib import Path

from hvdlm.cli.common import Parser, command
from hvdlm.data.builtin import write_text


@command
def main(argv: Sequence[str] | None) -> None:
    parser = Parser("python -m hvdlm.cli.builtin_text", __doc__, "python -m hvdlm.cli.builtin_text text")
    parser.add_argument("folder", type=Path, metavar="DIR", help="the directory to write to")
    parser.add_force("the text")
    args = parser.parse_args(argv)
    print(*write_text(args.folder, args.force), sep="\n")


if __name__ == "__main__":
    sys.exit(main())
