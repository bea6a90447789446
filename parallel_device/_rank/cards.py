"""Finding CuPy and a card for it, or saying which of them is missing."""

from typing import Any

from parallel_device.errors import FailedPreconditionError, InvalidArgumentError

_NO_DEVICE = 100  # CUDA's `cudaErrorNoDevice`.


def cupy_for(card: int, name: str) -> Any:
    """Import `cupy`, and check that it sees that card. Errors call the component `name`."""
    try:
        import cupy
    except ImportError as error:
        raise FailedPreconditionError(
            f"{name} needs CuPy, which cannot be imported. Install it with "
            f"pip install 'parallel-device[cuda]'. The import said: {error}"
        ) from error
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        if getattr(error, "status", None) != _NO_DEVICE:
            raise FailedPreconditionError(
                f"{name} needs an NVIDIA driver, and CuPy found none that it can use. Install one "
                f"that is as new as CuPy's CUDA, and check it with nvidia-smi. CUDA said: {error}"
            ) from error
        count = 0
    if card >= count:
        raise InvalidArgumentError(
            f"{name} needs card number {card}, but the NVIDIA driver shows {count} "
            f"card{'s' * (count != 1)}, numbered from 0. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    return cupy
