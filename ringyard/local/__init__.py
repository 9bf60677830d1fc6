"""Real clusters on this machine's loopback interface, for `ringyard up`, the tests and the benchmarks."""
