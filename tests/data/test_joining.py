import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nemo_like import PromptedAudioToTextLhotseDataset
from nemo_like.data.cuts import slots_of, text_of, with_fields
from nemo_like.data.packing import concatenate_clips
from nemo_like.data.sources import read_rows
from nemo_like.text.prompt import TIMED_SLOT
from tests.helpers import RATE


@pytest.fixture
def cuts(manifest):
    return [row.cut for row in read_rows(manifest, with_text=True)]


def heard(batch):
    """The samples that are not pauses or padding."""
    return np.sort(batch.audio[batch.audio != 0].numpy())


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from(["en", "de"]), min_size=2, max_size=20), st.integers(1, 8), st.integers(12, 48)
)
def test_joining_keeps_every_clip_with_its_words_and_stays_within_the_limits(
    model, cuts, languages, seconds, max_tokens
):
    own = [with_fields(cut, source_lang=code) for cut, code in zip(cuts, languages, strict=False)]
    batch = PromptedAudioToTextLhotseDataset(model.tokenizer, model.prompt)[own]
    joined = concatenate_clips(
        batch, model.prompt, seconds * RATE, max_tokens, np.random.default_rng(len(own))
    )
    assert np.array_equal(heard(joined), heard(batch))
    assert joined.audio.shape[1] <= seconds * RATE and joined.prompted_transcript.shape[1] <= max_tokens
    assert sum(len(cut.supervisions) for cut in joined.cuts) == len(own)
    for row, cut in enumerate(joined.cuts):
        prompt = model.prompt.encode(model.prompt.resolve(slots_of(cut)))
        expected = [*prompt, *model.tokenizer.encode(text_of(cut)), model.tokenizer.eos_id]
        assert joined.prompted_transcript[row, : joined.prompted_transcript_lens[row]].tolist() == expected
        assert cut.duration == pytest.approx(int(joined.audio_lens[row]) / RATE, abs=1e-3)
        assert len({slots_of(track.cut)["source_lang"] for track in getattr(cut, "tracks", [])}) <= 1


def test_groups_of_many_sizes_come_up_and_timed_rows_stay_alone(model, cuts):
    dataset = PromptedAudioToTextLhotseDataset(model.tokenizer, model.prompt)

    def counts(cuts):
        generators = map(np.random.default_rng, range(30))
        return {
            len(concatenate_clips(dataset[cuts], model.prompt, 30 * RATE, 448, own).audio)
            for own in generators
        }

    assert counts(cuts[:12]) == {1, 2, 3, 4, 6}
    assert counts([with_fields(cut, **{TIMED_SLOT: True}) for cut in cuts[:3]]) == {3}
