"""What to run next (sources, samplers, pruners) and where (launchers)."""
