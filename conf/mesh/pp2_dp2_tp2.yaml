# All three kinds of parallelism on eight ranks.
pp: 2
dp: 2
tp: 2
zero: 1
