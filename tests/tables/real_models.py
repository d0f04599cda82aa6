"""Models from other packages, shrunk through their constructors, with random weights."""

from contextlib import nullcontext

import pytorch_tcn
import transformers as hf
from transformers.models.encodec.modeling_encodec import EncodecEncoder
from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2FeatureEncoder

import rfcli

TINY = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 32}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def tcn(causal=True):
    return pytorch_tcn.TCN(4, [8, 8, 8], kernel_size=3, causal=causal, use_norm="weight_norm")


def encodec(pad_mode="reflect"):
    return EncodecEncoder(hf.EncodecConfig(use_causal_conv=True, pad_mode=pad_mode, num_filters=2, hidden_size=8))


def wav2vec2(norm):
    return Wav2Vec2FeatureEncoder(hf.Wav2Vec2Config(feat_extract_norm=norm, conv_dim=[4] * 7))


def gpt2(pad_token_id=None):
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": pad_token_id}
    return hf.GPT2Model(hf.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2, **tokens))


def llama():
    return hf.LlamaModel(hf.LlamaConfig(**TINY, **HEADS))


def mistral():
    return hf.MistralModel(hf.MistralConfig(**TINY, **HEADS, sliding_window=8))


def mixtral(experts):
    return hf.MixtralModel(hf.MixtralConfig(**TINY, **HEADS, num_local_experts=4, experts_implementation=experts))


def mamba():
    return hf.MambaModel(hf.MambaConfig(**TINY, state_size=4))


def mamba2(weights=True):
    with nullcontext() if weights else rfcli.without_weights():
        return hf.Mamba2Model(hf.Mamba2Config(**TINY | {"num_hidden_layers": 1}, num_heads=2, head_dim=16, n_groups=1))


def rwkv(use_cache=False):
    return hf.RwkvModel(hf.RwkvConfig(**TINY, use_cache=use_cache))


def bert():
    return hf.BertModel(hf.BertConfig(**TINY, num_attention_heads=2), add_pooling_layer=False)


def hifigan():
    return hf.SpeechT5HifiGan(hf.SpeechT5HifiGanConfig(model_in_dim=4, upsample_initial_channel=16))


def prophetnet(layers, heads=2):
    sizes = {"vocab_size": 32, "hidden_size": 16, "decoder_ffn_dim": 16, "num_decoder_attention_heads": heads}
    return hf.ProphetNetForCausalLM(hf.ProphetNetConfig(**sizes, num_decoder_layers=layers, use_cache=False))
