"""Counts the verdicts on whole libraries: `sweep.py transformers [TYPE ...]` or `sweep.py timm [NAME ...]`."""

import signal
import sys
import warnings
from collections import Counter

import torch

import rfcli

SECONDS, LENGTH, TOKENS, MOST_PARAMETERS = 90, 48, 128, 40_000_000
WIDTHS = {
    128: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim emb_dim intermediate_size ffn_dim "
    "decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size",
    16: "q_lora_rank kv_lora_rank",
    8: "rotary_dim num_experts num_local_experts n_routed_experts",
    4: "num_attention_heads num_key_value_heads n_head n_heads decoder_attention_heads encoder_attention_heads",
    2: "num_experts_per_tok",
    1: "n_group topk_group first_k_dense_replace",
}
HEADS = {16: "head_dim"}
STATES = {128: "mamba_d_ssm", 16: "mamba_d_head mamba_head_dim", 8: "mamba_n_heads mamba_d_state mamba_num_heads"}
DEPTHS = {4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"}
SHRINKINGS = ((WIDTHS, HEADS, STATES, DEPTHS), (WIDTHS, HEADS, STATES), (WIDTHS, HEADS, DEPTHS), (WIDTHS, DEPTHS))
"""Tried in turn, since not every config takes all of them."""
TO_MATCH = {"mamba2": {"num_heads": 8, "n_groups": 1}, "gpt_neo": {"attention_types": [[["global", "local"], 2]]}}
SMALL_FIRST = ("atto", "femto", "pico", "nano", "xxs", "xxt", "tiny", "_t0", "_b0", "_s0", "_xs", "18", "small", "base")


class OutOfTime(KeyboardInterrupt):
    """No model catches it, and rfcli hands it on."""


def logits(model, tokens):
    with torch.no_grad():
        return model(input_ids=tokens, use_cache=False).logits


def small_model(kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    for tables in SHRINKINGS:
        try:
            keys = AutoConfig.for_model(kind).to_dict()
            sizes = {key: size for table in tables for size, own in table.items() for key in own.split() if key in keys}
            config = AutoConfig.for_model(kind, **sizes | TO_MATCH.get(kind, {}), is_decoder=True, pad_token_id=0)
            with torch.device("meta"):
                if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config).float().eval()
            logits(model, torch.full((1, LENGTH), 5))
        except Exception:
            continue
        return model
    return None


def leaks(model, least=1e-4):
    tokens, others = torch.randint(3, TOKENS, (2, 1, LENGTH), generator=torch.Generator().manual_seed(0))
    plain = logits(model, tokens)
    cuts = (1, 7, 20, 33, LENGTH - 1)
    changed = ((cut, logits(model, torch.cat([tokens[:, :cut], others[:, cut:]], 1))) for cut in cuts)
    return any((own - plain)[:, :cut].abs().max() > least * plain.abs().max() for cut, own in changed)


def language_model(kind):
    if (model := small_model(kind)) is None:
        return "cannot be built small"
    is_causal = not leaks(model)
    report = rfcli.check(model, {"input_ids": (1, LENGTH)}, layout="NT", call_args={"use_cache": False}, pick="logits")
    if report.causal is None:
        return "unknown"
    if is_causal and not report.passed:  # A true leak can be too weak for single precision to prove.
        is_causal = not leaks(model.double(), 1e-7)
    return "right" if report.passed == is_causal else "false alarm" if is_causal else "LEAK PASSED"


def image_model(name):
    return "unknown" if "unknown" in rfcli.analyze(f"timm:{name}").reach else "analysed"


def every_name(library):
    if library == "transformers":
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    import timm

    def size(name):
        return next((rank for rank, word in enumerate(SMALL_FIRST) if word in name), len(SMALL_FIRST))

    return [min(names, key=size) for family in timm.list_modules() if (names := timm.list_models(module=family))]


def stop(*_):
    raise OutOfTime


def main(library, *names):
    judge, counts = {"transformers": language_model, "timm": image_model}[library], Counter()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, stop)
    for name in names or every_name(library):
        signal.alarm(SECONDS)
        try:
            result = judge(name)
        except OutOfTime:
            result = f"stopped after {SECONDS} s"
        except rfcli.RfcliError as error:
            result = "error"
            print(error, file=sys.stderr)
        signal.alarm(0)
        counts[result] += 1
        print(f"{name}: {result}", flush=True)
    print(dict(counts))
    return int(bool(counts["LEAK PASSED"]))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
