# A pipeline over the ranks or GPUs at hand; two ranks on a lone CPU machine.
pp: auto
dp: 1
tp: 1
