# Several stages per rank: a smaller bubble for more traffic.
schedule: interleaved
chunks: null
