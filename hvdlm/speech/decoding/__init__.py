"""From audio or CTC emissions to hypotheses."""

DEFAULT_BEAM = 48
