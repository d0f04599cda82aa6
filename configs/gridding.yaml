# Gridding: with the same dilation in every layer, an output reads only every
# other row and column of its 13x13 window. Rates 1, 2, 3 cover all of it.
name: gridding
input: {channels: 16, size: [64, 64]}
layers:
  - {name: first, kernel: 3, dilation: 2, padding: same}
  - {name: second, kernel: 3, dilation: 2, padding: same}
  - {name: third, kernel: 3, dilation: 2, padding: same}
