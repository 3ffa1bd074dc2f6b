"""Option values of `jvs-train tomogram`. This module does not import torch, so that --help is fast."""

from typing import Literal

Method = Literal["blindspot", "recorrupt", "halves"]
NetworkSize = Literal["default", "paper"]
EdgeLoss = Literal["kirsch", "sobel", "none"]
PUBLISHED_EDGE_LOSS: EdgeLoss = "kirsch"
DEFAULT_EDGE_THRESHOLD = 0.1
"""In standard deviations of the volume. The paper's supplement gives no value."""
