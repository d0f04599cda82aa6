# A sensors-by-time network. Only the axis named `time` has to be causal, so
# the layers may pad both sides of the sensor axis.
name: EEG
rate: 250
axes: [sensor, time]
input: {channels: 1, size: [22, 1000]}
layers:
  - {name: temporal, kernel: [1, 64], padding: causal, channels: 8}
  - batchnorm
  - {name: spatial, kernel: [5, 1], padding: [same, 0], channels: 16, groups: 8}
  - elu
  - {name: pool, type: pool, kernel: [1, 4]}
  - {name: mixed, kernel: [3, 16], padding: [same, causal]}
