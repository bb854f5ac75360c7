"""N-gram counts of a corpus: counting them, storing them, and modified Kneser-Ney on top of them."""
