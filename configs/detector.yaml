# An event detector for a 1,000 Hz sensor. Every layer pads on the left only,
# so an output sees the last 379 ms and nothing that is yet to come.
name: detector
rate: 1000
input: {channels: 3, size: 2000}
layers:
  - {name: stem, kernel: 7, padding: causal, channels: 32}
  - {name: down, kernel: 5, stride: 2, padding: causal}
  - {name: block1, kernel: 5, dilation: 2, padding: causal}
  - {name: block2, kernel: 5, dilation: 4, padding: causal}
  - {name: block3, kernel: 5, dilation: 8, padding: causal}
  - {name: block4, kernel: 5, dilation: 16, padding: causal}
  - {name: block5, kernel: 5, dilation: 16, padding: causal}
