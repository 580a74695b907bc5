import numpy as np
import pytest
from safetensors.numpy import load_file, save_file


@pytest.fixture(scope="session")
def faulty(copy_checkpoint):
    """Layer 1's MLP is scaled up on its way in and down on its way out, so that only its middle overflows FP16."""
    folder = copy_checkpoint()
    tensors = {name: np.array(x, np.float32) for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"] *= 2**17
    tensors["model.layers.1.mlp.down_proj.weight"] /= 2**17
    save_file(tensors, folder / "model.safetensors")
    return folder
