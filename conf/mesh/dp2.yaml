# Two replicas of the whole model.
pp: 1
dp: 2
tp: 1
