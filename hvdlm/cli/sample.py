"""Draw sentences from a model, one a line."""

from collections.abc import Sequence

from hvdlm.cli.common import Parser, command, number, print_rows
from hvdlm.cli.models import load_lm, report_coverage


def parser() -> Parser:
    result = Parser("hvdlm-sample", __doc__, "hvdlm-sample runs/small 'ONCE UPON' --count 3 --temperature 0.8")
    result.add_model()
    add = result.add_argument
    add("prompt", nargs="?", default="", metavar="PROMPT", help="how each sentence begins")
    add("--count", type=number(int, 1), default=1, help="(default: 1)")
    add("--temperature", type=number(float, 0), default=1.0, help="0 takes the most likely token (default: 1)")
    add("--top-p", type=number(float, 0, 1), default=1.0, help="draw from this share of the probability (default: 1)")
    add("--max-tokens", type=number(int, 1), default=200, help="(default: 200)")
    add("--seed", type=number(int, 0, 2**63), help="(default: a new one each time)")
    result.add_json()
    return result


@command
def main(argv: Sequence[str] | None) -> None:
    args = parser().parse_intermixed_args(argv)
    lm = load_lm(args)
    report_coverage(lm.tokenizer, "the prompt", [args.prompt])
    options = {name: getattr(args, name) for name in ("temperature", "top_p", "max_tokens", "seed")}
    texts = lm.generate([args.prompt] * args.count, **options)
    if args.json:
        print_rows([{"text": text} for text in texts], as_json=True)
    else:
        print(*texts, sep="\n")
