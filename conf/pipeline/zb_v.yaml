# Two stages per rank in a V: almost no bubble.
schedule: zb_v
chunks: null
