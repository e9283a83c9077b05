# 1F1B with more forwards in flight, which hides slow links.
schedule: eager_1f1b
chunks: null
