# Weight gradients fill the bubble, at about 1F1B's memory.
schedule: zb_h1
chunks: null
