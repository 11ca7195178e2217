"""What training and export need to know of any net."""

from torch import nn


def weighted_layers(net: nn.Module) -> list[str]:
    """The names of its convolutions and linear layers, from the first to the last."""
    return [name for name, layer in net.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]


class Net(nn.Module):
    """Normalised bands to logits: for each pixel, or for the whole image."""

    size_multiple = 1  # of the input's sides
    # Whether its answers hold only for windows of the size that it was trained on.
    is_windowed = False
    # The share of training from which its structure is final.
    settles_at = 0.0

    @property
    def is_mostly_separable(self) -> bool:
        """Whether depthwise convolutions take much of its time."""
        layers = (layer for layer in self.modules() if isinstance(layer, nn.Conv2d))
        return any(layer.groups == layer.in_channels > 1 for layer in layers)

    def advance(self, spent: float) -> None:
        """Called before each step with the share of training that is done."""

    def for_inference(self) -> nn.Module:
        """A net with the same answers that runs faster, where there is one."""
        return self
