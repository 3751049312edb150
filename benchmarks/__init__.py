"""Timings of fastdet beside its peers. See docs/performance.md."""
