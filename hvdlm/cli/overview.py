"""Train transformer language models on sharded data, and use them. Each command explains itself with --help."""

import sys
from collections.abc import Sequence

from hvdlm.cli.common import Parser, command
from hvdlm.common.errors import UserError

COMMANDS_BY_TASK = {
    "train": {
        "hvdlm-dump": "tokenize text, and write the corpus that training reads",
        "hvdlm-train": "train a model, or resume a run",
        "hvdlm-info": "describe corpora, models and runs, or plan a run",
    },
    "scale up": {
        "hvdlm-doctor": "check the ranks and the links of a job",
        "hvdlm-install-horovod": "build Horovod for this environment's PyTorch",
    },
    "adapt": {
        "hvdlm-mix": "mix networks with counts, or make an n-gram model",
        "hvdlm-import": "import a Hugging Face model",
        "hvdlm-average": "average the weights of checkpoints",
    },
    "use": {
        "hvdlm-ppl": "measure perplexity",
        "hvdlm-score": "print the log probability of each line",
        "hvdlm-rescore": "rescore n-best lists, and report error rates",
        "hvdlm-decode": "transcribe audio or CTC emissions with a model",
        "hvdlm-sample": "sample sentences",
        "hvdlm-export": "export a model or a tokenizer for other programs",
    },
}
_COMMANDS = [name for commands in COMMANDS_BY_TASK.values() for name in commands]


def parser() -> Parser:
    width = max(map(len, _COMMANDS))
    listing = ""
    for task, commands in COMMANDS_BY_TASK.items():
        listing += f"\n\n{task}:"
        listing += "".join(f"\n  {name:{width}}  {purpose}" for name, purpose in commands.items())
    return Parser("hvdlm", __doc__, "hvdlm-train --help", listing)


@command
def main(argv: Sequence[str] | None) -> None:
    words = sys.argv[1:] if argv is None else argv
    if words and f"hvdlm-{words[0]}" in _COMMANDS:
        raise UserError(f"each command is a program of its own; run hvdlm-{words[0]}, with a hyphen")
    overview = parser()
    overview.parse_args(words)
    overview.print_help()


if __name__ == "__main__":
    sys.exit(main())
