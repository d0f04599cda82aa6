# As users of release 0.1 wrote it. Never change the files in this folder; add new ones.
name: stored
rate: 1kHz
axes: [time]
input: {channels: 2, size: 64}
check: {target: 9ms, max-lookahead: 1}
layers:
  - {name: stem, kernel: 3, padding: causal, channels: 4}
  - repeat: 2
    layers: [{residual: [{kernel: 2, dilation: 2, padding: [2, 0]}, relu]}]
  - branches: [[], [{type: pool, kernel: 2}, {type: upsample, scale: 2}]]
  - {type: concat, from: stem}
  - [3, 1, 1]
