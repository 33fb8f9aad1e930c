"""Benchmarks of rtdw beside its peers: `make bench`. See harness.py for how to add one."""
