"""What the two families share in sherpa-onnx: the files, and the calls that run them."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from nemo_like.audio import SAMPLE_RATE
from nemo_like.errors import InputError
from nemo_like.export.runtime import Runtime
from nemo_like.export.sherpa.graph import Graph
from nemo_like.text.prompt import Slots

_FILES = {"encoder": "encoder.onnx", "decoder": "decoder.onnx", "tokens": "tokens.txt"}


class Sherpa(Runtime):
    """A model in sherpa-onnx, which runs its graphs on onnxruntime. A subclass builds one family's."""

    target, quantizations = "onnx", ("int8",)
    name, package, module = "sherpa-onnx", "sherpa-onnx", "sherpa_onnx"
    loads_from_hub = False
    # The graph pads a clip itself.
    can_fit_window = True
    # It takes one window, and leaves the cutting of a recording to its caller.
    long_seconds = 0.0
    # The method of its OfflineRecognizer that loads the family, and the family's part of its config.
    constructor: ClassVar[str]
    section: ClassVar[str]
    # Code that makes `samples` of `audio`, so that its frames are as near to ours as they can be.
    framing: ClassVar[str]
    stream_options: ClassVar[dict[str, str]] = {}

    @classmethod
    def require_writer(cls) -> None:
        if find_spec("onnx") is None:
            raise InputError(f"Writing ONNX needs its package. Run: {cls.install}")

    def build_encoder(self, graph: Graph) -> None:
        raise NotImplementedError

    def build_decoder(self, graph: Graph) -> None:
        raise NotImplementedError

    def metadata(self) -> dict[str, object]:
        """What sherpa-onnx reads from the encoder's file."""
        raise NotImplementedError

    def tokens(self) -> Iterator[tuple[str, int]]:
        """The lines of the token list. sherpa-onnx writes nothing for an id that has none."""
        raise NotImplementedError

    def request(self, slots: Slots) -> dict[str, Any]:
        """The settings of `section` that ask for this prompt."""
        raise NotImplementedError

    def write(self, path: Path) -> None:
        for part, build in (("encoder", self.build_encoder), ("decoder", self.build_decoder)):
            graph = Graph(self.model.network.state_dict(), int8=self.quantize is not None)
            build(graph)
            graph.save(path / _FILES[part], self.metadata())
        lines = "".join(f"{symbol} {token}\n" for symbol, token in self.tokens())
        (path / _FILES["tokens"]).write_text(lines, encoding="utf-8", newline="\n")

    def setup(self, location: str, device: str) -> str:
        arguments = {part: str(Path(location, name)) for part, name in _FILES.items()}
        arguments |= {"provider": "cuda"} if device.startswith("cuda") else {}
        listed = "".join(f"    {name}={value!r},\n" for name, value in arguments.items())
        return (
            f"import numpy, sherpa_onnx\nmodel = sherpa_onnx.OfflineRecognizer.{self.constructor}(\n{listed})"
        )

    def greedy_call(self, slots: Slots) -> str:
        settings = self.request(slots).items()
        lines = [
            *(f"model.config.model_config.{self.section}.{name} = {value!r}" for name, value in settings),
            "model.recognizer.set_config(model.config)",
            "stream = model.create_stream()",
            *(f"stream.set_option({name!r}, {value!r})" for name, value in self.stream_options.items()),
            self.framing,
            f"stream.accept_waveform({SAMPLE_RATE}, samples)",
            "model.decode_stream(stream)",
            "text = stream.result.text",
        ]
        return "\n".join(lines)
