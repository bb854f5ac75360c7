"""Shallow fusion: `flashlight.FlashlightLM`, `espnet.EspnetScorer` and `icefall.IcefallLM`.

Each module imports its own toolkit only. All map the decoder's ids to the model's by piece, never by number.
"""
