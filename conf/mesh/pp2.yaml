# A pipeline of 2 ranks.
pp: 2
dp: 1
tp: 1
