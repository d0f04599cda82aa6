"""Tells attention over a whole axis from windowed attention on an axis that is no longer than the window.

The last stage of a Swin on a 224 image is the second kind. Its window is real, and shows on a larger image.
"""

from rfcli.network import Gather, Network, Reach, Role


def covered_axes(network: Network) -> dict[str, str]:
    """Gives the axes that an attention window may cover only since they are short, each with the first such layer."""
    widest, found = [1] * len(network.axes), dict[str, str]()
    for layer in network.layers:
        if layer.role not in (Role.ATTENTION, Role.PRODUCT) or not all(layer.size):
            continue
        for edge in layer.edges:
            for axis, (step, length) in enumerate(zip(edge.steps, network.layers[edge.source].size)):
                if isinstance(step, Gather) and step.rate == 1 and step.repeats:
                    widest[axis] = max(widest[axis], step.advance)
                elif step.reach == Reach.GLOBAL and length and length <= widest[axis]:
                    found.setdefault(network.axes[axis], layer.name)
    return found
