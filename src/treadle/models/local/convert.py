"""Turn a SmolLM2 or SmolLM3 checkpoint into a GGUF file, with numpy alone."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import TokenType
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

_ROWS_AT_ONCE = 64  # Few enough to stay in the CPU's cache, which is several times faster.
_KIND = gguf.GGMLQuantizationType.Q8_0
_SPLITTING_RULES = {
    ("llama", "Digits", "ByteLevel"): "smollm",
    ("smollm3", "Split", "ByteLevel"): "smaug-bpe",
}
_OVERRIDE = "/system_override"
_PREAMBLE = Path(__file__).with_name("preamble.jinja")


def splitting_rule(folder: Path) -> str | None:
    """llama.cpp's name for how this checkpoint splits text, or `None` if it cannot be converted.

    With the wrong rule a model would still load, and quietly answer worse.
    """
    try:
        config = _read(folder / "config.json")
        splitters = _read(folder / "tokenizer.json")["pre_tokenizer"]["pretokenizers"]
        family = config["model_type"], *(splitter["type"] for splitter in splitters)
    except (FileNotFoundError, KeyError, TypeError):
        return None
    return None if config.get("rope_scaling") else _SPLITTING_RULES.get(family)


def convert(folder: Path, target: Path, track: Callable[[list[str]], Iterable[str]]) -> None:
    """Write the checkpoint in `folder` to `target`. `track` shows progress through a list."""
    config = _read(folder / "config.json")
    writer = gguf.GGUFWriter(target, config["model_type"])
    _describe_network(writer, config)
    _describe_tokenizer(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors = {
        name: tensor
        for file in sorted(folder.glob("*.safetensors"))
        for name, tensor in SafetensorsLocal(file).tensors.items()
    }
    for name in track(list(tensors)):
        data = _load(tensors[name])
        if count := heads.get(name.split(".")[-2]):
            # Rotary pairs lie half a head apart in the checkpoint, and side by side in llama.cpp.
            data = data.reshape(count, 2, -1, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        new_name = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        if data.ndim == 1:
            writer.add_tensor(new_name, _widen(data))
        else:
            slices = (data[at : at + _ROWS_AT_ONCE] for at in range(0, len(data), _ROWS_AT_ONCE))
            packed = np.concatenate([gguf.quantize(_widen(rows), _KIND) for rows in slices])
            writer.add_tensor(new_name, packed, raw_dtype=_KIND)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe_network(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _describe_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = _read(folder / "tokenizer.json")
    added = tokenizer["added_tokens"]
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    # llama.cpp finds an added token in a text only if it is not of the normal kind.
    kinds = {
        token["content"]: TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        for token in added
    }
    tokens = sorted(ids, key=ids.__getitem__)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(str(splitting_rule(folder)))
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(token, TokenType.NORMAL) for token in tokens])
    writer.add_add_bos_token(False)
    vocabulary = gguf.SpecialVocab(folder, load_merges=True)
    if isinstance(template := vocabulary.chat_template, str):
        # This word makes SmolLM3's template drop its own header, under which it calls less well.
        override = _OVERRIDE if _OVERRIDE in template else ""
        preamble = _PREAMBLE.read_text("utf-8").replace("OVERRIDE", override)
        vocabulary.chat_template = preamble + template
    vocabulary.add_to_gguf(writer, quiet=True)


def _load(tensor: LocalTensor) -> NDArray[Any]:
    dtype = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}[tensor.dtype]
    return np.asarray(tensor.mmap_bytes()).view(dtype).reshape(tensor.shape)


def _widen(data: NDArray[Any]) -> NDArray[np.float32]:
    if data.dtype == np.uint16:  # numpy has no bfloat16, which is the top half of a float32.
        return (data.astype(np.uint32) << 16).view(np.float32)
    return data.astype(np.float32)


def _read(file: Path) -> Any:
    return json.loads(file.read_bytes())
