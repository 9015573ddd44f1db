"""What every importer needs: safe reading of weights and configs, and building a network from them."""

import ctypes
import json
import mmap
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from nemo_like.devices import is_out_of_memory
from nemo_like.errors import InputError, first_line
from nemo_like.nn.decoder import Decoder, DecoderConfig
from nemo_like.nn.encoder import Encoder
from nemo_like.nn.network import EncoderDecoder
from nemo_like.text.tokenizer import Tokenizer

_REQUIRED: Any = object()
# In the last of the eight bytes that Linux's pagemap has for a page: it is in memory, and is a file's own.
_PRESENT_FILE_PAGE = 0b1010_0000


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a damaged file makes a parser raise into a message that names the file."""
    try:
        yield
    except InputError as error:
        raise (error if str(path) in str(error) else InputError(f"{path}: {error}")) from None
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError(f"{path} does not fit into memory") from error
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is damaged or incomplete ({cause}). Download or save it again.") from error


def read_tensors(path: Path) -> dict[str, Any]:
    """Reads a safetensors or torch file, without running anything in it."""
    with reading(path):
        if path.suffix == ".safetensors":
            # Mapped tensors can be released. They keep their file in use, which Windows then cannot replace.
            return load_file(path) if sys.platform == "linux" else load_file(path, backend="pread")
        return torch.load(path, map_location="cpu", weights_only=True)


def release_file_pages(tensor: Tensor) -> None:
    """Takes a tensor that was just read out of the process's memory, if it is still as its file has it.

    A safetensors file is mapped, and each page that is read stays in the process. One that is released comes
    back from the file when it is next read, so no value changes.
    """
    first, end = -(-tensor.data_ptr() // mmap.PAGESIZE), (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE
    if sys.platform != "linux" or sys.byteorder != "little" or not tensor.is_contiguous() or first >= end:
        return
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        pagemap.seek(8 * first)
        flags = pagemap.read(8 * (end - first))[7::8]
        # A page that was written to is the process's own, and the only copy.
        if len(flags) == end - first and all(
            f & _PRESENT_FILE_PAGE == _PRESENT_FILE_PAGE for f in set(flags)
        ):
            span = ctypes.c_void_p(first * mmap.PAGESIZE), ctypes.c_size_t(len(flags) * mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(*span, mmap.MADV_DONTNEED)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    save_file(on_cpu, path, metadata={"format": "pt"})


def overwrite_tensors(path: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Gives tensors of a safetensors file other values, one at a time. safetensors wants all in memory."""
    with path.open("r+b") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
        for name, tensor in tensors:
            start, end = header[name]["data_offsets"]
            assert tensor.nbytes == end - start
            file.seek(data_start + start)
            file.write(tensor.flatten().view(torch.uint8).numpy().data)


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)


def drop_tied_output(weights: dict[str, Tensor], name: str) -> None:
    """Removes the output layer `name`, which must equal the token embedding."""
    output = weights.pop(name, None)
    if output is not None and not torch.equal(weights.setdefault("decoder.embedding", output), output):
        raise InputError(
            "its output layer differs from the token embedding. Give a model where they are tied."
        )


def build_network(
    encoder_type: type[Encoder],
    encoder: Mapping[str, Any],
    decoder: DecoderConfig,
    weights: Mapping[str, Tensor],
) -> EncoderDecoder:
    """A network in fp32 with `weights`, which have our names. Raises InputError if they do not fit."""
    # On the meta device, no time or memory goes on random weights that would be replaced.
    with torch.device("meta" if encoder_type.is_all_state else "cpu"):
        network = EncoderDecoder(encoder_type(**encoder), Decoder(decoder))
    # Batch norm's step counters are not used, and some checkpoints leave them out.
    counters = {
        name: torch.tensor(0) for name in network.state_dict() if name.endswith("num_batches_tracked")
    }
    weights = counters | dict(weights)
    expected = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    found = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    if misfits := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
        name = misfits[0]
        raise InputError(
            f"the weights do not fit the config in {len(misfits)} places: {name} is "
            f"{found.get(name, 'missing')} and should be {expected.get(name, 'absent')}. "
            "Use a config and weights that were saved together."
        )
    in_fp32 = {
        name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in weights.items()
    }
    network.load_state_dict(in_fp32, assign=True)
    return network.eval()


class ConfigSection:
    """One section of another library's config, read so that no setting which changes the maths is missed.

    `take` or `only` each key that is implemented, and `finish` then refuses any other that is switched on.
    """

    def __init__(self, name: str, values: Mapping[str, Any] | None) -> None:
        self._name, self._unread = name, dict(values or {})

    def take(self, key: str, default: Any = _REQUIRED) -> Any:
        if key not in self._unread and default is _REQUIRED:
            raise InputError(f"the config has no {self._name}.{key}. Save the model again.")
        return self._unread.pop(key, default)

    def _refusal(self, key: str, value: object, remedy: str = "") -> InputError:
        return InputError(
            f"{self._name}.{key} is {value!r}, which nemo_like does not implement. "
            f"{remedy or 'Use a model without that setting.'}"
        )

    def only(self, key: str, *supported: Any, default: Any = _REQUIRED) -> Any:
        """The value, which must be one of `supported`.

        `default` is what the other library assumes for an absent key, if that is not `supported[0]`.
        """
        value = self.take(key, supported[0] if default is _REQUIRED else default)
        if value not in supported:
            raise self._refusal(key, value, f"Use a model where it is {' or '.join(map(repr, supported))}.")
        return value

    def unknown(self, harmless: Iterable[str] = ()) -> list[str]:
        """The keys that were not read, and are not switched off."""
        return sorted(
            key for key in self._unread.keys() - set(harmless) if self._unread[key] not in (None, False)
        )

    def finish(self, harmless: Iterable[str] = ()) -> None:
        for key in self.unknown(harmless):
            raise self._refusal(key, self._unread[key])
