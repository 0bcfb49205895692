"""S3FD's layers."""

# name, kernel size, channels in, channels out, stride, padding
TRUNK = [
    ("conv1_1", 3, 3, 64, 1, 1), ("conv1_2", 3, 64, 64, 1, 1),
    ("conv2_1", 3, 64, 128, 1, 1), ("conv2_2", 3, 128, 128, 1, 1),
    ("conv3_1", 3, 128, 256, 1, 1), ("conv3_2", 3, 256, 256, 1, 1), ("conv3_3", 3, 256, 256, 1, 1),
    ("conv4_1", 3, 256, 512, 1, 1), ("conv4_2", 3, 512, 512, 1, 1), ("conv4_3", 3, 512, 512, 1, 1),
    ("conv5_1", 3, 512, 512, 1, 1), ("conv5_2", 3, 512, 512, 1, 1), ("conv5_3", 3, 512, 512, 1, 1),
    ("fc6", 3, 512, 1024, 1, 3), ("fc7", 1, 1024, 1024, 1, 0),
    ("conv6_1", 1, 1024, 256, 1, 0), ("conv6_2", 3, 256, 512, 2, 1),
    ("conv7_1", 1, 512, 128, 1, 0), ("conv7_2", 3, 128, 256, 2, 1),
]  # fmt: skip
POOLED = ("conv1_2", "conv2_2", "conv3_3", "conv4_3", "conv5_3")
NORMS = {"conv3_3_norm": 256, "conv4_3_norm": 512, "conv5_3_norm": 512}
# feature map, its channels, class channels
HEADS = [
    ("conv3_3_norm", 256, 4), ("conv4_3_norm", 512, 2), ("conv5_3_norm", 512, 2),
    ("fc7", 1024, 2), ("conv6_2", 512, 2), ("conv7_2", 256, 2),
]  # fmt: skip
