# All forwards, then all backwards.
schedule: gpipe
chunks: null
