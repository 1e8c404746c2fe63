"""Advice that suits more than one vendor."""

from collections.abc import Iterable

from .._host import pci

#: The packages that PyTorch's indexes serve, which must all come from the same one.
TORCH_FAMILY = ("torch", "torchvision", "torchaudio")


def from_index(package: str, index: str) -> str:
    return (
        f"Install {package} from PyTorch's {index} index, as `uv pip install --reinstall {package} "
        f"--torch-backend={index}` does; pytorch.org/get-started has the command for pip."
    )


def how_to_take_back(cards: Iterable[str]) -> str | None:
    """The cure for a card that has no driver on purpose, if one of these is such."""
    if any(pci.driver(card) == "vfio-pci" for card in cards):
        return "The GPU is set aside for a virtual machine. Unbind it from vfio-pci to use it here."
    return None
