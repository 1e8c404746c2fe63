"""Where PyTorch's builds for each vendor come from."""

#: The packages that PyTorch's indexes serve, which must all come from the same one.
TORCH_FAMILY = ("torch", "torchvision", "torchaudio")


def from_index(package: str, index: str) -> str:
    return (
        f"Install {package} from PyTorch's {index} index, as `uv pip install --reinstall {package} "
        f"--torch-backend={index}` does; pytorch.org/get-started has the command for pip."
    )
