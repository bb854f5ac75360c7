"""Updating weights. A new optimizer implements `rule.Rule`, and gets a branch in `optimizer.make_rules`."""
