# A pipeline of 4 ranks.
pp: 4
dp: 1
tp: 1
