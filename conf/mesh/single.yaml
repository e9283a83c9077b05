# One rank.
pp: 1
dp: 1
tp: 1
