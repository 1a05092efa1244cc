"""A narrow detector in the style of YOLOv8: SiLU, C2f, SPPF, an upsampling neck and decoupled heads."""

import torch
from torch import nn


class Conv(nn.Module):
    def __init__(self, inputs, outputs, size=1, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        self.bn, self.act = nn.BatchNorm2d(outputs), nn.SiLU(inplace=True)

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class Bottleneck(nn.Module):
    def __init__(self, width, shortcut):
        super().__init__()
        self.cv1, self.cv2, self.shortcut = Conv(width, width, 3), Conv(width, width, 3), shortcut

    def forward(self, x):
        return x + self.cv2(self.cv1(x)) if self.shortcut else self.cv2(self.cv1(x))


class C2f(nn.Module):
    def __init__(self, inputs, outputs, shortcut=False):
        super().__init__()
        self.cv1, self.cv2 = Conv(inputs, outputs), Conv(outputs // 2 * 3, outputs)
        self.block = Bottleneck(outputs // 2, shortcut)

    def forward(self, x):
        parts = self.cv1(x).chunk(2, 1)
        return self.cv2(torch.cat([*parts, self.block(parts[-1])], 1))


class SPPF(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cv1, self.cv2, self.pool = Conv(width, width // 2), Conv(2 * width, width), nn.MaxPool2d(5, 1, 2)

    def forward(self, x):
        parts = [self.cv1(x)]
        parts.extend(self.pool(parts[-1]) for _ in range(3))
        return self.cv2(torch.cat(parts, 1))


class Yolo(nn.Module):
    def __init__(self, classes=3, bins=4):
        super().__init__()
        self.fine = nn.Sequential(Conv(3, 8, 3, 2), C2f(8, 8, True))
        self.coarse = nn.Sequential(Conv(8, 16, 3, 2), SPPF(16))
        self.up, self.neck = nn.Upsample(scale_factor=2), C2f(24, 8)
        self.boxes, self.scores = (
            nn.ModuleList(nn.Sequential(Conv(width, 8, 3), nn.Conv2d(8, size, 1)) for width in (8, 16))
            for size in (4 * bins, classes)
        )
        self.bins, self.expectation = bins, nn.Conv2d(bins, 1, 1, bias=False)

    def forward(self, x):
        fine = self.fine(x)
        coarse = self.coarse(fine)
        levels = self.neck(torch.cat([self.up(coarse), fine], 1)), coarse
        maps = [torch.cat([a(x), b(x)], 1) for a, b, x in zip(self.boxes, self.scores, levels, strict=True)]
        flat = torch.cat([it.flatten(2) for it in maps], 2)
        boxes, scores = flat[:, : 4 * self.bins], flat[:, 4 * self.bins :]
        boxes = self.expectation(boxes.unflatten(1, (4, self.bins)).transpose(1, 2).softmax(1))
        return boxes.flatten(1, 2), scores.sigmoid()
