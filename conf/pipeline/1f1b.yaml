# One forward, one backward: memory does not grow with the microbatch count.
schedule: 1f1b
chunks: null
