# Two replicas of a two-rank pipeline, sharing the optimizer state.
pp: 2
dp: 2
tp: 1
zero: 1
