"""Timings of fastdet beside its peers. See docs/performance.md.

`make bench` installs the `dev` and `bench` extras and the oracles, and then runs one command:

    python -m benchmarks

That runs the parts that `__main__.py` lists, each in a process of its own, goes on after a failure, and ends with
`python -m benchmarks.report`. FASTDET_BENCH_SEED sets the inputs' seed, and FASTDET_TEST_DATA names the real data.
"""
