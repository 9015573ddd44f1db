"""`--to nemo`: a Canary model as a .nemo archive."""

from pathlib import Path

from nemo_like.export.runtime import Runtime, keywords, task_of
from nemo_like.formats import nemo
from nemo_like.formats.canary_hf import Canary
from nemo_like.text.prompt import Slots


class Nemo(Runtime):
    """Canary in NeMo."""

    target, family, file_name = "nemo", Canary, "model.nemo"
    name, package, module = "NeMo", "nemo_toolkit", "nemo"
    install = "pip install 'nemo_toolkit[asr]'"

    def require_representable(self) -> None:
        nemo.require_representable(self.model)

    def write(self, path: Path) -> None:
        nemo.write_archive(self.model, path)

    def setup(self, location: str, device: str) -> str:
        return (
            "from nemo.collections.asr.models import ASRModel\n"
            f"model = ASRModel.restore_from({location!r}, map_location={device!r}).eval()"
        )

    def greedy_call(self, slots: Slots) -> str:
        request = {key: slots[key] for key in ("source_lang", "target_lang")}
        request["pnc"] = "yes" if slots["pnc"] else "no"
        # Only the first prompt format has a token for the task.
        if "itn" not in self.model.prompt.slots:
            request["task"] = "asr" if task_of(slots) == "transcribe" else "ast"
        return f"text = model.transcribe([audio], {keywords(request)}, verbose=False)[0].text"
