"""Parts of the small projects that these tests write."""

MODEL = """
class Net(nn.Module):
    def __init__(self, width=2, classes=3):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, width, 1), nn.Conv2d(width, classes, 1))

    def forward(self, x):
        return self.body(x)
"""
TRAIN = """
import argparse
from model import Net
parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=16)
parser.add_argument("--data", required=True)
args = parser.parse_args()
net = Net(args.width)
net(torch.randn(2, 3, 40, 40)).sum().backward()
"""
SMOKE = "if __name__ == '__main__':\n    Net(4)(torch.randn(1, 3, 8, 8))\n"
README = {"README.md": "```\npython train.py --data <path> \\\n  --width 32\n```"}
