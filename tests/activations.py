"""What the captures of real models share. A file can stand in for one where there is no model hub."""

import os
import sys

import safetensors.torch
import torch

STORY = (
    "When the river froze, the village moved its market onto the ice. Traders came from both banks with "
    "sledges of smoked fish, wool and lamp oil, and for six weeks there was no toll to pay, because the "
    "bridge keeper had no authority over water in any form. He watched from his empty booth and kept a "
    "careful list of all that he was owed. In spring he presented it to the council, who thanked him, filed "
    "it with the lists of his father and his grandfather, and voted, as they did every year, to look into "
    "the matter as soon as the weather allowed. By then the ice had gone, and he was far too busy to "
    "remind them."
)


def load(variable, capture):
    """The tensors of the file that the environment variable names, or else fresh ones."""
    path = os.environ.get(variable)
    return safetensors.torch.load_file(path) if path else capture()


def save(capture):
    """Writes the file that the command line names."""
    (path,) = sys.argv[1:]
    safetensors.torch.save_file(capture(), path)


def assert_matches(out, wanted):
    """Holds an answer to the model's own, which is float32."""
    if out.dtype == torch.float32:
        torch.testing.assert_close(out.cpu(), wanted, atol=1e-4, rtol=1e-4)
    else:  # the weights and the answer are each rounded to the dtype
        error = (out.float().cpu() - wanted).abs().max()
        assert error <= 2 * torch.finfo(out.dtype).eps * wanted.abs().max()
