"""The default input of each kind of transformers model. The model itself shows whether it accepts that input."""

import json

import pytest
import transformers as hf
from helpers import run

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGE = SMALL | {"image_size": 16, "patch_size": 8}
TEXT = SMALL | {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
DECODER = {"vocab_size": 32, "d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 16}
ENCODER = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
SERIES = {"context_length": 24, "num_input_channels": 3, "patch_length": 4, "patch_stride": 4, "d_model": 16}
WAVE = SMALL | {"conv_dim": [8], "conv_kernel": [400], "conv_stride": [400], "num_conv_pos_embedding_groups": 2}


def joined(kind, encoder, decoder):
    config = getattr(hf, f"{kind}EncoderDecoderConfig").from_encoder_decoder_configs(encoder, decoder)
    config.architectures = [f"{kind}EncoderDecoderModel"]
    return config


def trocr(decoder=None):
    return joined("Vision", hf.ViTConfig(**IMAGE), decoder or hf.TrOCRConfig(**DECODER, max_position_embeddings=40))


def towers(kind, positions, **vision):
    return kind(text_config=TEXT | {"max_position_embeddings": positions}, vision_config=IMAGE | vision)


KINDS = {
    "TrOCR": (trocr, [40]),
    "speech to a decoder": (lambda: joined("Speech", hf.Wav2Vec2Config(**WAVE), hf.TrOCRConfig(**DECODER)), [128]),
    "Speech2Text": (lambda: hf.Speech2TextConfig(**DECODER, **ENCODER, conv_channels=8, max_target_positions=30), [30]),
    "CLIP": (lambda: towers(hf.CLIPConfig, 77), [77]),
    "SigLIP": (lambda: towers(hf.SiglipConfig, 64), [64]),
    "AST": (lambda: hf.ASTConfig(**SMALL, max_length=46, num_mel_bins=26), [46, 26]),
    "VideoMAE": (lambda: hf.VideoMAEConfig(**IMAGE, num_frames=4), [4, 3, 16, 16]),
    "ViViT": (lambda: hf.VivitConfig(**SMALL, image_size=32, num_frames=4), [4, 3, 32, 32]),
    "wav2vec2-BERT": (lambda: hf.Wav2Vec2BertConfig(**SMALL, feature_projection_input_dim=10), [200, 10]),
    "PatchTST": (lambda: hf.PatchTSTConfig(**SERIES, num_hidden_layers=1), [24, 3]),
    "PatchTSMixer": (lambda: hf.PatchTSMixerConfig(**SERIES, num_layers=1), [24, 3]),
    "a short GPT-2": (lambda: hf.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, n_positions=64), [64]),
    "a short RoBERTa": (lambda: hf.RobertaConfig(**TEXT, max_position_embeddings=66), [64]),
    "a short BART": (lambda: hf.BartConfig(**DECODER, **ENCODER, max_position_embeddings=48), [48]),
}


@pytest.mark.parametrize(("config", "shape"), KINDS.values(), ids=KINDS)
def test_the_input_comes_from_the_config(project, config, shape):
    config().save_pretrained("model")
    ran = run("analyze", "hf:model", "--format", "json")
    assert ran.status == 0, ran.err
    assert ran.json["input"] == shape


def test_the_decoder_of_an_image_model_passes_unless_it_reads_ahead(project):
    trocr().save_pretrained("causal")
    leaking = trocr(hf.BertConfig(**TEXT))
    leaking.decoder.is_causal = False
    leaking.save_pretrained("leaking")
    assert (run("check", "hf:causal").status, run("check", "hf:leaking").status) == (0, 1)


def test_a_large_image_model_with_a_decoder_runs_as_a_narrowed_copy(project):
    encoder = hf.ViTConfig(num_hidden_layers=1, image_size=32)
    decoder = hf.TrOCRConfig(decoder_layers=1, cross_attention_hidden_size=768, max_position_embeddings=40)
    joined("Vision", encoder, decoder).save_pretrained("model")
    report = run("check", "hf:model", "--format", "json").json
    assert (report["passed"], report["left_out"][0]) == (True, "run as a narrowed copy")


@pytest.mark.parametrize(("kind", "status"), [(hf.CLIPConfig, 0), (hf.SiglipConfig, 1)])
def test_the_text_of_clip_is_causal_and_that_of_siglip_is_not(project, kind, status):
    towers(kind, 24).save_pretrained("model")
    assert run("check", "hf:model", "--pick", "text_model_output.last_hidden_state").status == status


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"model_type": "gpt2"}, ("--arg", "n_layer=10000")),
        ({"model_type": "qwen2", "num_hidden_layers": 10**11}, ()),
        ({"model_type": "clip", "vision_config": {"num_hidden_layers": 10000}}, ()),
        ({"model_type": "resnet"}, ("--arg", "depths=[2,2,10000,2]")),
    ],
)
def test_too_many_layers_are_refused_before_any_is_built(project, config, options):
    project("model/config.json", json.dumps(config))
    ran = run("check", "hf:model", *options)
    assert (ran.status, "at most 1,000 layers" in ran.err) == (2, True)
