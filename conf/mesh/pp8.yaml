# A pipeline of 8 ranks.
pp: 8
dp: 1
tp: 1
