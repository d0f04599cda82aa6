# detector.yaml with centered padding. The window is as wide, but half of it
# lies in the future: `rfcli check` fails, with a lookahead of 189 ms.
name: centered detector
rate: 1000
input: {channels: 3, size: 2000}
layers:
  - {name: stem, kernel: 7, padding: same, channels: 32}
  - {name: down, kernel: 5, stride: 2, padding: same}
  - {name: block1, kernel: 5, dilation: 2, padding: same}
  - {name: block2, kernel: 5, dilation: 4, padding: same}
  - {name: block3, kernel: 5, dilation: 8, padding: same}
  - {name: block4, kernel: 5, dilation: 16, padding: same}
  - {name: block5, kernel: 5, dilation: 16, padding: same}
