"""pipetrain against its peers on two CPU ranks: python -m benchmarks.throughput --help"""
