"""What every implementation shares: the problem, refusals, confs, costs and formulas."""
