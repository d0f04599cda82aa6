# A residual temporal convolutional network (Bai et al., 2018): RF 61.
# Each convolution pads both sides, and a crop takes the right side off again.
# That is causal, so it passes.
name: TCN
input: {channels: 25, size: 400}
layers:
  - name: level1
    residual:
      - repeat: 2
        layers: [{kernel: 3, padding: 2}, {type: crop, amount: [0, 2]}, relu]
  - name: level2
    residual:
      - repeat: 2
        layers: [{kernel: 3, dilation: 2, padding: 4}, {type: crop, amount: [0, 4]}, relu]
  - name: level3
    residual:
      - repeat: 2
        layers: [{kernel: 3, dilation: 4, padding: 8}, {type: crop, amount: [0, 8]}, relu]
  - name: level4
    residual:
      - repeat: 2
        layers: [{kernel: 3, dilation: 8, padding: 16}, {type: crop, amount: [0, 16]}, relu]
