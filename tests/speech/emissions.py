"""A made-up CTC recogniser."""

import re
from string import ascii_lowercase

import numpy as np

LETTERS = ["<pad>", "|", *ascii_lowercase]


def plain_lines(path):
    return [" ".join(re.findall("[a-z]+", line.lower())[:8]) for line in path.read_text().splitlines()]


def heard(text, tokens=LETTERS, clarity=8, noise=0, seed=0):
    """Log probabilities, with a frame for each letter and a blank after it."""
    columns = [column for letter in text.replace(" ", "|") for column in (tokens.index(letter), 0)]
    logits = clarity * np.eye(len(tokens))[columns]
    logits += noise * np.random.default_rng(seed).normal(size=logits.shape)
    return (logits - np.logaddexp.reduce(logits, 1, keepdims=True)).astype(np.float32)
