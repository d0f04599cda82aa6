# Atrous spatial pyramid pooling (Chen et al., 2018): four parallel rates.
# On its own it reads 9 rows and 9 columns of a 49x49 window.
name: ASPP
input: {channels: 512, size: [65, 65]}
layers:
  - name: pyramid
    merge: add
    branches:
      - [{name: rate6, kernel: 3, dilation: 6, padding: same, channels: 21}]
      - [{name: rate12, kernel: 3, dilation: 12, padding: same, channels: 21}]
      - [{name: rate18, kernel: 3, dilation: 18, padding: same, channels: 21}]
      - [{name: rate24, kernel: 3, dilation: 24, padding: same, channels: 21}]
