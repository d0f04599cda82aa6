# A U-Net with two levels (after Ronneberger et al., 2015). `from` names the
# skip connections. After upsampling, neighbouring outputs read different
# windows; the widest is 44 pixels.
name: U-Net
input: {channels: 1, size: [128, 128]}
layers:
  - {name: down1, repeat: 2, layers: [{kernel: 3, padding: same, channels: 32}, relu]}
  - {type: pool, kernel: 2}
  - {name: down2, repeat: 2, layers: [{kernel: 3, padding: same, channels: 64}, relu]}
  - {type: pool, kernel: 2}
  - {name: bottom, repeat: 2, layers: [{kernel: 3, padding: same, channels: 128}, relu]}
  - {type: conv_transpose, kernel: 2, stride: 2, channels: 64}
  - {type: concat, from: down2}
  - {name: up2, repeat: 2, layers: [{kernel: 3, padding: same, channels: 64}, relu]}
  - {type: conv_transpose, kernel: 2, stride: 2, channels: 32}
  - {type: concat, from: down1}
  - {name: up1, repeat: 2, layers: [{kernel: 3, padding: same, channels: 32}, relu]}
  - {name: mask, kernel: 1, channels: 2}
