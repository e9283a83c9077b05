# Two stages, each split over two ranks.
pp: 2
dp: 1
tp: 2
