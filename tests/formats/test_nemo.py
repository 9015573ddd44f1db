import gzip
import io
import tarfile

import pytest
import yaml

import nemo_like
from nemo_like import InputError
from tests.helpers import same_weights


@pytest.fixture
def members(canary, tmp_path):
    with tarfile.open(nemo_like.export(canary, tmp_path / "good", to="nemo")) as archive:
        return {member.name.removeprefix("./"): archive.extractfile(member).read() for member in archive}


def pack(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def with_setting(members, key, value):
    config = section = yaml.safe_load(members["model_config.yaml"])
    *parents, last = key.split(".")
    for name in parents:
        section = section[name]
    section[last] = value
    if value is ...:
        del section[last]
    return members | {"model_config.yaml": yaml.safe_dump(config, sort_keys=False).encode()}


def test_an_archive_may_be_gzipped_and_refer_to_its_own_settings(canary, members, tmp_path):
    path = pack(
        tmp_path / "a.nemo",
        with_setting(members, "encoder.d_model", "${model.model_defaults.asr_enc_hidden}"),
    )
    path.write_bytes(gzip.compress(path.read_bytes()))
    assert same_weights(nemo_like.load(path), canary)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("target", "nemo.collections.asr.models.EncDecCTCModelBPE", "holds a EncDecCTCModelBPE"),
        ("transf_decoder", ..., "no Transformer decoder"),
        ("encoder.subsampling", ..., "encoder.subsampling is 'striding'"),
        ("encoder.self_attention_model", "rel_pos_local_attn", "encoder.self_attention_model is"),
        ("encoder.att_context_size", [70, 13], "encoder.att_context_size is"),
        ("encoder.causal_downsampling", True, "encoder.causal_downsampling is True"),
        ("encoder.some_new_trick", 3, "encoder.some_new_trick is 3"),
        ("preprocessor.normalize", "all_features", "preprocessor.normalize is"),
        ("transf_encoder.num_layers", 2, "transf_encoder.num_layers is 2"),
        ("transf_decoder.config_dict.pre_ln", ..., "pre_ln is False"),
        ("prompt_format", "llama3", "prompt_format is 'llama3'"),
        ("encoder.n_layers", 2, "weights do not fit the config"),
    ],
)
def test_what_we_do_not_implement_is_refused_by_name(members, tmp_path, key, value, message):
    with pytest.raises(InputError, match=rf"a\.nemo.*{message}"):
        nemo_like.load(pack(tmp_path / "a.nemo", with_setting(members, key, value)))


@pytest.mark.parametrize("ending", ["model_config.yaml", "model_weights.ckpt", "tokenizer.model"])
def test_a_missing_member_is_named(members, tmp_path, ending):
    path = pack(
        tmp_path / "a.nemo", {name: content for name, content in members.items() if not name.endswith(ending)}
    )
    with pytest.raises(InputError, match=f"has no member .*{ending}"):
        nemo_like.load(path)


@pytest.mark.parametrize("share", [0, 0.3, 0.9])
def test_a_truncated_archive(members, tmp_path, share):
    path = pack(tmp_path / "a.nemo", members)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=r"a\.nemo is damaged or incomplete"):
        nemo_like.load(path)


def test_members_never_land_outside_our_folders(members, tmp_path, caplog):
    extra = {"../../escaped": b"x", str(tmp_path / "absolute"): b"x", "notes/readme.txt": b"kept"}
    nemo_like.load(pack(tmp_path / "a.nemo", members | extra)).save(tmp_path / "deep/saved")
    assert not list(tmp_path.rglob("escaped")) and not (tmp_path / "absolute").exists()
    assert "points outside the archive" in caplog.text
    with tarfile.open(nemo_like.export(tmp_path / "deep/saved", tmp_path / "b.nemo", to="nemo")) as archive:
        assert set(archive.getnames()) == {f"./{name}" for name in [*members, "notes/readme.txt"]}


def test_whisper_is_not_exported_to_nemo(model, tmp_path):
    with pytest.raises(InputError, match="cannot hold this model"):
        nemo_like.export(model, tmp_path / "out", to="nemo")
    assert not list(tmp_path.iterdir())


def test_a_new_model_has_the_prompt_defaults_that_nemo_needs_for_samples(canary, tmp_path):
    with tarfile.open(nemo_like.export(canary, tmp_path, to="nemo", check=False)) as archive:
        config = yaml.safe_load(archive.extractfile("./model_config.yaml"))
    slots = config["prompt_defaults"][0]["slots"]
    assert slots.keys() == {"source_lang", "target_lang", *canary.prompt.slots} - {"task"}
    prompt = canary.prompt.encode(canary.prompt.resolve({"source_lang": "en"}))
    assert {canary.tokenizer.token_id(token) for token in slots.values() if token} < set(prompt)
