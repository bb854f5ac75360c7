"""A bigram model of two words, whose scores can be worked out by hand."""

import gzip
from pathlib import Path

ARPA = """made by a toolkit

\\data\\
ngram 1=5
ngram 2=2

\\1-grams:
-2\t<unk>
-99\t<s>\t-0.5
-1\t</s>
-0.5\t{a}\t-0.25
-0.75\t{b}

\\2-grams:
-0.1\t<s> {a}
-0.2\t{a} {b}

\\end\\
"""


def write_arpa(a="the", b="name"):
    Path("lm.arpa.gz").write_bytes(gzip.compress(ARPA.format(a=a, b=b).replace("\n", "\r\n").encode()))
    return "lm.arpa.gz"
