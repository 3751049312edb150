"""Other libraries' detectors, before and after `fastdet.accelerate`."""
